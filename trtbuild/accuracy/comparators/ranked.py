"""Compares outputs that depend on an ArgMax, TopK, NMS or threshold, allowing for near ties."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from trtbuild.accuracy.allowances import NEAR_TIE
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import (
    Comparator,
    Counts,
    Finding,
    Judgement,
    TensorComparator,
)
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE, Limits
from trtbuild.data import Arrays
from trtbuild.recipe.precision import lowest

_WORTH_RESOLVING = 0.1  # The accuracy search never targets less than this fraction of a limit.


@dataclass(frozen=True)
class RankedOutputs(Comparator):
    """Compares the outputs of an ArgMax, TopK, NMS or threshold together, allowing for near ties.

    When two nearly equal scores swap places, the boxes, scores and labels all reorder together.
    """

    tensors: tuple[TensorComparator, ...]

    def judge(self, case: Case, actual: Arrays, limits: Limits) -> dict[str, Judgement]:
        plain = self._judge_each(case, actual, limits)
        rounded = [name for name in plain if not limits.is_exact(name)]
        # Finding ties takes extra runs of the model, so skip it while the errors are small.
        if not case.facts or all(plain[name].fraction <= _WORTH_RESOLVING for name in rounded):
            return plain
        precision = lowest(*map(limits.precision, rounded))
        tolerance = min(DEFAULT_TOLERANCE[precision], *map(limits.tolerance, rounded))
        expected = {name: case.expected[name] for name in rounded}
        expected = case.expected | case.facts.resolve_ties(actual, expected, precision, tolerance)
        resolved = self._judge_each(replace(case, expected=expected), actual, limits)
        for name, judgement in resolved.items():
            judgement.raw_error = plain[name].raw_error
            if not np.array_equal(expected[name], case.expected[name]):
                judgement.allowances.add(NEAR_TIE)
        return resolved

    def judge_totals(self, output: str, counts: Counts, limits: Limits) -> list[Finding]:
        comparator = next(each for each in self.tensors if each.name == output)
        return comparator.judge_totals(output, counts, limits)

    def _judge_each(self, case: Case, actual: Arrays, limits: Limits) -> dict[str, Judgement]:
        return {each.name: each.judge(case, actual, limits)[each.name] for each in self.tensors}
