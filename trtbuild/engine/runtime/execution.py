"""A plan at one set of input shapes, and the execution context that runs it."""

from __future__ import annotations

import time
from collections import deque
from functools import cached_property
from typing import Any

import numpy as np

from trtbuild.engine.library import log_of
from trtbuild.engine.runtime.bindings import InputShapes, Interface, Shape
from trtbuild.engine.runtime.cuda import Buffer, Buffers, Device, Event, Graph
from trtbuild.errors import MachineError, ModelError, RecipeError

Addresses = tuple[int, ...]
"""Those of the inputs and then of the outputs, without the tensors that are in host memory."""

ALIGNMENT = 256  # what TensorRT asks of every address
_MOST_GRAPHS = 32  # of one shape; each stream with a cache has its own
_REMEMBERED = 4  # sets of the caller's arrays
_DEFAULT_STREAM = 0
_RENEWALS = (64, 16, 4)  # seconds


class ExecutionContext:
    """TensorRT's execution context, on one profile."""

    def __init__(
        self, trt: Any, handle: Any, profile: int, interface: Interface, device: Device
    ) -> None:
        self.handle, self.profile, self.interface, self.device = handle, profile, interface, device
        self.allocated = _allocator(trt, Buffers(device, Buffer))
        """Holds the outputs whose shapes depend on the data."""
        self.log = log_of(trt)
        self.can_record = not any(each.on_host for each in interface.outputs)
        self.shaped_for: object = None

    def enqueue(self, stream: int) -> bool:
        """On CUDA's default stream, which torch uses, TensorRT would wait for the whole GPU."""
        if stream != _DEFAULT_STREAM:
            return bool(self.handle.execute_async_v3(stream))
        side, event = self._side_stream
        event.record(stream)
        event.hold_back(side)
        succeeded = self.handle.execute_async_v3(side)
        event.record(side)
        event.hold_back(stream)
        return bool(succeeded)

    @cached_property
    def _side_stream(self) -> tuple[int, Event]:
        return self.device.new_stream(self), Event(self.device)


class PreparedShape:
    """From its second launch on, it runs as a CUDA graph.

    A graph holds its addresses, so there is one for each set of them. It holds its kernels too,
    and TensorRT-RTX swaps in faster ones as it compiles them, so during a shape's first minute
    the graphs are recorded again at times.
    """

    def __init__(self, context: ExecutionContext, extents: InputShapes, *, records: bool) -> None:
        self.context, self.extents, self._records = context, extents, records
        self.calls = 0
        interface, handle = context.interface, context.handle
        self.on_host = {  # TensorRT keeps the address of a shape tensor
            each.name: np.zeros(tuple(handle.engine.get_tensor_shape(each.name)), each.dtype)
            for each in (*interface.inputs, *interface.outputs)
            if each.on_host
        }
        for name in self.on_host.keys() & extents.keys():
            self.on_host[name].flat[:] = extents[name]
        self._identity = object()
        self._reshape()
        found = {o.name: tuple(handle.get_tensor_shape(o.name)) for o in interface.outputs}
        self.output_shapes: dict[str, Shape] = {n: s for n, s in found.items() if -1 not in s}
        """Without those that depend on the data."""
        for name in found.keys() - self.output_shapes.keys():
            handle.set_output_allocator(name, context.allocated)
            context.can_record = False
        self.is_plain = not self.on_host and len(found) == len(self.output_shapes)
        self.graphs: dict[Addresses, Graph] = {}
        self._offered: deque[Addresses] = deque(maxlen=_REMEMBERED)
        self._renewals: list[float] | None = None

    @property
    def records(self) -> bool:
        return self._records and self.context.can_record

    def runs_in_place(self, addresses: Addresses, *, is_steady: bool) -> bool:
        """Whether to run on the caller's own arrays, and not on copies in the plan's buffers.

        Recording takes milliseconds, so it pays only for arrays that come again and again.
        """
        if addresses in self.graphs:
            return True
        if self.context.interface.aliases:
            return False
        if not self.is_plain or not all(each and not each % ALIGNMENT for each in addresses):
            return False
        has_come_before = addresses in self._offered
        self._offered.append(addresses)
        return not self.records or (is_steady and has_come_before)

    def launch(self, addresses: Addresses, stream: int) -> None:
        while self._renewals and self._renewals[-1] < time.monotonic():
            self._renewals.pop()
            self.graphs.clear()
        if graph := self.graphs.get(addresses):
            return graph.launch(stream)
        self._reshape()
        handle = self.context.handle
        for each, address in zip(self.context.interface.on_gpu, addresses, strict=True):
            handle.set_tensor_address(each.name, address)
        if not self.context.enqueue(stream):
            raise ModelError(f"the plan fails to run: {self.context.log.last_error()}")
        if self._renewals is None:
            self._renewals = [time.monotonic() + seconds for seconds in _RENEWALS]
        elif self.records:  # a context must have run a shape before it can record it
            self._record(addresses)
        return None

    def _record(self, addresses: Addresses) -> None:
        try:
            self.graphs[addresses] = Graph(
                self.context.device, self.context.handle.execute_async_v3
            )
        except MachineError:  # loops and branches need the host while they run
            self.context.can_record = False
        if len(self.graphs) > _MOST_GRAPHS:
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
                f"the plan cannot take {shapes}: {context.log.last_error()}"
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
