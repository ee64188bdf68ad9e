"""Chooses how each output is compared with its reference: as floats, integers, boxes and so on.

To add a comparator, write its module and select it in `choose`.
"""

from __future__ import annotations

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import Comparator, TensorComparator
from trtbuild.accuracy.comparators.classes import ClassScores, needs_top_k
from trtbuild.accuracy.comparators.detections import DetectionLists, detector_of
from trtbuild.accuracy.comparators.floats import Floats
from trtbuild.accuracy.comparators.integers import Integers
from trtbuild.accuracy.comparators.metric import UserMetric
from trtbuild.accuracy.comparators.ranked import RankedOutputs
from trtbuild.accuracy.comparators.tokens import TokenLogits
from trtbuild.accuracy.limits import Limits
from trtbuild.records.generation import LOGITS


def choose(case: Case, limits: Limits) -> list[Comparator]:
    """Return the comparators for a test case. Every output is covered by exactly one of them."""
    chosen: list[Comparator] = []
    names = list(case.expected)
    if detector := detector_of(case, limits):
        chosen.append(DetectionLists(detector))
        names = [name for name in names if name not in detector.outputs]
    ranked = []
    for name in names:
        comparator = _for_tensor(name, case, limits)
        if case.facts and case.facts.depends_on_selection(name) and not limits.of(name).metric:
            ranked.append(comparator)
        else:
            chosen.append(comparator)
    return [*chosen, RankedOutputs(tuple(ranked))] if ranked else chosen


def _for_tensor(name: str, case: Case, limits: Limits) -> TensorComparator:
    comparator: TensorComparator
    if case.expected[name].dtype.kind in "biu":
        comparator = Integers(name)
    elif limits.criteria.task.chooses_tokens and name == LOGITS:
        comparator = TokenLogits(name)
    else:
        comparator = Floats(name)
    if limits.of(name).metric:
        comparator = UserMetric(name)
    return ClassScores(name, comparator) if needs_top_k(name, case, limits) else comparator
