"""Searches for the fewest nodes to keep in higher precision so that a graph meets its limits."""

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
"""A function that returns a graph's error as a fraction of the allowed error."""

_MOST_PRUNED = 12
_LEAST_COST = 0.002  # Each layer costs at least this fraction of the compute, for its casts.
_COST_OF_THE_REST = 1.5  # Trials after the ranking take longer, since they run more samples.


@dataclass
class FallbackSearch:
    """Ranks nodes by sensitivity, and then bisects for how many of them must fall back."""

    variants: Variants
    mean_error: Score
    """A cheap score on a few cases, which is used to rank the nodes."""
    worst_error: Score
    """A thorough score on all cases, which is used to accept a graph."""
    budget: int
    deadline: float = math.inf
    """The `time.monotonic()` value at which the search stops."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """Each layer's fraction of the compute, which estimates the cost of its fallback."""
    trials: int = 0
    is_out_of_time: bool = False
    sensitivity: dict[str, float] = field(default_factory=dict)
    """The error from lowering only this node or, in a large graph, only its group of nodes."""
    _rankings: dict[Group, list[Group]] = field(default_factory=dict)
    _worst_errors: dict[frozenset[tuple[str, Precision]], float] = field(default_factory=dict)

    def run(self, fraction: float) -> Fallbacks:
        """Return the fallbacks that bring the error within this fraction of the limits.

        If the trials or the time run out, the result keeps more nodes than necessary.
        """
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
        """Clear the cached scores after the scoring cases change. Used trials still count."""
        self._rankings.clear()
        self._worst_errors.clear()

    def everything(self) -> Fallbacks:
        """Return the fallbacks that keep every node in fp32."""
        return dict.fromkeys((*self.variants.layers, *self.variants.narrow), Precision.FP32)

    def _ranking(self, names: Group, only: Callable[[Group], gs.Graph]) -> list[Group]:
        """Return groups of nodes, the most sensitive first.

        If there are more nodes than trials, neighbours are scored together and the worst groups are
        split.
        """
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
            # Independent errors add in squares.
            worth = {
                g: error**2 / (self._cost(g) if is_priced else 1)
                for g, error in sensitivities.items()
            }
            self._rankings[names] = sorted(sensitivities, key=worth.__getitem__, reverse=True)
        return self._rankings[names]

    def _cost(self, group: Group) -> float:
        return sum(max(self.costs.get(name, 0), _LEAST_COST) for name in group)

    def _trials_left(self, make: Callable[[], gs.Graph]) -> int:
        """Time one trial, and return how many more fit within the budget and the deadline."""
        started = time.monotonic()
        self.mean_error(make())
        now = time.monotonic()
        affordable = (self.deadline - now) / (_COST_OF_THE_REST * (now - started))
        return int(min(self.budget - self.trials, max(affordable, 0)))

    def _smallest_sufficient(
        self, ranking: Sequence[Group], precision: Precision, base: Fallbacks, fraction: float
    ) -> Fallbacks:
        """Find the shortest prefix of the ranking that meets the target, and then prune it."""

        def keeping(groups: Sequence[Group]) -> Fallbacks:
            return {**base, **{name: precision for group in groups for name in group}}

        too_few, enough = -1, len(ranking)
        while enough - too_few > 1:
            middle = min((too_few + enough) // 2, 2 * too_few + 2)  # A few groups usually suffice.
            if self._fits(keeping(ranking[:middle]), fraction):
                enough = middle
            else:
                too_few = middle
        chosen = list(ranking[:enough])
        if not self._fits(keeping(chosen), fraction):
            return keeping(chosen)
        for group in chosen[-2::-1][:_MOST_PRUNED]:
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
        progress.step(
            "searching for the layers to keep in higher precision", self.trials, self.budget
        )
        self.trials += 1
        return score(make(choice))
