"""One call of a loaded plan, with numpy arrays or with torch's CUDA tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.engine.runtime.bindings import Binding
from trtbuild.engine.runtime.cuda import Buffers
from trtbuild.engine.runtime.execution import Executor
from trtbuild.engine.runtime.loaded import LoadedPlan
from trtbuild.errors import RecipeError, listed, suggest

_ALIGNMENT = 256  # what TensorRT asks of every address


class Caller:
    def __init__(self, plan: LoadedPlan) -> None:
        self.plan, self.device, self.interface = plan, plan.device, plan.interface
        self.stream = self._last_stream = self.device.new_stream(self)
        self.buffers = Buffers(self.device)
        self._names = {each.name for each in self.interface.inputs}
        # TensorRT keeps the address of a shape tensor, so each has one array for good.
        self._on_host = {
            each.name: np.zeros(tuple(plan.engine.get_tensor_shape(each.name)), each.dtype)
            for each in (*self.interface.inputs, *self.interface.outputs)
            if each.on_host
        }
        self._host_addresses = {name: a.ctypes.data for name, a in self._on_host.items()}

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if inputs.keys() != self._names:
            for name in inputs.keys() - self._names:
                raise RecipeError(f"the plan has no input `{name}`", fix=suggest(name, self._names))
            raise RecipeError(f"the plan also takes {listed(self._names - inputs.keys())}")
        if any(getattr(value, "is_cuda", False) for value in inputs.values()):
            return self._with_torch(inputs)
        executor, addresses = self.upload(inputs)
        executor.launch(addresses, self.stream)
        return self.download(executor)

    def upload(self, inputs: Mapping[str, Any]) -> tuple[Executor, tuple[int, ...]]:
        """Copy arrays to the GPU, and return what launches the plan on them."""
        arrays = {each.name: _array(inputs[each.name], each) for each in self.interface.inputs}
        executor = self._shaped(arrays, self.stream)
        sizes = {name: array.nbytes for name, array in arrays.items()}
        for each, shape in zip(self.interface.outputs, executor.output_shapes, strict=True):
            sizes[each.name] = math.prod(shape or ()) * each.dtype.itemsize
        addresses = tuple(
            self._host_addresses.get(name) or self.buffers.of(name, size).address
            for name, size in sizes.items()
        )
        for name in arrays.keys() - self._on_host.keys():
            self.buffers[name].write(arrays[name], self.stream)
        return executor, addresses

    def download(self, executor: Executor) -> Arrays:
        results, allocated = {}, executor.allocated
        for each, shape in zip(self.interface.outputs, executor.output_shapes, strict=True):
            buffers = self.buffers
            if shape is None:
                buffers, shape = allocated.buffers, allocated.shapes[each.name]
            results[each.name] = (
                self._on_host[each.name].copy()
                if each.on_host
                else buffers.of(each.name, 0).read(shape, each.dtype, self.stream)
            )
        self.device.wait(self.stream)
        return results

    def _with_torch(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Queued on torch's current stream, like any torch op. The results are new tensors."""
        torch, index = sys.modules["torch"], self.device.index
        stream = torch.cuda.current_stream(index).cuda_stream
        tensors: dict[str, Any] = {
            each.name: _array(torch.as_tensor(inputs[each.name]).tolist(), each)
            if each.on_host
            else _tensor(inputs[each.name], each, index)
            for each in self.interface.inputs
        }
        executor = self._shaped(tensors, stream)
        outputs = list(zip(self.interface.outputs, executor.output_shapes, strict=True))
        results = {
            each.name: torch.empty(shape or (), dtype=getattr(torch, each.dtype_name), device=index)
            for each, shape in outputs
        }
        addresses = tuple(  # an empty tensor has no address, and TensorRT wants one
            self._host_addresses.get(name) or tensor.data_ptr() or self.buffers.of("", 0).address
            for name, tensor in (tensors | results).items()
        )
        executor.launch(addresses, stream)
        for each, shape in outputs:
            if each.on_host:
                self.device.wait(stream)
                results[each.name] = torch.tensor(self._on_host[each.name])
            elif shape is None:
                result = results[each.name].resize_(executor.allocated.shapes[each.name])
                source = executor.allocated.buffers.of(each.name, 0)
                source.copy_to(result.data_ptr(), result.nbytes, stream)
        return results

    def _shaped(self, inputs: Mapping[str, Any], stream: int) -> Executor:
        if stream != self._last_stream:  # calls share the plan's scratch memory
            self.device.wait(self._last_stream)
            self._last_stream = stream
        extents = self.interface.extents(inputs)
        executor = self.plan.executor_for(extents, stream)
        for name, array in self._on_host.items():
            if name in extents:
                array.flat[:] = extents[name]
        executor.reshape(extents, self._host_addresses)
        return executor


def _array(value: Any, binding: Binding) -> Array:
    """Plain numbers take the plan's dtype. An array must have it: a cast could hide a mistake."""
    array = np.asarray(value, None if hasattr(value, "dtype") else binding.dtype, "C")
    if array.dtype != binding.dtype:
        raise _wrong_dtype(binding, array.dtype)
    return array


def _tensor(value: Any, binding: Binding, device: int) -> Any:
    if not getattr(value, "is_cuda", False) or value.get_device() != device:
        raise RecipeError(f"`{binding.name}` is not on cuda:{device}, where the plan is")
    if value.dtype is not getattr(sys.modules["torch"], binding.dtype_name):
        raise _wrong_dtype(binding, value.dtype)
    value = value.contiguous()
    return value.clone() if value.data_ptr() % _ALIGNMENT else value


def _wrong_dtype(binding: Binding, found: object) -> RecipeError:
    return RecipeError(
        f"the plan takes `{binding.name}` as {binding.dtype}, not {found}",
        fix="convert it, or build the plan with other `bindings`",
    )
