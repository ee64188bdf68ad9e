"""Every private name of torch and its libraries that we rely on. Any release may move one."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

OBJECTS = {
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "export_config": "torch.fx.experimental._config",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "OpOverload": "torch._ops:OpOverload",
    "traced_value": "torch._C:_get_value_trace",
    "pad_packed_sequence": "torch:_pad_packed_sequence",
    "is_all_true": "torch:Tensor._is_all_true",
    "tensor_methods": "torch._tensor",
    "onnx_registry": "torch.onnx._internal.exporter._registration:ONNXRegistry.from_torchlib",
    "decompose": "torch.onnx._internal.exporter._fx_passes:decompose_with_registry",
    "remove_assertions": "torch.onnx._internal.exporter._fx_passes:remove_assertion_nodes",
    "constant_or_value": "torch.onnx.symbolic_helper:_maybe_get_const",
    "FoldConstantsPass": "onnxscript.optimizer._constant_folding:FoldConstantsPass",
}
"""Each is an attribute of this module, looked up on use so that a move breaks only its users."""

# What we patch.
ONNX_LOG = "torch._C._jit_onnx_log"
FRAME_FILTER = "torch.fx.proxy.TracerBase._filter_traceback_frames"

# Attributes of instances.
COMPILED_MODULE = "_orig_mod"  # the module that torch.compile wrapped
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"  # a module's tables
SCHEMA = "_schema"  # of an operator
ORIGINAL_SYMBOL = "_expr"  # of a SymNode, before torch substitutes the equalities that it found
RETURNED_INPUT = "_orig"  # the dynamo exporter's suffix for an input that is an output too

# Of transformers' modules of experts, and of their configuration.
GATE, EXPERT_NORM = "_apply_gate", "_apply_post_expert_norm"
EXPERTS_FUNCTION = "_experts_implementation"


def __getattr__(name: str) -> Any:
    if name not in OBJECTS:
        raise AttributeError(name)
    return pkgutil.resolve_name(OBJECTS[name])


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    """The public setter changes a whole model, and the encoder must keep its own attention."""
    before, config._attn_implementation_internal = config._attn_implementation_internal, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def uses_fused_attention(model: Any) -> bool:
    """Whether this is a transformers model that calls scaled_dot_product_attention."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa"
