"""Wraps TensorRT's execution context, and uses CUDA graphs to speed up repeated launches."""

from __future__ import annotations

import time
from collections import deque
from functools import cached_property
from typing import Any

import numpy as np

from trtbuild.engine.library import log_of
from trtbuild.engine.runtime.bindings import InputShapes, Interface, Shape
from trtbuild.engine.runtime.cuda import Buffer, Buffers, Device, Event
from trtbuild.engine.runtime.cuda_graphs import Graph, Snapshots
from trtbuild.errors import MachineError, ModelError, RecipeError

Addresses = tuple[int, ...]
"""The GPU addresses of the inputs and then of the outputs. Shape tensors are not included."""

ALIGNMENT = 256  # TensorRT requires every tensor address to be a multiple of this.
_MAX_GRAPHS = 32  # The limit is per shape. Each KV cache needs its own CUDA graphs.
_RECENT_ADDRESS_SETS = 4
_DEFAULT_STREAM = 0
# CUDA graphs are captured again this many seconds after a shape's first launch.
_RECAPTURE_AFTER_S = (64, 16, 4)
_LAUNCHES_BETWEEN_RECAPTURES = 200  # A capture takes milliseconds, so it must not show in the p99.


class ExecutionContext:
    """A TensorRT execution context that is bound to one optimization profile."""

    def __init__(
        self, trt: Any, handle: Any, profile: int, interface: Interface, device: Device
    ) -> None:
        self.handle, self.profile, self.interface, self.device = handle, profile, interface, device
        self.allocated = _allocator(trt, Buffers(device, Buffer))
        """The allocator that holds the outputs whose shapes depend on the data."""
        self.log = log_of(trt)
        self.can_record = not any(each.on_host for each in interface.outputs)
        self.shaped_for: object = None
        self.launches_since_recapture = 0

    def enqueue(self, stream: int) -> bool:
        """Queue one run of the plan, and return whether TensorRT accepted it.

        If `stream` is CUDA's default stream, as is usual with torch, the plan runs on a side stream
        that is ordered with it by events. Otherwise TensorRT would synchronize the whole GPU.
        """
        if stream != _DEFAULT_STREAM:
            return bool(self.handle.execute_async_v3(stream))
        side, event = self._side_stream
        event.record(stream)
        event.block(side)
        succeeded = self.handle.execute_async_v3(side)
        event.record(side)
        event.block(stream)
        return bool(succeeded)

    @cached_property
    def _side_stream(self) -> tuple[int, Event]:
        return self.device.new_stream(self), Event(self.device)


class PreparedShape:
    """Launches a plan at one set of input shapes, and captures CUDA graphs of repeated launches.

    A CUDA graph hard-codes its tensor addresses, so there is one graph for each set of addresses. A
    graph also hard-codes its kernels, but TensorRT-RTX compiles faster ones in the background. To
    pick those up, the graphs are captured again a few times in the first minute of use.
    """

    def __init__(self, context: ExecutionContext, extents: InputShapes, *, records: bool) -> None:
        self.context, self.extents, self._records = context, extents, records
        self.calls = 0
        interface, handle = context.interface, context.handle
        self.on_host = {  # TensorRT keeps pointers to shape tensors, so these arrays must live.
            each.name: np.zeros(tuple(handle.engine.get_tensor_shape(each.name)), each.dtype)
            for each in (*interface.inputs, *interface.outputs)
            if each.on_host
        }
        for name in self.on_host.keys() & extents.keys():
            self.on_host[name].flat[:] = extents[name]
        self._identity = object()
        self._reshape()
        reported = {o.name: tuple(handle.get_tensor_shape(o.name)) for o in interface.outputs}
        self.output_shapes: dict[str, Shape] = {n: s for n, s in reported.items() if -1 not in s}
        """The shape of each output, except for outputs whose shape depends on the data."""
        for name in reported.keys() - self.output_shapes.keys():
            handle.set_output_allocator(name, context.allocated)
            context.can_record = False
        self.has_plain_io = not self.on_host and len(reported) == len(self.output_shapes)
        """Whether there are no shape tensors, and no outputs with data-dependent shapes."""
        self.graphs: dict[Addresses, Graph] = {}
        self._snapshots = Snapshots(context.device)
        self._recent_addresses: deque[Addresses] = deque(maxlen=_RECENT_ADDRESS_SETS)
        self._recapture_times: list[float] | None = None

    @property
    def records(self) -> bool:
        return self._records and self.context.can_record

    def runs_in_place(self, addresses: Addresses, *, is_steady: bool) -> bool:
        """Return whether the plan should use the caller's arrays at `addresses` directly.

        Otherwise the data is copied through reusable staging buffers. Each new set of addresses
        needs a new CUDA graph, which takes milliseconds to capture. So with CUDA graphs on, the
        addresses must have been seen recently, and `is_steady` must say that the last few calls all
        had this shape.
        """
        if addresses in self.graphs:
            return True
        if self.context.interface.aliases:
            return False
        if not self.has_plain_io or not all(each and not each % ALIGNMENT for each in addresses):
            return False
        is_repeated = addresses in self._recent_addresses
        self._recent_addresses.append(addresses)
        return not self.records or (is_steady and is_repeated)

    def launch(self, addresses: Addresses, stream: int) -> None:
        self._forget_old_graphs()
        if graph := self.graphs.get(addresses):
            return graph.launch(stream)
        self._reshape()
        handle = self.context.handle
        for each, address in zip(self.context.interface.on_gpu, addresses, strict=True):
            handle.set_tensor_address(each.name, address)
        if not self.context.enqueue(stream):
            raise ModelError(f"the plan failed to run: {self.context.log.last_error()}")
        if self._recapture_times is None:
            self._recapture_times = [time.monotonic() + seconds for seconds in _RECAPTURE_AFTER_S]
        elif self.records:  # A context must run a shape once before it can be captured.
            self._record(addresses)
        return None

    def _forget_old_graphs(self) -> None:
        context, times = self.context, self._recapture_times
        context.launches_since_recapture += 1
        if times and context.launches_since_recapture >= _LAUNCHES_BETWEEN_RECAPTURES:
            while times and times[-1] < time.monotonic():
                times.pop()
                self.graphs.clear()
                context.launches_since_recapture = 0

    def _record(self, addresses: Addresses) -> None:
        try:
            self.graphs[addresses] = Graph(
                self.context.device, self.context.handle.execute_async_v3, self._snapshots
            )
        except MachineError:  # Loops and branches need the host, so they cannot be captured.
            self.context.can_record = False
        if len(self.graphs) > _MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]

    def _reshape(self) -> None:
        context = self.context
        if context.shaped_for is self._identity:
            return
        context.shaped_for = None
        for name, array in self.on_host.items():
            context.handle.set_tensor_address(name, array.ctypes.data)
        for name in self.extents.keys() - self.on_host.keys():
            context.handle.set_input_shape(name, self.extents[name])
        try:
            if context.handle.infer_shapes():
                raise RuntimeError
        except RuntimeError:
            shapes = {name: list(sizes) for name, sizes in self.extents.items()}
            raise RecipeError(
                f"TensorRT rejects the input shapes {shapes}: {context.log.last_error()}"
            ) from None
        context.shaped_for = self._identity


def _allocator(trt: Any, buffers: Buffers[Buffer]) -> Any:
    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.buffers = buffers
            self.shapes: dict[str, Shape] = {}

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return buffers.of(name, size).address

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return buffers.of(name, size).address

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
