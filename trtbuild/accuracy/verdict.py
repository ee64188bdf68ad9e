"""Decides whether an output is right."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from trtbuild.accuracy import metrics, ties
from trtbuild.accuracy.cases import Ranking
from trtbuild.data import Array
from trtbuild.errors import Key, RecipeError
from trtbuild.recipe import usercode
from trtbuild.recipe.accuracy import OutputLimits, Verify
from trtbuild.records.accuracy import OutputCheck

DEFAULT_TOLERANCE = {
    "fp32": 1e-3,
    "tf32": 5e-3,
    "fp16": 1e-2,
    "bf16": 5e-2,
    "int8": 0.2,
    "fp8": 0.2,
}
_WORST = 1e9


@dataclass(frozen=True)
class Limits:
    """The tolerances and other limits that one stage must meet."""

    precision: str
    """The coarsest arithmetic in that stage: a key of DEFAULT_TOLERANCE."""
    verify: Verify
    _functions: dict[str, Callable[[Array, Array], float]] = field(default_factory=dict)

    def of(self, output: str) -> OutputLimits:
        """The limits of one output, where its own override the general ones."""
        own = self.verify.outputs.get(output, OutputLimits())
        pairs = (*self.verify, *own)
        given = {k: v for k, v in pairs if v is not None and k in OutputLimits.model_fields}
        return OutputLimits.model_construct(**given)

    def tolerance(self, output: str) -> float:
        given = self.of(output).tolerance
        return DEFAULT_TOLERANCE[self.precision] if given is None else given

    def key(self, output: str, limit: str) -> Key:
        is_own = getattr(self.verify.outputs.get(output), limit, None) is not None
        return ("verify", "outputs", output, limit) if is_own else ("verify", limit)

    def axis(self, output: str, rank: int) -> int:
        axis = self.of(output).axis
        if axis is not None and not -rank <= axis < rank:
            raise RecipeError(
                f"output `{output}` has {rank} dimension(s), so no axis {axis}",
                key=self.key(output, "axis"),
            )
        return (1 if rank >= 4 else -1) if axis is None else axis

    def users_error(self, output: str, metric: str, actual: Array, expected: Array) -> float:
        key = self.key(output, "metric")
        if metric not in self._functions:
            with usercode.imported(metric, key) as function:
                self._functions[metric] = function
        with usercode.blaming_user(f"the metric of `{output}`", key):
            return float(self._functions[metric](actual.copy(), expected.copy()))


def judge(
    name: str, actual: Array, expected: Array, limits: Limits, ranking: Ranking | None = None
) -> OutputCheck:
    tolerance, metric = limits.tolerance(name), limits.of(name).metric
    check = OutputCheck(name=name, error=None, tolerance=tolerance)
    if problem := _gross_problem(actual, expected):
        return check.model_copy(update={"problem": problem})
    error = limits.users_error(name, metric, actual, expected) if metric else None
    if expected.dtype.kind in "biu":  # index 7 is no closer to 8 than to 700
        actual = ties.settled(actual, expected, ranking, tolerance) if ranking else actual
        error = metrics.mismatch_share(actual, expected) if error is None else error
        excess = f"differs in {error:.1%} of its integers, and {tolerance:.1%} may"
        measured = []
    else:
        actual, expected = _finite(actual), _finite(expected)
        error = metrics.relative_error(actual, expected) if error is None else error
        excess = f"is off by {error:.3g} (relative L2), and the tolerance is {tolerance:.3g}"
        measured = list(_other_measures(name, actual, expected, limits))
    if metric:
        excess = f"scores {error:.3g} by your metric, and the tolerance is {tolerance:.3g}"
    if expected.any() and not actual.any():
        problem = "is all zeros"
    elif not error <= tolerance:
        problem = excess
    elif lost := expected.dtype == float and not metric and metrics.lost_channel(actual, expected):
        problem = f"has lost channel {lost[1]} of axis {lost[0]}"
    return check.model_copy(
        update={
            "error": error if math.isfinite(error) else None,
            "metrics": {measure: value for measure, value, _ in measured},
            "problem": problem or next((miss for _, _, miss in measured if miss), None),
        }
    )


def used_share(check: OutputCheck, limits: Limits) -> float:
    """How much of its tightest limit an output uses: above 1 if it is wrong."""
    asked, found = limits.of(check.name), check.metrics
    shares = [_WORST if check.error is None else share_of(check.error, check.tolerance)]
    if asked.cosine is not None and "cosine" in found:
        shares.append(share_of(1 - found["cosine"], 1 - asked.cosine))
    if asked.worst_channel is not None and "worst_channel" in found:
        shares.append(share_of(found["worst_channel"], asked.worst_channel))
    return max(shares) + bool(check.problem and max(shares) <= 1)


def share_of(error: float, allowed: float) -> float:
    return min(error / max(allowed, 1e-12), _WORST)


def _gross_problem(actual: Array, expected: Array) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if np.isnan(actual).any():
        return "holds NaN"
    infinite = np.isinf(actual) | np.isinf(expected)
    if (wrong := actual[infinite][actual[infinite] != expected[infinite]]).size:
        return "holds infinity" if np.isinf(wrong).any() else "has lost an infinity"
    return None  # a mask's minus infinity may be the right answer


def _finite(array: Array) -> Array:
    wide = np.array(array, float)
    wide[np.isinf(wide)] = 0
    return wide


def _other_measures(
    name: str, actual: Array, expected: Array, limits: Limits
) -> Iterator[tuple[str, float, str | None]]:
    """The name and value of each measure that the recipe asks for, and its problem if any."""
    asked = limits.of(name)
    if not expected.size or not expected.ndim:
        return
    axis = limits.axis(name, expected.ndim)
    if asked.cosine is not None:
        value, least = metrics.cosine(actual, expected, axis), asked.cosine
        miss = f"has a cosine of {value:.6g}, and needs {least:.6g}"
        yield "cosine", value, miss if value < least - 1e-12 else None
    if asked.worst_channel is not None:
        errors, most = metrics.channel_errors(actual, expected, axis), asked.worst_channel
        miss = f"is off by {errors.max():.3g} in channel {errors.argmax()}, and {most:g} may be"
        yield "worst_channel", float(errors.max()), miss if errors.max() > most else None
    if asked.top_k is not None:
        yield "top_k", metrics.top_k_agreement(actual, expected, asked.top_k.k, axis), None
