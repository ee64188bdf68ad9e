"""Compares float outputs by their relative L2 error."""

from __future__ import annotations

import math

import numpy as np

from trtbuild.accuracy import metrics
from trtbuild.accuracy.allowances import ONE_SLICE, ROUNDING_NOISE
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import FAILED, Finding, Judgement, TensorComparator
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE, Limits
from trtbuild.accuracy.output_facts import ONE_SEGMENT
from trtbuild.accuracy.tensors.float_errors import FloatErrors
from trtbuild.accuracy.tensors.quantities import QuantityLayout, finite
from trtbuild.accuracy.tensors.rounding_noise import is_drowned
from trtbuild.accuracy.tensors.segments import Segment
from trtbuild.data import Array
from trtbuild.recipe.precision import Precision

_DROWNED = "; the model amplifies rounding so much that the last bits of its inputs decide it"


class Floats(TensorComparator):
    """Checks a float output's relative L2 error, both overall and for each row or channel.

    If the values have a large mean, the error is also checked against their standard deviation.
    """

    def compare(self, actual: Array, expected: Array, case: Case, limits: Limits) -> Judgement:
        judgement = self._measure(actual, expected, case, limits)
        # Measuring rounding noise takes extra runs of the model, so do it only after a failure.
        if not judgement.problem or not case.facts or self.name not in case.facts.model.layouts:
            return judgement
        noise = case.facts.noise(limits.precision(self.name)).get(self.name)
        if noise is None or noise.shape != expected.shape:
            return judgement
        reach = ROUNDING_NOISE.size * noise
        if not case.is_edge_case and is_drowned(expected, reach, case.inputs):
            judgement.findings = [Finding(f, text + _DROWNED) for f, text in judgement.findings]
            return judgement
        step = np.clip(finite(actual) - finite(expected), -reach, reach)
        judgement = self._measure(actual, expected + step, case, limits)
        judgement.allowances.add(ROUNDING_NOISE)
        return judgement

    def _measure(self, actual: Array, expected: Array, case: Case, limits: Limits) -> Judgement:
        tolerance, rounding = limits.tolerance(self.name), limits.default_tolerance(self.name)
        layout, segment_ids = self._layout(expected, case)
        precision = limits.precision(self.name)
        errors = FloatErrors(
            actual, expected, layout, segment_ids, precision, min(tolerance, rounding)
        )
        error, quantity = float(errors.errors.max(initial=0)), errors.worst_quantity()
        judgement = Judgement(
            error=error, quantity=quantity, allowances=errors.allowances_used(tolerance)
        )
        findings, where = judgement.findings, quantity and f" in {quantity}"
        if error > 0.5 and not actual.any():
            findings.append(Finding(FAILED, "is all zeros"))
        problem = (
            f"is off by {error:.3g} (relative L2){where}, and the tolerance is {tolerance:.3g}"
        )
        findings.append(Finding.of(error, tolerance, problem))
        if lost := errors.lost_channel(rounding):
            findings.append(Finding(FAILED, f"has lost channel {lost[1]} of axis {lost[0]}"))
        for each in errors.worst_slices():
            allowed = tolerance * (ONE_SLICE.size + 4 / math.sqrt(each.size))
            problem = (
                f"is off by {each.error:.3g} at index {each.index} of axis {each.axis}, "
                f"and one slice may be off by {allowed:.3g}"
            )
            findings.append(Finding.of(each.error, allowed, problem))
            if tolerance < each.error <= allowed:
                judgement.allowances.add(ONE_SLICE)
        # Values that pass a threshold have a small spread by construction.
        is_selected = case.facts is not None and case.facts.is_thresholded(self.name)
        if not case.is_edge_case and not is_selected:
            # TF32 has fp16's mantissa, so a large offset costs it as many digits as in fp16.
            least = DEFAULT_TOLERANCE[Precision.FP16] if precision == Precision.TF32 else 0
            allowed = max(tolerance, least)
            judgement.error = max(error, errors.spread_error)
            problem = (
                f"is off by {errors.spread_error:.3g} of its spread (standard deviation), which is "
                f"checked because its mean is large, and the tolerance is {allowed:.3g}"
            )
            findings.append(Finding.of(errors.spread_error, allowed, problem))
        add_requested_measures(judgement, self.name, actual, expected, limits)
        return judgement

    def _layout(self, expected: Array, case: Case) -> tuple[QuantityLayout, Array]:
        """Return the groups of this output that are measured apart, and each element's origin.

        An output may be a concatenation of several tensors, such as boxes and scores. The array
        gives, for each element, the index of the tensor that it came from.
        """
        facts = case.facts
        if facts and self.name in facts.model.layouts:
            return facts.model.layouts[self.name], facts.segment_ids(self.name, expected.shape)
        return QuantityLayout.of([Segment()], [(expected, ONE_SEGMENT)], [expected]), ONE_SEGMENT


def add_requested_measures(
    judgement: Judgement, name: str, actual: Array, expected: Array, limits: Limits
) -> None:
    """Measure `cosine` and `worst_channel`, where the recipe sets a limit for them."""
    asked = limits.of(name)
    if not expected.size or not expected.ndim:
        return
    axis = limits.axis(name, expected.ndim)
    if (least := asked.cosine) is not None:
        value = judgement.metrics["cosine"] = metrics.cosine(finite(actual), finite(expected), axis)
        problem = f"has a cosine of {value:.6g}, and needs {least:.6g}"
        judgement.findings.append(Finding.of(1 - value, 1 - least + 1e-12, problem))
    if (most := asked.worst_channel) is not None:
        errors = metrics.channel_errors(finite(actual), finite(expected), axis)
        value = judgement.metrics["worst_channel"] = float(errors.max())
        problem = f"is off by {value:.3g} in channel {errors.argmax()}, and the limit is {most:g}"
        judgement.findings.append(Finding.of(value, most, problem))
