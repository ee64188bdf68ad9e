"""Lists the private names of torch and its libraries that we use, since a release may move them."""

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
"""Each key is an attribute of this module. It is resolved on use, so that a moved name breaks only
the code that needs it."""

# These are the targets of our patches.
ONNX_LOG = "torch._C._jit_onnx_log"
FRAME_FILTER = "torch.fx.proxy.TracerBase._filter_traceback_frames"

# These are private attributes of instances.
COMPILED_MODULE = "_orig_mod"  # This holds the module that torch.compile wrapped.
# An nn.Module stores its members in these dicts.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
SCHEMA = "_schema"  # This holds an operator's signature.
# This is a SymNode's expression before torch substitutes known equalities.
ORIGINAL_SYMBOL = "_expr"
RETURNED_INPUT = "_orig"  # The dynamo exporter adds this to an input that is also an output.

# These are attributes of the expert modules in transformers, and of their config.
GATE, EXPERT_NORM = "_apply_gate", "_apply_post_expert_norm"
EXPERTS_FUNCTION = "_experts_implementation"


def __getattr__(name: str) -> Any:
    if name not in OBJECTS:
        raise AttributeError(name)
    return pkgutil.resolve_name(OBJECTS[name])


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    """Switch one config to the attention function called `name`.

    The public setter would switch the whole model, including an encoder that must stay as it is.
    """
    before, config._attn_implementation_internal = config._attn_implementation_internal, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def uses_fused_attention(model: Any) -> bool:
    """Return whether this is a transformers model that calls scaled_dot_product_attention."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa"
