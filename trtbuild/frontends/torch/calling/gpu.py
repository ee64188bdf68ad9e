"""Runs a copy of a large model on the GPU, to compute the reference outputs faster."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trtbuild.accuracy.metrics import relative_error
from trtbuild.data import Arrays
from trtbuild.frontends.torch.calling import tensor_caches
from trtbuild.frontends.torch.calling.adapter import Adapter, Invocation, inference
from trtbuild.frontends.torch.calling.arrays import to_numpy

_FEWEST_PARAMETERS = 5_000_000  # A smaller model finishes on the CPU before CUDA starts.
_TOLERANCE = 1e-4  # This is a tenth of the export's tolerance.


def is_worth_it(module: Any) -> bool:
    count = sum(each.numel() for each in module.parameters())
    return count >= _FEWEST_PARAMETERS and torch.cuda.is_available()


def agrees(actual: Arrays, expected: Arrays) -> bool:
    return all(
        actual[name].shape == values.shape
        and relative_error(*(np.nan_to_num(a.astype("f4")) for a in (actual[name], values)))
        < _TOLERANCE
        for name, values in expected.items()
    )


class GpuCopy:
    """Holds a copy of the model on a GPU, and runs it with TF32 turned off."""

    def __init__(self, module: Any, invocation: Invocation, index: int) -> None:
        self.device = torch.device("cuda", index)
        # Passing the GPU weights as deepcopy's memo avoids a second copy of them in host memory.
        moved = {id(each): each.to(self.device) for each in module.buffers()}
        for each in module.parameters():
            moved[id(each)] = torch.nn.Parameter(each.to(self.device), each.requires_grad)
        constants = {
            name: value.to(self.device) if torch.is_tensor(value) else value
            for name, value in invocation.constants.items()
        }
        self.adapter = Adapter(
            copy.deepcopy(module, moved), replace(invocation, constants=constants)
        )

    def run(self, tensors: Sequence[Any]) -> Arrays:
        caches = tensor_caches.restored(self.adapter.wrapped_model)  # The CPU's model shares them.
        with inference(), self.device, _in_true_fp32(), caches:
            outputs = self.adapter.named_outputs(*(each.to(self.device) for each in tensors))
        return {name: to_numpy(tensor) for name, tensor in outputs.items()}


@contextmanager
def _in_true_fp32() -> Iterator[None]:
    """Turn off TF32, which cuDNN and the fused attention kernels use by default."""
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(True, allow_tf32=False), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.set_float32_matmul_precision(previous)
