"""Decides whether an output is right."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtbuild.accuracy import metrics
from trtbuild.data import Array
from trtbuild.recipe.accuracy import Verify
from trtbuild.records.accuracy import OutputCheck

DEFAULT_TOLERANCE = {
    "fp32": 1e-3,
    "tf32": 5e-3,
    "fp16": 1e-2,
    "bf16": 5e-2,
    "int8": 0.2,
    "fp8": 0.2,
}


@dataclass(frozen=True)
class Limits:
    """What one stage must meet."""

    precision: str
    """The coarsest arithmetic in that stage: a key of DEFAULT_TOLERANCE."""
    verify: Verify

    def tolerance(self, output: str) -> float:
        own = self.verify.outputs.get(output)
        choices = (own and own.tolerance, self.verify.tolerance, DEFAULT_TOLERANCE[self.precision])
        return next(choice for choice in choices if isinstance(choice, int | float))


def judge(name: str, actual: Array, expected: Array, limits: Limits) -> OutputCheck:
    tolerance = limits.tolerance(name)
    problem: str | None
    if actual.shape != expected.shape:
        error, problem = None, f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    elif expected.dtype.kind in "biu":
        error, problem = _judge_integers(actual, expected, tolerance)
    else:
        error, problem = _judge_floats(actual.astype(float), expected.astype(float), tolerance)
    return OutputCheck(name=name, error=error, tolerance=tolerance, problem=problem)


def _judge_integers(actual: Array, expected: Array, limit: float) -> tuple[float, str | None]:
    """Index 7 is no closer to 8 than to 700, so only equality counts."""
    share = metrics.mismatch_share(actual, expected)
    if share > limit:
        return share, f"differs in {share:.1%} of its integers, and {limit:.1%} may"
    if expected.any() and not actual.any():
        return share, "is all zeros"
    return share, None


def _judge_floats(actual: Array, expected: Array, limit: float) -> tuple[float | None, str | None]:
    if np.isnan(actual).any():
        return None, "holds NaN"
    infinite = np.isinf(actual) | np.isinf(expected)
    if (actual[infinite] != expected[infinite]).any():  # a mask's -inf may be the right answer
        return None, "holds infinity" if np.isinf(actual).any() else "has lost an infinity"
    if infinite.any():
        actual, expected = np.where(infinite, 0, actual), np.where(infinite, 0, expected)
    error = metrics.relative_error(actual, expected)
    if expected.any() and not actual.any():
        return error, "is all zeros"
    if not error <= limit:
        return error, f"is off by {error:.3g} (relative L2), and the tolerance is {limit:g}"
    if lost := metrics.lost_channel(actual, expected):
        return error, f"has lost channel {lost[1]} of axis {lost[0]}"
    return error, None
