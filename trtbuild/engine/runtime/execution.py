"""One execution context, for one profile of a plan."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from trtbuild.engine.library import log_of, target_of
from trtbuild.engine.runtime.bindings import InputShapes, Interface
from trtbuild.engine.runtime.cuda import Buffers, Device, Graph
from trtbuild.errors import MachineError, ModelError, RecipeError

Shape = tuple[int, ...]
_MOST_GRAPHS = 16
_RENEWALS = (64, 16, 4)  # seconds


class Executor:
    """With `records`, a launch that repeats becomes a CUDA graph.

    A graph holds its addresses and shapes, so there is one for each set of addresses, and all
    are dropped when the shapes change. It holds its kernels too, and TensorRT-RTX swaps in faster
    ones as it compiles them, so during a shape's first minute they are recorded again at times.
    """

    def __init__(
        self, trt: Any, context: Any, interface: Interface, device: Device, *, records: bool
    ) -> None:
        self.context, self.interface, self.device = context, interface, device
        self.records = records and not any(each.on_host for each in interface.outputs)
        self.output_shapes: list[Shape | None] = []
        """None where the shape depends on the data; the output is then among `allocated`."""
        self.allocated = _allocator(trt, Buffers(device))
        self._log = log_of(trt)
        self._most_graphs = _MOST_GRAPHS if target_of(trt).has("shared_contexts") else 1
        self._names = [each.name for each in (*interface.inputs, *interface.outputs)]
        self._extents: InputShapes | None = None
        self._renewals: list[float] = []
        self._graphs: dict[Sequence[int], Graph | None] = {}

    def reshape(self, extents: InputShapes, host_addresses: dict[str, int]) -> None:
        if extents == self._extents:
            return
        self._extents = None
        self._graphs.clear()
        for each in self.interface.inputs:
            if each.on_host:
                self.context.set_tensor_address(each.name, host_addresses[each.name])
            else:
                self.context.set_input_shape(each.name, extents[each.name])
        try:
            if self.context.infer_shapes():
                raise RuntimeError
        except RuntimeError:
            shapes = {name: list(sizes) for name, sizes in extents.items()}
            raise RecipeError(f"the plan cannot take {shapes}: {self._log.last_error()}") from None
        found = [tuple(self.context.get_tensor_shape(o.name)) for o in self.interface.outputs]
        self.output_shapes = [None if -1 in shape else shape for shape in found]
        for each, shape in zip(self.interface.outputs, self.output_shapes, strict=True):
            if shape is None:
                self.context.set_output_allocator(each.name, self.allocated)
                self.records = False
        self._extents = extents
        self._renewals = [time.monotonic() + seconds for seconds in _RENEWALS]

    def launch(self, addresses: tuple[int, ...], stream: int) -> None:
        """`addresses` are those of the inputs, then of the outputs."""
        while self._renewals and self._renewals[-1] < time.monotonic():
            self._renewals.pop()
            self._graphs.clear()
        if graph := self._graphs.get(addresses):
            return graph.launch(stream)
        for name, address in zip(self._names, addresses, strict=True):
            self.context.set_tensor_address(name, address)
        if self.records and addresses in self._graphs:
            try:
                graph = Graph(self.device, self.context.execute_async_v3)
            except MachineError:  # loops and branches need the host while they run
                self.records = False
            else:
                self._graphs[addresses] = graph
                return graph.launch(stream)
        if not self.context.execute_async_v3(stream):
            raise ModelError(f"the plan fails to run: {self._log.last_error()}")
        if self.records:
            self._graphs[addresses] = None
            if len(self._graphs) > self._most_graphs:
                del self._graphs[next(iter(self._graphs))]
        return None


def _allocator(trt: Any, buffers: Buffers) -> Any:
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
