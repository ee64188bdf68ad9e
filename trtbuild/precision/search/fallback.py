"""Finds the fewest nodes to raise, so that a lowered graph stays within its limits."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.precision.rewrite.variants import Fallbacks, Variants
from trtbuild.recipe.precision import Precision

T = TypeVar("T")
Group = tuple[str, ...]
Score = Callable[[gs.Graph], float]
"""The share of the allowed error that a graph uses."""

_MOST_PRUNED = 12
_LEAST_COST = 0.002  # of the compute; even a tiny layer costs its conversions
_COST_OF_THE_REST = 1.5  # the trials after the ranking run more samples each


@dataclass
class FallbackSearch:
    variants: Variants
    mean_error: Score
    """Cheap and smooth, to rank by."""
    worst_error: Score
    """Thorough, to accept by."""
    budget: int
    deadline: float = math.inf
    """On the monotonic clock."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """By layer, its share of the compute, which raising it gives up."""
    trials: int = 0
    is_out_of_time: bool = False
    sensitivity: dict[str, float] = field(default_factory=dict)
    """The harm of each node alone or, in a large graph, of the run of nodes that it is in."""
    _rankings: dict[Group, list[Group]] = field(default_factory=dict)
    _worst_errors: dict[frozenset[tuple[str, Precision]], float] = field(default_factory=dict)

    def run(self, fraction: float) -> Fallbacks:
        """What to raise to use at most this share. Where the budget ends, it raises too much."""
        variants = self.variants

        def dequantized(base: Fallbacks) -> Fallbacks:
            layers = [name for name in variants.layers if name not in base]
            ranking = self._ranking(tuple(variants.layers), variants.quantizing_only)
            groups = [kept for g in ranking if (kept := tuple(n for n in g if n in layers))]
            return self._smallest_sufficient(groups, variants.float_precision, base, fraction)

        fallbacks = dequantized({})
        if len(fallbacks) < len(variants.layers) or self._fits(fallbacks, fraction):
            return fallbacks
        ranking = self._ranking(tuple(variants.narrow), variants.narrowing_only)
        widened = self._smallest_sufficient(ranking, Precision.FP32, fallbacks, fraction)
        return dequantized({name: each for name, each in widened.items() if each == Precision.FP32})

    def forget(self) -> None:
        """For when the meters have changed. The trials so far still count."""
        self._rankings.clear()
        self._worst_errors.clear()

    def everything(self) -> Fallbacks:
        return dict.fromkeys((*self.variants.layers, *self.variants.narrow), Precision.FP32)

    def _ranking(self, names: Group, only: Callable[[Group], gs.Graph]) -> list[Group]:
        """Most harmful first. Too many nodes are tried in runs, and the worst runs are halved."""
        if names not in self._rankings:
            allowed = max(1, self._trials_left(partial(only, names)) * 2 // 3)
            count, end = min(len(names), max(1, allowed * 2 // 3)), self.trials + allowed
            groups = [
                names[i * len(names) // count : (i + 1) * len(names) // count] for i in range(count)
            ]
            sensitivities: dict[Group, float] = {}
            while groups:
                sensitivities |= {
                    group: self._trial(self.mean_error, only, group) for group in groups
                }
                runs, groups = [group for group in sensitivities if len(group) > 1], []
                if runs and self.trials + 2 <= end and not self.is_out_of_time:
                    del sensitivities[worst := max(runs, key=sensitivities.__getitem__)]
                    groups = [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
            found = {name: error for group, error in sensitivities.items() for name in group}
            self.sensitivity = found | self.sensitivity
            is_priced = names == tuple(self.variants.layers)
            # Errors add up as their squares do.
            worth = {
                g: error**2 / (self._cost(g) if is_priced else 1)
                for g, error in sensitivities.items()
            }
            self._rankings[names] = sorted(sensitivities, key=worth.__getitem__, reverse=True)
        return self._rankings[names]

    def _cost(self, group: Group) -> float:
        return sum(max(self.costs.get(name, 0), _LEAST_COST) for name in group)

    def _trials_left(self, make: Callable[[], gs.Graph]) -> int:
        """One timed trial tells how many more fit, so that a slow graph is ranked more coarsely."""
        started = time.monotonic()
        self.mean_error(make())
        now = time.monotonic()
        affordable = (self.deadline - now) / (_COST_OF_THE_REST * (now - started))
        return int(min(self.budget - self.trials, max(affordable, 0)))

    def _smallest_sufficient(
        self, ranking: Sequence[Group], precision: Precision, base: Fallbacks, fraction: float
    ) -> Fallbacks:
        """The shortest head of the ranking that is enough, less what then proves needless."""

        def keeping(groups: Sequence[Group]) -> Fallbacks:
            return {**base, **{name: precision for group in groups for name in group}}

        too_few, enough = -1, len(ranking)
        while enough - too_few > 1:
            middle = min((too_few + enough) // 2, 2 * too_few + 2)  # a few usually do
            if self._fits(keeping(ranking[:middle]), fraction):
                enough = middle
            else:
                too_few = middle
        chosen = list(ranking[:enough])
        for group in chosen[-2::-1][:_MOST_PRUNED] if self._fits(keeping(chosen), fraction) else ():
            if self._fits(keeping(fewer := [g for g in chosen if g is not group]), fraction):
                chosen = fewer
        return keeping(chosen)

    def _fits(self, fallbacks: Fallbacks, fraction: float) -> bool:
        if (key := frozenset(fallbacks.items())) not in self._worst_errors:
            self._worst_errors[key] = self._trial(
                self.worst_error, self.variants.lowered, fallbacks
            )
        return self._worst_errors[key] <= fraction

    def _trial(self, score: Score, make: Callable[[T], gs.Graph], choice: T) -> float:
        self.is_out_of_time = time.monotonic() > self.deadline
        if self.trials >= self.budget or self.is_out_of_time:
            return math.inf
        progress.step("searching for the layers to raise", self.trials, self.budget)
        self.trials += 1
        return score(make(choice))
