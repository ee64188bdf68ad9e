"""Checks how often a classifier's top class agrees with the reference's, over all samples."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from trtbuild.accuracy import metrics
from trtbuild.accuracy.allowances import TOP_1_TIE
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import Counts, Finding, Judgement, TensorComparator
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE, Limits
from trtbuild.accuracy.tensors.quantities import finite, mask_threshold
from trtbuild.data import Array
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import TopK

QUANTIZED_TOP_1 = TopK(k=1, agreement=0.95)
"""The default limit for quantized classifiers. `top_k`, `cosine` or `metric` replaces it."""

_SCORE_NAMES = re.compile(r"logit|prob|class|cls|pred", re.IGNORECASE)
_OTHER_NAMES = re.compile(r"embed|feat|hidden|pool|box|point|latent", re.IGNORECASE)
_MOST_CLASSES_OF_A_POSITION = 4096  # A larger axis is taken to be a vocabulary.


def needs_top_k(name: str, case: Case, limits: Limits) -> bool:
    """Return whether top-k agreement is checked: on request, or for a quantized classifier."""
    values, asked = case.expected[name], limits.of(name)
    if values.dtype.kind in "biu" or not values.ndim or not values.size or case.is_edge_case:
        return False
    if asked.top_k:
        return True
    is_something_else = asked.metric or asked.cosine or limits.criteria.task.chooses_tokens
    if not limits.precision(name).is_quantized or is_something_else:
        return False
    return _holds_class_scores(name, values, case, limits.axis(name, values.ndim))


def _holds_class_scores(name: str, values: Array, case: Case, axis: int) -> bool:
    """Guess whether an output holds class scores, from its name, shape and last layer."""
    classes = values.shape[axis]
    is_one_row_each = values.size == classes * (len(values) if values.ndim > 1 else 1)
    if classes < 2 or (classes > _MOST_CLASSES_OF_A_POSITION and not is_one_row_each):
        return False
    segments = case.facts.model.segments.get(name, []) if case.facts else []
    if len(segments) > 1 or _OTHER_NAMES.search(name):
        return False
    if _SCORE_NAMES.search(name) or any(segment.is_distribution for segment in segments):
        return True
    return is_one_row_each and any(
        segment.is_linear or segment.is_probability for segment in segments
    )


@dataclass(frozen=True)
class ClassScores(TensorComparator):
    """Adds a check of top-k agreement to another comparator."""

    values: TensorComparator
    """The comparator that checks the scores' numeric values."""

    def compare(self, actual: Array, expected: Array, case: Case, limits: Limits) -> Judgement:
        judgement = self.values.compare(actual, expected, case, limits)
        axis, asked = limits.axis(self.name, expected.ndim), limits.of(self.name).top_k
        keeps = metrics.keeps_best_class(actual, expected, (asked or QUANTIZED_TOP_1).k, axis)
        judgement.metrics["top_k"] = float(keeps.mean())
        if not asked and (ties := ~keeps & _is_near_tie(actual, expected, axis)).any():
            keeps = keeps | ties
            judgement.allowances.add(TOP_1_TIE)
        kind = "samples" if case.point.kind == "sample" else "others"
        judgement.counts.update({(kind, "rows"): keeps.size, (kind, "kept"): int(keeps.sum())})
        return judgement

    def judge_totals(self, output: str, counts: Counts, limits: Limits) -> list[Finding]:
        """Check the top-k agreement over all data samples.

        If there are no samples and the recipe sets `top_k`, the generated test cases are used.
        """
        asked = limits.of(output).top_k
        kind = "samples" if counts["samples", "rows"] or not asked else "others"
        limit, rows, kept = asked or QUANTIZED_TOP_1, counts[kind, "rows"], counts[kind, "kept"]
        problem = (
            f"keeps the best class in its top {limit.k} for {kept} of {rows} rows, "
            f"and {limit.agreement:.1%} must agree"
        )
        return [Finding.of(1 - kept / rows, 1 - limit.agreement + 1e-9, problem)] if rows else []


def _is_near_tie(actual: Array, expected: Array, axis: int) -> Array:
    """Mark the rows whose predicted class is within fp16 rounding of the reference's top score."""
    scores = finite(expected)
    spread = np.std(scores, axis, where=np.abs(scores) < mask_threshold([scores]))
    width = TOP_1_TIE.size * DEFAULT_TOLERANCE[Precision.FP16] * spread
    return metrics.top_1_gaps(actual, expected, axis) <= width
