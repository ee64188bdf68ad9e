"""Moves the weights of swapped modules out of GPU memory, where their plans have a second copy.

The weights go to pinned host memory, which CUDA maps into the GPU's address space. So they remain
CUDA tensors, and whatever the program does with them still works, at the speed of the PCIe bus.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trtbuild.engine.runtime.cuda import Device, PinnedBuffer
from trtbuild.engine.runtime.execution import ALIGNMENT
from trtbuild.frontends.torch import private


class Offloader:
    """Keeps each parameter in host memory, unless a module that runs in torch uses it."""

    def __init__(self) -> None:
        self._host_addresses = WeakIdKeyDictionary()
        self._in_torch = WeakIdKeyDictionary()
        """The modules that have run in torch, and their parameters."""

    def move_out(self, module: Any) -> None:
        """Move a module's parameters to the host, and release torch's unused GPU memory."""
        movable = [each for each in module.parameters() if self._is_movable(each)]
        for gpu in {each.device for each in movable}:
            self._move([each for each in movable if each.device == gpu], gpu)
        torch.cuda.empty_cache()

    def keep(self, module: Any) -> None:
        """Keep the parameters of a module that runs in torch on the GPU, or bring them back."""
        if module in self._in_torch:
            return
        self._in_torch[module] = True
        for each in module.parameters(recurse=False):
            self._in_torch[each] = True
            if self._is_on_host(each):
                with torch.inference_mode(each.is_inference()):
                    _repoint(each, each.detach().clone())

    def _is_on_host(self, parameter: Any) -> bool:
        address = self._host_addresses.get(parameter)
        return address is not None and address == parameter.data_ptr()

    def _is_movable(self, parameter: Any) -> bool:
        return (
            type(parameter) is torch.nn.Parameter
            and parameter.is_cuda
            and parameter.layout is torch.strided
            and not parameter.is_quantized
            and parameter not in self._in_torch
            and not self._is_on_host(parameter)
            and parameter.nbytes == parameter.untyped_storage().nbytes() > 0
            # Another tensor on the same memory would no longer follow this one's changes.
            and not private.shares_its_memory(parameter)
        )

    def _move(self, parameters: list[Any], gpu: torch.device) -> None:
        sizes = (each.nbytes + -each.nbytes % ALIGNMENT for each in parameters)
        *offsets, total = accumulate(sizes, initial=0)
        with Device(gpu.index) as device:
            block = PinnedBuffer(device, total)
        for each, offset in zip(parameters, offsets, strict=True):
            with torch.inference_mode(each.is_inference()), torch.no_grad():
                mapped = torch.as_tensor(_MappedBytes(block, offset, each.nbytes), device=gpu)
                moved = mapped.view(each.dtype).as_strided(each.shape, each.stride())
                _repoint(each, moved.copy_(each))
            self._host_addresses[each] = each.data_ptr()


@dataclass
class _MappedBytes:
    """Shows a part of pinned host memory to torch as a GPU array, and keeps that memory alive."""

    block: PinnedBuffer
    offset: int
    size: int

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.block.address + self.offset, False
        return {"shape": (self.size,), "typestr": "|u1", "data": data, "version": 2}


def _repoint(parameter: Any, values: Any) -> None:
    """Give a parameter the same values in other memory. `ChangeWatch` sees no change in that."""
    torch.Tensor.data.__set__(parameter, values)
