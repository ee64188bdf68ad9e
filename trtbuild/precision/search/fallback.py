"""Searches for the cheapest nodes to keep in higher precision so that a graph meets its limits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from trtbuild.precision.rewrite.variants import Fallbacks, Variants
from trtbuild.precision.search.budget import Budget
from trtbuild.precision.search.probes import Narrowing, Quantizing
from trtbuild.precision.search.ranking import Group, Ranking
from trtbuild.precision.search.scoring import Score, Scorer
from trtbuild.precision.search.switches import Run
from trtbuild.recipe.precision import Precision

_RANKING_SHARE = 2 / 3
_MOST_PRUNING_TRIALS = 6
_AIM = 0.95  # A prediction aims this far below the target, so that its trial usually passes.


@dataclass
class FallbackSearch:
    """Finds nodes to keep in higher precision (fallbacks), so that a graph is accurate enough.

    It ranks the nodes by the error that each causes, predicts how many are needed, and tests that
    prediction.
    """

    variants: Variants
    finished: Callable[[Fallbacks], gs.Graph]
    """A function that returns the lowered graph as it is after the later passes."""
    scorer: Scorer
    budget: Budget
    costs: Mapping[str, float]
    """Each layer's fraction of the compute."""
    scores: dict[frozenset[tuple[str, Precision]], Score] = field(default_factory=dict)
    """The result of each set of fallbacks that was tried."""
    sensitivity: dict[str, float] = field(default_factory=dict)
    """The error from lowering only this node or, where that is small, only its group of nodes."""
    _rankings: dict[str, Ranking] = field(default_factory=dict)

    def run(self, target: float) -> Fallbacks:
        """Return the nodes to keep in higher precision so that the error meets `target`.

        `target` is a fraction of the accuracy limits. If the trials or the time run out, the result
        keeps more nodes than necessary.
        """
        fallbacks = self._dequantized({}, target)
        if len(fallbacks) < len(self.variants.layers) or self._error(fallbacks, target) <= target:
            return fallbacks
        return self._dequantized(self._widened(fallbacks, target), target)

    def forget(self) -> None:
        """Clear the cached scores, after the test cases change. The trial budget is not reset."""
        self._rankings.clear()
        self.scores.clear()

    def everything(self) -> Fallbacks:
        """Return the last resort, which keeps every node in fp32."""
        return dict.fromkeys((*self.variants.layers, *self.variants.narrow), Precision.FP32)

    def error_in_fp32(self) -> float:
        """Return the error with no node lowered, as a fraction of the limit, using no trial."""
        return self.scorer.score(self.variants.graph, math.inf).usual

    def _dequantized(self, base: Fallbacks, target: float) -> Fallbacks:
        """Return the fallbacks in `base`, plus the layers to leave unquantized to meet `target`."""
        variants = self.variants
        if not variants.layers:
            return base

        def keeping(groups: Collection[Group]) -> Fallbacks:
            return {**_at(variants.float_precision, groups), **base}

        ranking = self._rankings.setdefault("layers", Ranking([tuple(variants.layers)], self.costs))
        variances = self._variances(ranking, Quantizing(variants), base, target)
        left = {group: each for group, each in variances.items() if set(group) - base.keys()}
        return keeping(self._cheapest(left, keeping, target))

    def _widened(self, base: Fallbacks, target: float) -> Fallbacks:
        """Return the 16-bit nodes to keep in fp32 to meet `target`, besides those in `base`."""
        masks = Narrowing(self.variants).masks
        kinds: dict[tuple[bool, bool], Group] = {}
        for name in self.variants.narrow:
            kind = name in masks, name in self.costs
            kinds[kind] = (*kinds.get(kind, ()), name)
        ranking = self._rankings.setdefault("narrow", Ranking(list(kinds.values()), self.costs))
        variances = self._variances(ranking, Narrowing(self.variants), base, target)
        chosen = self._cheapest(variances, lambda g: {**base, **_at(Precision.FP32, g)}, target)
        return _at(Precision.FP32, chosen)

    def _variances(
        self, ranking: Ranking, probe: Callable[[Group], Run], base: Fallbacks, target: float
    ) -> dict[Group, float]:
        """Return the squared error that each group of nodes causes, in ranked order.

        Return {} if the fallbacks in `base` already meet `target`. `probe` holds a copy of the
        weights, so callers should not keep it afterwards.
        """
        if (total := self._error(base, target)) <= target or not ranking.kinds:
            return {}
        with self.budget.part(_RANKING_SHARE) as budget:
            ranking.refine(lambda g: self.scorer.typical_error(probe(g)), budget, total, target)
        for each in reversed(self._rankings.values()):  # Quantization errors take precedence.
            self.sensitivity |= {n: error for group, error in each.errors.items() for n in group}
        return ranking.variances(total)

    def _cheapest(
        self,
        variances: Mapping[Group, float],
        keeping: Callable[[Collection[Group]], Fallbacks],
        target: float,
    ) -> list[Group]:
        """Return as few groups of nodes as will meet `target` when kept in higher precision.

        Groups are added in ranked order until the target is met, and then unneeded ones are
        removed.
        """
        groups, count, least_step = list(variances), 0, 1
        left = [*itertools.accumulate(reversed([*variances.values(), 0.0]))][::-1]
        while (error := self._error(keeping(groups[:count]), target)) > target:
            if count == len(groups):
                return groups
            # Errors add in squares, but a miss after that prediction is partly chance.
            allowed = left[count] * (_AIM * target / error) ** (1 if count else 2)
            predicted = next(index for index, rest in enumerate(left) if rest <= allowed)
            count = min(max(predicted, count + least_step), len(groups))
            least_step *= 2  # The prediction may keep falling short.
        # If the error has fallen by more than predicted, the sensitivities are too high.
        gain = min(1, error**2 / left[count]) if left[count] else 1
        chosen, needed, most = groups[:count], set(), count
        for _ in range(_MOST_PRUNING_TRIALS):
            candidates = {g: gain * variances[g] for g in chosen[::-1] if g not in needed}
            if not (spare := _within(candidates, (_AIM * target) ** 2 - error**2)[:most]):
                break
            fewer = [group for group in chosen if group not in spare]
            if (found := self._error(keeping(fewer), target)) <= target:
                chosen, error = fewer, found
            elif len(spare) == 1:
                needed.update(spare)
            else:
                most = len(spare) // 2
        return chosen

    def _error(self, fallbacks: Fallbacks, target: float) -> float:
        """Return the error, as a fraction of the limit, with these nodes kept in higher precision.

        Scoring stops early above `target`, so such a result is only a lower bound.
        """
        if (key := frozenset(fallbacks.items())) not in self.scores:
            self.scores[key] = self.budget.trial(
                lambda: self.scorer.score(self.finished(fallbacks), target), Score(math.inf)
            )
        return self.scores[key].against(target)


def _at(precision: Precision, groups: Collection[Group]) -> Fallbacks:
    return {name: precision for group in groups for name in group}


def _within(variances: Mapping[Group, float], room: float) -> list[Group]:
    """Pick groups of nodes greedily, in order, whose squared errors sum to at most `room`."""
    fitting = []
    for group, variance in variances.items():
        if variance <= room:
            fitting.append(group)
            room -= variance
    return fitting
