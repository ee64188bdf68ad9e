"""Gathers every use of a private API of torch or a model library, since upgrades may break them."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_ONNX, _PROGRAM = "torch.onnx._internal.exporter", "torch.export.exported_program"

# These are the targets of our patches.
ONNX_LOG = "torch._C._jit_onnx_log"
FRAME_FILTER = "torch.fx.proxy.TracerBase._filter_traceback_frames"
LOWERING = f"{_ONNX}._core._prepare_exported_program_for_export"
SCRIPT_WHILE_TRACING = "torch.jit._trace.script"  # `script_if_tracing` calls this.
FAKE_DISPATCH = "torch._subclasses.fake_tensor.FakeTensorMode.dispatch"

OBJECTS = {
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "export_config": "torch.fx.experimental._config",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "custom_op_definitions": "torch._library.custom_ops:OPDEFS",
    "python_kernels": "torch.library:_impls",
    "symbolics": "torch.onnx._internal.torchscript_exporter.registration:registry",
    "traced_value": "torch._C:_get_value_trace",
    "pad_packed_sequence": "torch:_pad_packed_sequence",
    "is_all_true": "torch:Tensor._is_all_true",
    "tensor_methods": "torch._tensor",
    "onnx_registry": f"{_ONNX}._registration:ONNXRegistry.from_torchlib",
    "decompose": f"{_ONNX}._fx_passes:decompose_with_registry",
    "remove_assertions": f"{_ONNX}._fx_passes:remove_assertion_nodes",
    "promote_types": f"{_ONNX}._fx_passes:insert_type_promotion_nodes",
    "translated_ops": f"{_ONNX}._decomp:get_onnx_implemented_overloads",
    "decompositions": f"{_ONNX}._decomp:create_onnx_friendly_decomposition_table",
    "split_decompositions": f"{_PROGRAM}:_split_decomp_table_to_cia_and_python_decomp",
    "overriding_composites": f"{_PROGRAM}:_override_composite_implicit_decomp",
    "ignoring_backends": "torch.export._trace:_ignore_backend_decomps",
    "marked_as_exporting": "torch._export.utils:_compiling_state_context",
    "simplify_sizes": "torch._export.utils:apply_runtime_assertion_pass",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "no_python_dispatcher": "torch._dispatch.python:no_python_dispatcher",
    "no_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "no_function_modes": "torch._C:DisableTorchFunction",
    "lower_program": LOWERING,
    "fake_dispatch": FAKE_DISPATCH,
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "on_meta_device": "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "assume": "torch:_check",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "is_alias_of": "torch._C:_is_alias_of",
    "has_data_mutation": "torch:_functionalize_has_data_mutation",
    "has_metadata_mutation": "torch:_functionalize_has_metadata_mutation",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "functionalized": "torch._subclasses.functional_tensor:dispatch_functionalize",
    "constant_or_value": "torch.onnx.symbolic_helper:_maybe_get_const",
    "FoldConstantsPass": "onnxscript.optimizer._constant_folding:FoldConstantsPass",
}
"""Each key is an attribute of this module. It is resolved on first use, so that a moved name breaks
only the code that needs it."""

# These are private attributes of instances.
NAMESPACE = "_graph_namespace"  # This gives the nodes of an fx graph unique names.
COMPILED_MODULE = "_orig_mod"  # This holds the module that torch.compile wrapped.
# An nn.Module stores its members in these dicts.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))  # Every nn.Module has these attributes.
PRE_HOOKS = "_forward_pre_hooks"
FORWARD_HOOKS = (PRE_HOOKS, "_forward_hooks")
VERSION = "_version"  # This counts the changes that were made to a tensor in place.
SCHEMA = "_schema"  # This holds an operator's signature.
KERNELS = "_backend_fns"  # This holds the Python functions of a `custom_op`, by device type.
# This is a SymNode's expression before torch substitutes known equalities.
ORIGINAL_SYMBOL = "_expr"
VIEWED_TENSOR = "_base"  # This is the tensor whose memory a view shares.
RETURNED_INPUT = "_orig"  # The dynamo exporter adds this to an input that is also an output.

ADDED_SIZE = "passes/runtime_assert.py"  # This is in the stack trace of a size that torch adds.

# These are attributes of the expert modules in transformers, and of their config.
GATE, EXPERT_NORM = "_apply_gate", "_apply_post_expert_norm"
EXPERTS_FUNCTION = "_experts_implementation"


def __getattr__(name: str) -> Any:
    if name not in OBJECTS:
        raise AttributeError(name)
    globals()[name] = found = pkgutil.resolve_name(OBJECTS[name])
    return found


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    """Make a transformers config use the attention implementation `name` inside the block.

    transformers' public setter would switch the whole model, including an encoder that must stay as
    it is.
    """
    before, config._attn_implementation_internal = config._attn_implementation_internal, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def shares_its_memory(tensor: Any) -> bool:
    """Return whether another tensor, such as a view, uses this tensor's storage."""
    storage = tensor.untyped_storage()
    return bool(__getattr__("storage_use_count")(storage._cdata) > 2)  # `storage` counts too.


def uses_fused_attention(model: Any) -> bool:
    """Return whether this is a transformers model that calls scaled_dot_product_attention."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa"
