"""Decides whether a damaged graph matters. It shares no samples and no measure with the checker."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
import onnxruntime
from faults_subjects import Array, Subject

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import RunFailed, Session
from trtbuild.data import Arrays

INPUTS = 256
WRONG_INPUTS = 13  # one in twenty
MATTERS = 2  # times the tolerance
_CALLS_APART = 8


class Oracle:
    """Compares graphs with the source model on many inputs.

    For a model with state, the inputs are one stream, and every eighth result is compared.
    """

    def __init__(self, subject: Subject, source: Path) -> None:
        rng, session = np.random.default_rng(12345), onnxruntime.InferenceSession(source)
        self.subject, self.outputs = subject, [each.name for each in session.get_outputs()]
        self.every = _CALLS_APART if subject.state else 1
        self.inputs = [subject.draw(rng) for _ in range(INPUTS * self.every)]
        self.expected = list(self._results(lambda inputs: session.run(None, inputs)))
        self.powers = np.mean([list(map(_power, each)) for each in self.expected], 0)

    def severity(self, parts: Sequence[gs.Graph], tolerance: float) -> float:
        """Return the error that one input in twenty reaches, as a multiple of `tolerance`.

        The remaining inputs are skipped once the result is known to exceed `MATTERS`.
        """
        sessions, errors = [Session(emulated(graph)) for graph in parts], []

        def run(inputs: Arrays) -> list[Array] | None:
            try:
                tensors = through(sessions, inputs)
            except RunFailed:
                return None
            return [tensors[name] for name in self.outputs]

        with np.errstate(all="ignore"):
            for actual, expected in zip(self._results(run), self.expected, strict=True):
                error = max(map(_error, actual, expected, self.powers)) if actual else math.inf
                errors.append(error / tolerance)
                if sum(error > MATTERS for error in errors) == WRONG_INPUTS:
                    break
        return sorted(errors)[-WRONG_INPUTS]

    def _results(self, run: Callable[[Arrays], list[Array] | None]) -> Iterator[list[Array]]:
        state: Arrays = {}
        for call, inputs in enumerate(self.inputs, 1):
            if outputs := run(inputs | state):
                state = dict(zip(self.subject.state, outputs[1:], strict=False))
            if call % self.every == 0:
                yield self.subject.read(*outputs) if outputs else []


def through(sessions: Sequence[Session], inputs: Arrays) -> Arrays:
    """Run the parts of a build in order, and return every tensor that they take or give."""
    tensors = dict(inputs)
    for session in sessions:
        tensors |= session(tensors)
    return tensors


def _power(values: Array) -> float:
    return float(np.square(values, dtype=float).mean())


def _error(actual: Array, expected: Array, usual_power: float) -> float:
    """Return the error, relative to the larger of `expected`'s magnitude and its usual one."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return math.inf
    power = max(_power(expected), usual_power, 1e-30)
    if expected.dtype == bool:  # rounding alone flips a few pixels of a mask
        return max(np.count_nonzero(actual != expected) - 3, 0) / (power * expected.size)
    if expected.dtype.kind == "i":  # These integers are exact, so one wrong element matters.
        return 0 if np.array_equal(actual, expected) else math.inf
    return math.sqrt(_power(actual.astype(float) - expected) / power)
