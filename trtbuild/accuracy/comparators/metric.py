"""Compares an output with the user's own `verify.metric`."""

from __future__ import annotations

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import (
    FAILED,
    Finding,
    Judgement,
    TensorComparator,
    raw_error,
)
from trtbuild.accuracy.comparators.floats import add_requested_measures
from trtbuild.accuracy.limits import Limits
from trtbuild.data import Array


class UserMetric(TensorComparator):
    """Checks the user's score for an output against the tolerance, and fails an all-zero output."""

    def compare(self, actual: Array, expected: Array, case: Case, limits: Limits) -> Judgement:
        tolerance = limits.tolerance(self.name)
        error = limits.users_error(self.name, actual, expected)
        problem = f"scores {error:.3g} by your metric, and the tolerance is {tolerance:.3g}"
        judgement = Judgement([Finding.of(error, tolerance, problem)], error)
        if not actual.any() and raw_error(actual, expected):
            judgement.findings.insert(0, Finding(FAILED, "is all zeros"))
        if expected.dtype.kind not in "biu":
            add_requested_measures(judgement, self.name, actual, expected, limits)
        return judgement
