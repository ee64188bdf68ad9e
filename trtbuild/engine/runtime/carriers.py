"""Moves a call's inputs and outputs between the plan and numpy, torch or DLPack arrays."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from trtbuild.data import Array
from trtbuild.engine.runtime import dlpack
from trtbuild.engine.runtime.bindings import Binding, Shape
from trtbuild.engine.runtime.cuda import Buffers, Device, Event, PinnedBuffer
from trtbuild.errors import RecipeError

_INDEX_DTYPES = (np.dtype(np.int32), np.dtype(np.int64))


class Carrier(ABC):
    """Passes one kind of array (numpy, torch or DLPack) into and out of a plan.

    It makes a call's inputs readable by the GPU, and creates outputs of the same kind.
    """

    stream: int
    is_on_gpu = True

    @abstractmethod
    def checked(self, value: Any, binding: Binding) -> Any:
        """Return the input as a contiguous array. Raise, and do not cast, if its dtype is wrong."""

    @abstractmethod
    def padded(self, array: Any, shape: Shape, fill: float) -> Any: ...

    @abstractmethod
    def send(self, name: str, array: Any) -> int:
        """Return an address from which the GPU can read the array."""

    @abstractmethod
    def receive(self, binding: Binding, shape: Shape) -> tuple[Any, int]:
        """Return an array for an output, and the address at which the GPU can write it."""

    @abstractmethod
    def deliver(self, result: Any) -> Any:
        """Return a finished output, or a slice of one, as a contiguous array for the caller."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits until the GPU work queued so far has finished.

        By default the function does nothing, which suits torch's asynchronous tensors.
        """
        return lambda: None


class NumpyCarrier(Carrier):
    """Passes numpy arrays through pinned host memory.

    Each call in flight has a separate carrier, so that threads can copy their data in parallel.
    """

    is_on_gpu = False

    def __init__(self, device: Device, stream: int) -> None:
        self.stream, self._done = stream, Event(device)
        self._pinned = Buffers(device, PinnedBuffer)

    def checked(self, value: Any, binding: Binding) -> Array:
        return to_host_array(value, binding)

    def padded(self, array: Array, shape: Shape, fill: float) -> Array:
        padded = np.full(shape, fill, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    def send(self, name: str, array: Array) -> int:
        buffer = self._pinned.of(name, array.nbytes)
        buffer.view(array.shape, array.dtype)[...] = array
        return buffer.address

    def receive(self, binding: Binding, shape: Shape) -> tuple[Array, int]:
        buffer = self._pinned.of(binding.name, binding.bytes_of(shape))
        return buffer.view(shape, binding.dtype), buffer.address

    def deliver(self, result: Array) -> Array:
        return result.copy()

    def mark(self) -> Callable[[], None]:
        self._done.record(self.stream)
        return self._done.wait


class TorchCarrier(Carrier):
    """Passes torch CUDA tensors into and out of a plan.

    Like a torch op, a call queues its work on torch's current stream, and does not wait for it.
    """

    def __init__(self, device: Device) -> None:
        self._torch, self._index = sys.modules["torch"], device.index
        self.stream = self._torch.cuda.current_stream(self._index).cuda_stream

    def checked(self, value: Any, binding: Binding) -> Any:
        if not getattr(value, "is_cuda", False) or value.get_device() != self._index:
            raise _wrong_device(binding, self._index)
        if value.dtype is not getattr(self._torch, binding.dtype_name):
            raise _wrong_dtype(binding, value.dtype)
        return value.contiguous()

    def padded(self, array: Any, shape: Shape, fill: float) -> Any:
        after = [wanted - size for wanted, size in zip(shape, array.shape, strict=True)]
        sides = [side for more in reversed(after) for side in (0, more)]
        return self._torch.constant_pad_nd(array.detach(), sides, fill)

    def send(self, name: str, array: Any) -> int:
        return array.data_ptr()

    def receive(self, binding: Binding, shape: Shape) -> tuple[Any, int]:
        dtype = getattr(self._torch, binding.dtype_name)
        result = self._torch.empty(shape, dtype=dtype, device=self._index)
        return result, result.data_ptr()

    def deliver(self, result: Any) -> Any:
        return self._torch.as_tensor(result).contiguous()


class DLPackCarrier(Carrier):
    """Passes the GPU arrays of libraries other than torch, such as CuPy, by the DLPack protocol.

    trtbuild cannot tell which CUDA stream such a library uses, so each call waits for its results.
    """

    def __init__(self, device: Device, stream: int, example: Any) -> None:
        self.stream, self._device = stream, device
        namespace = getattr(example, "__array_namespace__", None)
        package = type(example).__module__.partition(".")[0]
        self._library = namespace() if namespace else sys.modules[package]

    def checked(self, value: Any, binding: Binding) -> Any:
        if dlpack.gpu_of(value) != self._device.index:
            raise _wrong_device(binding, self._device.index)
        if str(value.dtype) != binding.dtype_name:
            raise _wrong_dtype(binding, value.dtype)
        return self.deliver(value)

    def padded(self, array: Any, shape: Shape, fill: float) -> Any:
        after = [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)]
        return self._library.pad(array, after, constant_values=fill)

    def send(self, name: str, array: Any) -> int:
        return dlpack.address_of(array, self.stream) or 0

    def receive(self, binding: Binding, shape: Shape) -> tuple[Any, int]:
        result = self._library.empty(shape, dtype=binding.dtype)
        return result, self.send(binding.name, result)

    def deliver(self, result: Any) -> Any:
        if isinstance(result, np.ndarray) or dlpack.address_of(result, self.stream) is not None:
            return result
        return self._library.array(result, order="C")

    def mark(self) -> Callable[[], None]:
        (done := Event(self._device)).record(self.stream)
        return done.wait


def to_host_array(value: Any, binding: Binding) -> Array:
    """Convert an input to a numpy array of the binding's dtype.

    Python numbers are cast. An array must already have that dtype, except that int32 and int64 are
    interchangeable, since tokenizers return either.
    """
    if binding.on_host and dlpack.gpu_of(value) is not None:
        value = value.tolist()
    array = np.asarray(value)
    if array.dtype == binding.dtype:
        return array
    if hasattr(value, "dtype") and not (
        array.dtype in _INDEX_DTYPES and binding.dtype in _INDEX_DTYPES
    ):
        raise _wrong_dtype(binding, array.dtype)
    converted = array.astype(binding.dtype)
    if binding.dtype.kind in "iub" and not np.array_equal(converted, array):
        lost = array[converted != array].flat[0]
        raise RecipeError(
            f"the plan takes `{binding.name}` as {binding.dtype}, "
            f"which cannot hold the value {lost}"
        )
    return converted


def _wrong_device(binding: Binding, device: int) -> RecipeError:
    return RecipeError(f"`{binding.name}` is not on cuda:{device}, the GPU that runs the plan")


def _wrong_dtype(binding: Binding, found: object) -> RecipeError:
    return RecipeError(
        f"the plan takes `{binding.name}` as {binding.dtype}, not {found}",
        fix="convert the input, or set its dtype under `bindings` in the recipe",
    )
