"""Wraps the parts of the CUDA driver API that a plan needs: memory, streams and events."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from trtbuild.data import Array
from trtbuild.engine.gpu import checked, driver, milliseconds_between, require_gpu


class Device:
    """A GPU's primary CUDA context, which torch and TensorRT also use.

    Inside `with device:`, this is the calling thread's current CUDA context.
    """

    def __init__(self, index: int) -> None:
        self.index, self.gpu = index, require_gpu(index, "running a plan")
        self.api = driver()
        handle = checked(self.api.cuDeviceGet(index))
        self._context = checked(self.api.cuDevicePrimaryCtxRetain(handle))

    def __enter__(self) -> Device:
        self.api.cuCtxPushCurrent(self._context)
        return self

    def __exit__(self, *_: object) -> None:
        self.api.cuCtxPopCurrent()

    def new_stream(self, owner: object) -> int:
        flags = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = checked(self.api.cuStreamCreate(flags))
        self.release_with(owner, self.api.cuStreamDestroy, stream)
        return int(stream)

    def wait(self, stream: int) -> None:
        checked(self.api.cuStreamSynchronize(stream))

    def wait_for_all(self) -> None:
        checked(self.api.cuCtxSynchronize())

    def crash(self) -> str | None:
        """Return the name of CUDA's error if a kernel has crashed, which is final for a process."""
        (status,) = self.api.cuCtxSynchronize()
        return str(status.name) if status != 0 else None

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Queue a copy of `size` bytes. Each address may be in GPU or in host memory."""
        if size:
            checked(self.api.cuMemcpyAsync(target, source, size, stream))

    def free_memory(self) -> int:
        return int(self.api.cuMemGetInfo()[1])

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        """Call `release(handle)` when `owner` is garbage collected."""

        def finalize() -> None:
            with self:
                release(handle)

        weakref.finalize(owner, finalize).atexit = False  # At exit, the driver may be unloaded.


class Buffer:
    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, size
        self.address = int(checked(device.api.cuMemAlloc(max(size, 1))))
        device.release_with(self, device.api.cuMemFree, self.address)

    def fill(self, byte: int, stream: int) -> None:
        checked(self.device.api.cuMemsetD8Async(self.address, byte, self.size, stream))


class PinnedBuffer:
    """Page-locked host memory, which the GPU can copy to and from asynchronously."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = int(checked(device.api.cuMemHostAlloc(max(size, 1), 0)))
        self._bytes = (ctypes.c_byte * size).from_address(self.address)
        device.release_with(self._bytes, device.api.cuMemFreeHost, self.address)

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.ndarray(shape, dtype, memoryview(self._bytes))


B = TypeVar("B", Buffer, PinnedBuffer)


class Buffers(dict[str, B]):
    """Holds a buffer for each tensor name. A buffer at least doubles when it has to grow."""

    def __init__(self, device: Device, kind: type[B]) -> None:
        self._device = device
        self._kind: type[B] = kind

    def of(self, name: str, size: int) -> B:
        if name not in self or self[name].size < size:
            doubled = 2 * self[name].size if name in self else 0
            self[name] = self._kind(self._device, max(size, doubled))
        return self[name]


class Event:
    def __init__(self, device: Device) -> None:
        self._api = api = device.api
        self._handle = checked(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        device.release_with(self, api.cuEventDestroy, self._handle)

    def record(self, stream: int) -> None:
        checked(self._api.cuEventRecord(self._handle, stream))

    def wait(self) -> None:
        checked(self._api.cuEventSynchronize(self._handle))

    def block(self, stream: int) -> None:
        """Make all later work on `stream` wait for this event."""
        checked(self._api.cuStreamWaitEvent(stream, self._handle, 0))


def time_each(device: Device, work: Callable[[], object], stream: int, count: int) -> list[float]:
    """Queue `work` `count` times back to back, and return each call's GPU time in milliseconds."""
    api = device.api
    events = [checked(api.cuEventCreate(0)) for _ in range(count + 1)]
    try:
        api.cuEventRecord(events[0], stream)
        for event in events[1:]:
            work()
            api.cuEventRecord(event, stream)
        device.wait(stream)
        return [milliseconds_between(*events[i : i + 2]) for i in range(count)]
    finally:
        for event in events:
            api.cuEventDestroy(event)
