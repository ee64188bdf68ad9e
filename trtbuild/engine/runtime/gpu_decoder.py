"""Runs a decoder whose KV cache stays on the GPU, so that each step is one CUDA graph launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtbuild.data import Arrays
from trtbuild.engine.runtime.bindings import Binding, Shape
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Buffer, Buffers
from trtbuild.engine.runtime.execution import ALIGNMENT, Addresses
from trtbuild.engine.runtime.state import State
from trtbuild.errors import RecipeError
from trtbuild.records.generation import LOGITS, NEW, PAST, TOKENS
from trtbuild.records.graph import TensorSpec

_STEP_INPUTS = (PAST, NEW, TOKENS)  # These share one buffer, so that a step needs only one upload.


class _EncoderOutputs(State):
    """Captures all outputs of an encoder in GPU buffers, for the decoder to read."""

    def __init__(self, caller: Caller, buffers: Buffers[Buffer]) -> None:
        super().__init__((), {}, caller.device)
        self._buffers = buffers
        self.shapes: dict[str, Shape] = {}

    def keeps(self, output: Binding, shape: Shape, source: int, stream: int) -> bool:
        size, self.shapes[output.name] = output.bytes_of(shape), shape
        self._device.copy(self._buffers.of(output.name, size).address, source, size, stream)
        self.stream = stream
        return True


class GpuDecoder:
    """Runs a decoder plan, and owns the buffers of its KV cache.

    If the plan cannot update the cache in place, there are two buffers for each cache tensor. They
    swap between input and output at every step.
    """

    def __init__(
        self, decoder: Caller, inputs: Sequence[TensorSpec], encoder: Caller | None = None
    ) -> None:
        self._decoder, self._encoder, self._device = decoder, encoder, decoder.device
        self._caches = [spec for spec in inputs if spec.fed_by]
        self._bindings = {each.name: each for each in decoder.interface.on_gpu}
        self._buffers = Buffers(self._device, Buffer)
        self._extents: dict[str, Any] = {}
        self._address_sets: list[Addresses] = []
        self._offsets: dict[str, int] = {}

    def start(self, rows: int, encoder_inputs: Mapping[str, Any]) -> None:
        shapes: dict[str, Shape] = {}
        if self._encoder:
            if {len(each) for each in encoder_inputs.values()} != {rows}:
                raise RecipeError(
                    f"the encoder's inputs must have the decoder's batch size, {rows}"
                )
            self._encoder(encoder_inputs, encoded := _EncoderOutputs(self._encoder, self._buffers))
            self._device.wait(encoded.stream)
            shapes = encoded.shapes
        self.prepare(rows, shapes)

    def hold(self, arrays: Arrays) -> dict[str, Shape]:
        """Upload precomputed encoder outputs for the decoder to read, and return their shapes.

        This lets the accuracy check run a decoder without its encoder.
        """
        for name, array in arrays.items():
            address = self._buffers.of(name, array.nbytes).address
            self._device.copy(address, array.ctypes.data, array.nbytes, self._decoder.stream)
        return {name: array.shape for name, array in arrays.items()}

    def prepare(self, rows: int, encoded: Mapping[str, Shape]) -> None:
        """Allocate a zeroed KV cache for `rows` sequences, and lay out the decoder's other buffers.

        `encoded` holds the shapes of the encoder's outputs, which must already be on the GPU.
        """
        interface, stream = self._decoder.interface, self._decoder.stream
        caches = {s.name: (rows, *interface.profiles[0].low[s.name][1:]) for s in self._caches}
        shapes = {TOKENS: (rows, 1), PAST: (rows,), NEW: (rows,), **caches, **encoded}
        self._decoder.validator.require_on_step(shapes)
        self._extents = {each.name: shapes[each.name] for each in interface.inputs}
        longest = max(each.high[TOKENS][1] for each in interface.profiles)
        stride = -(-8 * rows // ALIGNMENT) * ALIGNMENT
        self._offsets = {name: place * stride for place, name in enumerate(_STEP_INPUTS)}
        step_inputs = self._buffers.of(TOKENS, 2 * stride + 8 * rows * longest).address
        vocabulary = self._decoder.plan.engine.get_tensor_shape(LOGITS)[1]
        logits = self._bindings[LOGITS].bytes_of((rows, vocabulary))
        even = {name: step_inputs + offset for name, offset in self._offsets.items()}
        even |= {name: self._buffers[name].address for name in encoded}
        even[LOGITS] = self._buffers.of(LOGITS, logits).address
        odd = dict(even)
        with self._decoder.lock:
            self._decoder.take_turn(stream)
            for spec in self._caches:
                names = spec.name, interface.buffer_name(spec.fed_by or "")
                size = self._bindings[spec.name].bytes_of(caches[spec.name])
                past, present = (self._buffers.of(name, size) for name in names)
                past.fill(0, stream)  # A NaN would propagate through a matmul even when masked.
                even |= {spec.name: past.address, spec.fed_by or "": present.address}
                odd |= {spec.name: present.address, spec.fed_by or "": past.address}
        self._address_sets = [
            tuple(addresses[name] for name in self._bindings) for addresses in (even, odd)
        ]

    def step(self, chunk: Arrays, like: Any) -> Any:
        decoder, carrier = self._decoder, self._decoder.carrier_for({TOKENS: like})
        packed = np.zeros(self._offsets[TOKENS] + 8 * chunk[TOKENS].size, np.uint8)
        for name, offset in self._offsets.items():
            view = np.ndarray(chunk[name].shape, self._bindings[name].dtype, packed, offset)
            view[...] = chunk[name]
        with decoder.lock:
            decoder.take_turn(stream := carrier.stream)
            prepared = decoder.plan.at(self._extents | {TOKENS: chunk[TOKENS].shape}, stream)
            decoder.latest = prepared
            self._device.copy(
                self._buffers[TOKENS].address, packed.ctypes.data, packed.nbytes, stream
            )
            prepared.launch(self._address_sets[0], stream)
            self._address_sets.reverse()
            binding, shape = self._bindings[LOGITS], prepared.output_shapes[LOGITS]
            logits, address = carrier.receive(binding, shape)
            self._device.copy(
                address, self._buffers[LOGITS].address, binding.bytes_of(shape), stream
            )
            wait = carrier.mark()
        wait()
        logits = carrier.deliver(logits)
        decoder.release(carrier)
        return logits
