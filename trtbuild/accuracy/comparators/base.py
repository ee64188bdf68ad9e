"""Defines the base classes of comparators and the results that they return."""

from __future__ import annotations

import math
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
from trtbuild.accuracy.tensors.quantities import finite_chunks
from trtbuild.data import Array, Arrays
from trtbuild.data.arrays import largest_magnitude, sum_of_squares
from trtbuild.records.generation import PAST

WORST = 1e9
"""The `Finding.fraction` that is reported for a wrong shape or a NaN."""
FAILED = 2.0
"""The `Finding.fraction` that is reported when a pass-or-fail check fails."""
Counts = Counter[Hashable]


class Finding(NamedTuple):
    """Holds the result of checking one output against one limit."""

    fraction: float
    """The error divided by the limit. Above 1, the check has failed."""
    problem: str
    """The message to show if the check has failed."""

    @classmethod
    def of(cls, error: float, allowed: float, problem: str) -> Finding:
        """Compare an error with its limit. An error of NaN always fails."""
        if error <= allowed:
            return cls(error / allowed if error > 0 else 0.0, problem)
        return cls(min(error / allowed, WORST) if error > allowed > 0 else WORST, problem)


@dataclass
class Judgement:
    """Holds the errors and the limit checks from comparing one output on one test case."""

    findings: list[Finding] = field(default_factory=list)
    error: float | None = None
    """The error that is compared with the tolerance, after the allowances are applied."""
    raw_error: float | None = None
    quantity: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    allowances: set[Allowance] = field(default_factory=set)
    counts: Counts = field(default_factory=Counter)
    """Counters that are summed over all cases and passed to `Comparator.judge_totals`."""
    images: list[MatchedImage] = field(default_factory=list)

    @property
    def fraction(self) -> float:
        return max((each.fraction for each in self.findings), default=0)

    @property
    def problem(self) -> str | None:
        return next((each.problem for each in self.findings if each.fraction > 1), None)


class Comparator(ABC):
    """Compares one kind of output with its reference, and keeps no state between test cases."""

    @abstractmethod
    def judge(self, case: Case, actual: Arrays, limits: Limits) -> dict[str, Judgement]:
        """Compare `actual` with the test case's expected values, and return a result per output."""

    def judge_totals(self, output: str, counts: Counts, limits: Limits) -> list[Finding]:
        """Check the limits that apply to all cases together, such as top-1 agreement."""
        return []


@dataclass(frozen=True)
class TensorComparator(Comparator):
    """Compares a single output. A wrong shape, a NaN or an unexpected infinity always fails."""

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
        # Calibrated ranges and a user's metric assume real data, and edge cases are synthetic.
        if limits.precision(self.name).is_quantized or limits.of(self.name).metric:
            return True
        # A nonzero past length with an empty KV cache never occurs in use. The decode steps cover
        # large positions.
        if limits.criteria.task.chooses_tokens and np.any(case.inputs.get(PAST, 0)):
            return True
        return bool(case.facts and case.facts.has_arbitrary_picks(self.name))


def raw_error(actual: Array, expected: Array) -> float:
    """Return the plain relative L2 error or, for integers, the fraction that differ."""
    if expected.dtype.kind in "biu":
        return metrics.mismatch_fraction(actual, expected)
    error = energy = 0.0
    for _, (found, wanted) in finite_chunks(actual, expected):
        found -= wanted
        error, energy = error + sum_of_squares(found), energy + sum_of_squares(wanted)
    return math.sqrt(error / (energy or 1))


def _shape_or_finiteness_problem(actual: Array, expected: Array) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if math.isfinite(largest_magnitude(actual) + largest_magnitude(expected)):
        return None
    if np.isnan(actual).any():
        return "holds NaN"
    # An infinity is correct where the reference has the same one, as in masked logits.
    infinite = np.isinf(actual) | np.isinf(expected)
    if (wrong := actual[infinite][actual[infinite] != expected[infinite]]).size:
        return "holds infinity" if np.isinf(wrong).any() else "has lost an infinity"
    return None
