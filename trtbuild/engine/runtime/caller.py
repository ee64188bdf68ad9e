"""Runs inference on a loaded plan.

Each call validates the inputs, pads them if needed, copies them to the GPU and launches the plan.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from trtbuild.engine.runtime import dlpack
from trtbuild.engine.runtime.bindings import InputShapes
from trtbuild.engine.runtime.bucket_picker import BucketPicker, Fit
from trtbuild.engine.runtime.carriers import (
    Carrier,
    DLPackCarrier,
    NumpyCarrier,
    TorchCarrier,
    to_host_array,
)
from trtbuild.engine.runtime.cuda import Buffer, Buffers, Event
from trtbuild.engine.runtime.execution import Addresses, PreparedShape
from trtbuild.engine.runtime.loaded_plan import LoadedPlan
from trtbuild.engine.runtime.state import State
from trtbuild.engine.runtime.validation import InputValidator, require_names
from trtbuild.errors import RecipeError

_STEADY = 4  # A shape counts as steady after this many consecutive calls.
_CALLS_BEFORE_UNPADDING = 16  # After this many consecutive calls, a shape leaves the size grid.


class Caller:
    """Runs inference on one loaded plan, and is safe to call from several threads.

    A thread holds `lock` only while it queues GPU work, and not while it waits for the results.
    """

    def __init__(self, plan: LoadedPlan, buckets: BucketPicker | None = None) -> None:
        self.plan, self.device, self.interface = plan, plan.device, plan.interface
        self.stream = self._last_stream = self.device.new_stream(self)
        self.buffers = Buffers(self.device, Buffer)
        """Staging buffers on the GPU. Their addresses are stable, so CUDA graphs can be reused."""
        self.lock = threading.Lock()
        self.buckets = buckets = buckets or BucketPicker()
        self.validator = InputValidator(buckets.inputs, buckets.profiles)
        self._inputs = {each.name: each for each in self.interface.inputs}
        names = list(self._inputs)
        self._fit = lru_cache(4096)(
            lambda *shapes: buckets.fit(dict(zip(names, shapes, strict=True)))
        )
        self._idle: list[NumpyCarrier] = []
        self._handover = Event(self.device)
        self.latest: PreparedShape | None = None
        self._streak = 0
        self._repeats: tuple[object, int] = None, 0
        self.calls_before_unpadding: float = _CALLS_BEFORE_UNPADDING

    def __call__(self, inputs: Mapping[str, Any], state: State | None = None) -> dict[str, Any]:
        """Run the plan on `inputs`, and return its outputs by name.

        For a stateful model, `state` supplies the state inputs (such as an RNN's hidden state), and
        stores their new values for the next call.
        """
        self._require_names(inputs, state)
        carrier = self.carrier_for(inputs)
        values = {
            name: (to_host_array if each.on_host else carrier.checked)(inputs[name], each)
            for name, each in self._inputs.items()
            if name in inputs
        }
        held = state.held_for(values) if state else {}
        self.validator({**values, **held} if held else values)
        fit = Fit() if state else self._padding_for(values)
        for name, shape in fit.shapes.items():
            values[name] = carrier.padded(values[name], shape, self.buckets.rule.fills[name])
        extents = self.interface.extents({**values, **held} if held else values)
        sent = {n: carrier.send(n, v) for n, v in values.items() if not self._inputs[n].on_host}
        with self.lock:
            results, wait = self._queue(extents, sent, carrier, state)
        wait()
        for name, index in fit.cuts.items():
            results[name] = results[name][index]
        results = {name: carrier.deliver(result) for name, result in results.items()}
        self.release(carrier)
        return results

    def _padding_for(self, values: Mapping[str, Any]) -> Fit:
        """Return how to pad a call. A shape that keeps repeating skips the size grid."""
        shapes = tuple(each.shape for each in values.values())
        fit, (previous, count) = self._fit(*shapes), self._repeats
        count = count + 1 if shapes == previous else 1
        self._repeats = shapes, count
        has_own_graph = count >= self.calls_before_unpadding or shapes in self.plan.shapes
        return Fit() if (fit.is_optional and has_own_graph) or not fit.suits(values) else fit

    def release(self, carrier: Carrier) -> None:
        """Keep a finished call's numpy carrier, so that a later call reuses its pinned memory."""
        if isinstance(carrier, NumpyCarrier):
            self._idle.append(carrier)

    @property
    def latest_profile(self) -> int:
        assert self.latest is not None
        return self.latest.context.profile

    def warm_up(self) -> list[float]:
        """Run the plan on zeros, and return the seconds spent in each optimization profile.

        It runs each profile's max and opt shapes, and then the size grid. The max shapes run first,
        so that the buffers never need to grow later.
        """
        profiles = self.interface.profiles
        seconds = [0.0] * len(profiles)
        largest = sorted((p.high for p in profiles), key=_elements, reverse=True)
        more = self.buckets.unpadded_shapes()
        in_order = ({name: each[name] for name in self._inputs} for each in more)
        for extents in (*largest, *(each.opt for each in profiles), *in_order):
            started = time.perf_counter()
            # The max shapes of a plan's inputs are not always valid together.
            with self.lock, suppress(RecipeError):
                self.take_turn(self.stream)
                prepared = self.plan.at(extents, self.stream)
                addresses = self.staged(prepared)
                for buffer in self.buffers.values():
                    buffer.fill(0, self.stream)
                for _ in range(2):
                    prepared.launch(addresses, self.stream)
                self.device.wait(self.stream)
                seconds[prepared.context.profile] += time.perf_counter() - started
        return seconds

    def replay(self, inputs: Mapping[str, Any]) -> tuple[PreparedShape, Callable[[], None]]:
        """Run the plan on `inputs`, and return the `PreparedShape` and a function to benchmark.

        The function launches the plan again on the inputs that are already on the GPU. Their
        shape counts as one that keeps repeating, so it is not padded to the size grid.
        """
        shapes = tuple(np.shape(inputs[name]) for name in self._inputs)
        self._repeats = shapes, _CALLS_BEFORE_UNPADDING
        for _ in range(self.plan.calls_before_recording):
            self(inputs)
        prepared = self.latest
        assert prepared is not None
        addresses = self.staged(prepared)
        return prepared, lambda: prepared.launch(addresses, self.stream)

    def staged(self, prepared: PreparedShape) -> Addresses:
        """Return the address of the reusable GPU buffer of each input and output.

        Any buffer that is too small for the shapes of `prepared` is first reallocated.
        """
        shapes = {**prepared.extents, **prepared.output_shapes}
        return tuple(
            self.buffers.of(
                self.interface.buffer_name(each.name), each.bytes_of(shapes.get(each.name, ()))
            ).address
            for each in self.interface.on_gpu
        )

    def _queue(
        self, extents: InputShapes, sent: dict[str, int], carrier: Carrier, state: State | None
    ) -> tuple[dict[str, Any], Callable[[], None]]:
        self.take_turn(stream := carrier.stream)
        prepared = self.plan.at(extents, stream)
        self.latest, self._streak = prepared, self._streak + 1 if prepared is self.latest else 0
        received = {
            each.name: carrier.receive(each, prepared.output_shapes[each.name])
            for each in self.interface.outputs
            if prepared.has_plain_io and not state
        }
        direct = (*sent.values(), *(address for _, address in received.values()))
        may_skip_staging = carrier.is_on_gpu and not state
        if may_skip_staging and prepared.runs_in_place(direct, is_steady=self._streak >= _STEADY):
            prepared.launch(direct, stream)
        else:
            addresses = self.staged(prepared)
            for name, address in (sent | state.addresses(stream) if state else sent).items():
                size = self._inputs[name].bytes_of(extents[name])
                self.device.copy(self.buffers[name].address, address, size, stream)
            prepared.launch(addresses, stream)
            received = self._copy_out(prepared, received, carrier, state)
        return {name: result for name, (result, _) in received.items()}, carrier.mark()

    def _copy_out(
        self,
        prepared: PreparedShape,
        received: dict[str, tuple[Any, int]],
        carrier: Carrier,
        state: State | None,
    ) -> dict[str, tuple[Any, int]]:
        allocated, stream = prepared.context.allocated, carrier.stream
        for each in self.interface.outputs:
            if each.on_host:
                self.device.wait(stream)
                received[each.name] = prepared.on_host[each.name].copy(), 0
                continue
            is_known = each.name in prepared.output_shapes
            shape = (prepared.output_shapes if is_known else allocated.shapes)[each.name]
            buffer_name = self.interface.buffer_name(each.name)
            source = (self.buffers if is_known else allocated.buffers).of(buffer_name, 0).address
            if state and state.keeps(each, shape, source, stream):
                continue
            if each.name not in received:
                received[each.name] = carrier.receive(each, shape)
            self.device.copy(received[each.name][1], source, each.bytes_of(shape), stream)
        return received

    def take_turn(self, stream: int) -> None:
        """Make `stream` wait for the previous call, since all calls share the same buffers."""
        if stream != self._last_stream:
            self._handover.record(self._last_stream)
            self._handover.block(stream)
            self._last_stream = stream

    def carrier_for(self, inputs: Mapping[str, Any]) -> Carrier:
        for value in inputs.values():
            if getattr(value, "is_cuda", False):
                return TorchCarrier(self.device)
            if dlpack.gpu_of(value) is not None:
                return DLPackCarrier(self.device, self.stream, value)
        with suppress(IndexError):
            return self._idle.pop()
        return NumpyCarrier(self.device, self.stream)

    def _require_names(self, inputs: Mapping[str, Any], state: State | None) -> None:
        wanted = self._inputs.keys() - state.names if state else self._inputs.keys()
        if inputs.keys() != wanted:
            require_names(inputs, known=wanted, needed=wanted)


def _elements(extents: InputShapes) -> int:
    return sum(map(math.prod, extents.values()))
