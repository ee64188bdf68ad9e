"""Decides whether a damaged graph matters. It shares no samples and no measure with the checker."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
import onnxruntime
from faults_subjects import Array, Subject

from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.session import RunFailed, Session

INPUTS = 256
WRONG_INPUTS = 13  # one in twenty
MATTERS = 2  # times the tolerance


class Oracle:
    def __init__(self, subject: Subject, source: Path) -> None:
        rng, session = np.random.default_rng(12345), onnxruntime.InferenceSession(source)
        self.read = subject.read
        self.inputs = [subject.draw(rng) for _ in range(INPUTS)]
        self.expected = [self.read(*session.run(None, inputs)) for inputs in self.inputs]
        self.powers = np.mean([list(map(_power, each)) for each in self.expected], 0)

    def severity(self, graph: gs.Graph, tolerance: float) -> float:
        """The error that one input in twenty reaches, in tolerances. It stops once that matters."""
        session, errors = Session(emulated(graph)), []
        for inputs, expected in zip(self.inputs, self.expected, strict=True):
            try:
                with np.errstate(all="ignore"):
                    actual = self.read(*session(inputs).values())
                    errors.append(max(map(_error, actual, expected, self.powers)) / tolerance)
            except RunFailed:
                errors.append(math.inf)
            if sum(error > MATTERS for error in errors) == WRONG_INPUTS:
                break
        return sorted(errors)[-WRONG_INPUTS]


def _power(values: Array) -> float:
    return float(np.square(values, dtype=float).mean())


def _error(actual: Array, expected: Array, usual_power: float) -> float:
    """Relative to the quantity's size here or its usual size, whichever is larger."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return math.inf
    power = max(_power(expected), usual_power, 1e-30)
    if expected.dtype == bool:  # rounding alone turns a few pixels of a mask
        return max(np.count_nonzero(actual != expected) - 3, 0) / (power * expected.size)
    return math.sqrt(_power(actual.astype(float) - expected) / power)
