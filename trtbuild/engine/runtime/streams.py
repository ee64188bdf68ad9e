"""Creates the object that runs a build's plans for `Engine`, and holds state between calls.

A build is either a single plan, a decoder with a KV cache, or a model split into several plans.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.chain import Chain, Link
from trtbuild.engine.runtime.decoder_loop import DecoderLoop
from trtbuild.engine.runtime.gpu_decoder import GpuDecoder
from trtbuild.engine.runtime.state import State
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest


class Driver(Protocol):
    """Runs the plans of a build for each call, and holds any state between calls."""

    def __call__(self, inputs: Mapping[str, Any], /) -> dict[str, Any]: ...

    def reset(self) -> None: ...


def driver_for(manifest: Manifest | None, callers: Sequence[Caller]) -> Driver:
    """Return a new object that runs a build's plans, starting with an empty state or KV cache.

    `callers` has one entry for each plan of the build, in the order in which they run.
    """
    if manifest is None or not (build := BuildView(manifest)).has_driver:
        return _OnePlan(callers[0], manifest)
    if manifest.generation is None:
        pairs = zip(callers, build.parts, strict=True)
        return Chain([Link.of(*pair) for pair in pairs], build.interface)
    encoder = callers[0] if manifest.generation.has_encoder else None
    encoder_inputs = [each.name for each in encoder.interface.inputs] if encoder else []
    decoder = GpuDecoder(callers[-1], build.parts[-1].bindings.inputs, encoder)
    return DecoderLoop(manifest.generation, decoder, encoder_inputs)


class _OnePlan:
    def __init__(self, caller: Caller, manifest: Manifest | None) -> None:
        inputs, profiles = (manifest.bindings.inputs, manifest.profiles) if manifest else ((), ())
        self._caller, self._lock = caller, threading.Lock()
        self._state = State(inputs, profiles[0].dimensions if profiles else {}, caller.device)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not self._state.names or self._state.names & inputs.keys():
            return self._caller(inputs)
        with self._lock:
            return self._caller(inputs, self._state)

    def reset(self) -> None:
        with self._lock:
            self._state.reset()
