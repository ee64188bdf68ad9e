"""Brings a module that is in use, perhaps in fp16 on a GPU, to fp32 on the CPU for the export."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtbuild.frontends.torch import private

_HALVES = (torch.float16, torch.bfloat16)


def widened(tensor: Any) -> Any:
    """Return a tensor on the CPU, and in fp32 if it has 16-bit floats. It may share its memory."""
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.dtype in _HALVES else tensor


def widen(module: Any) -> None:
    """Replace every tensor that a module holds with its `widened` form."""
    converted = _converted(module)
    for table, name in _tensor_slots(module):
        table[name] = converted[id(table[name])]


def widened_copy(module: Any) -> Any:
    """Return a copy of a module with `widened` tensors, and leave the module as it is."""
    with torch.no_grad():
        made = copy.deepcopy(module, _converted(module))
    widen(made)  # TorchScript copies its tensors itself, and ignores the replacements.
    return made


def remove_own_hooks(module: Any) -> None:
    """Remove the module's forward hooks. They still run around the plan, so not inside it too."""
    for table in private.FORWARD_HOOKS:
        vars(module)[table].clear()


@contextmanager
def export_defaults() -> Iterator[None]:
    """Make new tensors fp32 and on the CPU inside the block, and restore torch's defaults after it.

    A program may have changed those defaults before the block, or may change them inside it.
    """

    def use(dtype: Any, device: Any) -> None:
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)

    before = torch.get_default_dtype(), torch.get_default_device()
    try:
        use(torch.float32, torch.device("cpu"))
        with (
            torch.inference_mode(False),  # This also restores the gradient mode.
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        use(*before)


def _converted(module: Any) -> dict[int, Any]:
    """Map the id of each tensor in a module to its replacement, so that tied weights stay tied."""
    found: dict[int, Any] = {}
    for table, name in _tensor_slots(module):
        if id(old := table[name]) in found:
            continue
        new, is_parameter = widened(old), isinstance(old, torch.nn.Parameter)
        # A model may write to its buffers, and a tensor from inference mode cannot be traced.
        new = new.clone() if new.is_inference() or not is_parameter else new
        found[id(old)] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
    return found


def _tensor_slots(module: Any) -> Iterator[tuple[Any, str]]:
    for attributes in map(vars, module.modules()):
        for table in (attributes, attributes[private.PARAMETERS], attributes[private.BUFFERS]):
            for name, value in list(table.items()):
                if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
                    yield table, name
