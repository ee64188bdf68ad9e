"""Compares integer and boolean outputs by equality: index 7 is no closer to 8 than to 700."""

from __future__ import annotations

import numpy as np

from trtbuild.accuracy import metrics
from trtbuild.accuracy.allowances import ROUNDED_NUMBERS, STRAY_INTEGERS
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import FAILED, Finding, Judgement, TensorComparator
from trtbuild.accuracy.comparators.floats import Floats
from trtbuild.accuracy.limits import Limits
from trtbuild.data import Array
from trtbuild.recipe.precision import Precision

_SMALLEST_CLASS = 16  # A class with fewer elements is judged as if it had this many.


class Integers(TensorComparator):
    """Checks the fraction of elements that differ, overall and for each class."""

    def compare(self, actual: Array, expected: Array, case: Case, limits: Limits) -> Judgement:
        judgement = self._count_differences(actual, expected, limits)
        is_rounded = case.facts is not None and case.facts.model.is_rounded(self.name)
        if is_rounded and judgement.fraction and limits.precision(self.name) != Precision.FP32:
            floats = Floats(self.name).compare(actual.astype(float), expected * 1.0, case, limits)
            if floats.fraction < judgement.fraction:
                floats.allowances.add(ROUNDED_NUMBERS)
                return floats
        return judgement

    def _count_differences(self, actual: Array, expected: Array, limits: Limits) -> Judgement:
        tolerance, error = limits.tolerance(self.name), metrics.mismatch_fraction(actual, expected)
        judgement = Judgement(error=error)
        if not error:
            return judgement
        if not actual.any():
            judgement.findings.append(Finding(FAILED, "is all zeros"))
        problem = f"differs in {error:.1%} of its integers, and {tolerance:.1%} may differ"
        if not tolerance:
            first = tuple(np.argwhere(actual != expected)[0].tolist())
            problem = (
                f"differs in {np.count_nonzero(actual != expected)} of its {expected.size} "
                f"integers, which must be exact: at {list(first)} it is {actual[first]}, "
                f"not {expected[first]}"
            )
        judgement.findings.append(Finding.of(error, tolerance, problem))
        classes, wrong, counts = metrics.class_errors(actual, expected)
        sizes = np.maximum(counts, _SMALLEST_CLASS)
        fractions = (wrong - STRAY_INTEGERS.size) / sizes
        worst = fractions.argmax()
        problem = (
            f"has class {classes[worst]} wrong in {wrong[worst]} elements, "
            f"and the reference has {counts[worst]} of that class"
        )
        judgement.findings.append(Finding.of(float(fractions[worst]), 2 * tolerance, problem))
        if (wrong > 2 * tolerance * counts).any():
            judgement.allowances.add(STRAY_INTEGERS)
        return judgement
