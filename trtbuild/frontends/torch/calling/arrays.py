"""Converts between torch tensors and numpy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from trtbuild.data import Array
from trtbuild.errors import ModelError


def to_torch(array: Array) -> Any:
    """Copy an array into a tensor. The copy matters, since a model may modify its input."""
    if array.dtype == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def dtype_name(tensor: Any) -> str:
    """Return a tensor's dtype as a recipe writes it, such as `float32`."""
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        raise ModelError(
            "the model returns a complex tensor, but a TensorRT plan has no complex dtype",
            fix="return torch.view_as_real(tensor)",
            key=("model",),
        )
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype("bfloat16")
    return tensor.numpy().copy()
