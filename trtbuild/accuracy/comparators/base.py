"""What a comparator is, and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trtbuild.accuracy import metrics
from trtbuild.accuracy.allowances import FINITE_ONLY, Allowance
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.detection.box_matching import MatchedImage
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.tensors.quantities import finite
from trtbuild.data import Array, Arrays
from trtbuild.records.generation import PAST

WORST = 1e9
"""The fraction of a limit that a wrong shape or a NaN is said to use."""
FAILED = 2.0
"""The fraction of a pass-or-fail limit that a failure is said to use."""
Counts = Counter[Hashable]


class Finding(NamedTuple):
    """One measure of an output against one limit."""

    fraction: float
    """The fraction of the limit that is used. Above 1, the output is wrong."""
    problem: str
    """What to say if it is."""

    @classmethod
    def of(cls, error: float, allowed: float, problem: str) -> Finding:
        """An error that is NaN misses every limit."""
        if error <= allowed:
            return cls(error / allowed if error > 0 else 0.0, problem)
        return cls(min(error / allowed, WORST) if error > allowed > 0 else WORST, problem)


@dataclass
class Judgement:
    """All that was found about one output on one case."""

    findings: list[Finding] = field(default_factory=list)
    error: float | None = None
    """The error that the tolerance bounds, after the allowances."""
    raw_error: float | None = None
    quantity: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    allowances: set[Allowance] = field(default_factory=set)
    counts: Counts = field(default_factory=Counter)
    """These are summed over all cases, and handed to the comparator's `judge_totals`."""
    images: list[MatchedImage] = field(default_factory=list)

    @property
    def fraction(self) -> float:
        return max((each.fraction for each in self.findings), default=0)

    @property
    def problem(self) -> str | None:
        return next((each.problem for each in self.findings if each.fraction > 1), None)


class Comparator(ABC):
    """Judges one kind of output. It keeps nothing between cases."""

    @abstractmethod
    def judge(self, case: Case, actual: Arrays, limits: Limits) -> dict[str, Judgement]:
        """Judge this comparator's outputs on one case. The result is by output name."""

    def judge_totals(self, output: str, counts: Counts, limits: Limits) -> list[Finding]:
        """Check the limits that span all cases, such as a fraction of all rows."""
        return []


@dataclass(frozen=True)
class TensorComparator(Comparator):
    """Judges one output by itself. A wrong shape, a NaN or an infinity fails in every subclass."""

    name: str

    @abstractmethod
    def compare(self, actual: Array, expected: Array, case: Case, limits: Limits) -> Judgement:
        """Compare two arrays that have the same shape and the same infinities."""

    def judge(self, case: Case, actual: Arrays, limits: Limits) -> dict[str, Judgement]:
        values, expected = actual[self.name], case.expected[self.name]
        if problem := _shape_or_finiteness_problem(values, expected):
            return {self.name: Judgement([Finding(WORST, problem)])}
        if self._needs_only_be_finite(case, limits):
            judgement = Judgement(allowances={FINITE_ONLY})
        else:
            judgement = self.compare(values, expected, case, limits)
        judgement.raw_error = raw_error(values, expected)
        return {self.name: judgement}

    def _needs_only_be_finite(self, case: Case, limits: Limits) -> bool:
        if not case.is_edge_case:
            return False
        # Quantized ranges and a user's metric are made for real data, which an edge case is not.
        if limits.precision(self.name).is_quantized or limits.of(self.name).metric:
            return True
        # No real call has an empty KV cache at a far position. The decode steps cover those.
        if limits.criteria.task.chooses_tokens and np.any(case.inputs.get(PAST, 0)):
            return True
        return bool(case.facts and case.facts.has_arbitrary_picks(self.name))


def raw_error(actual: Array, expected: Array) -> float:
    """Return the plain relative L2 error or, for integers, the fraction that differ."""
    if expected.dtype.kind in "biu":
        return metrics.mismatch_fraction(actual, expected)
    return metrics.relative_error(finite(actual), finite(expected))


def _shape_or_finiteness_problem(actual: Array, expected: Array) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if np.isnan(actual).any():
        return "holds NaN"
    # An infinity is right where the reference has it too, as a mask's minus infinity is.
    infinite = np.isinf(actual) | np.isinf(expected)
    if (wrong := actual[infinite][actual[infinite] != expected[infinite]]).size:
        return "holds infinity" if np.isinf(wrong).any() else "has lost an infinity"
    return None
