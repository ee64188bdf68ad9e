"""Ranks groups of nodes by the error that each causes when it alone runs in low precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from trtbuild.accuracy.comparators.base import WORST
from trtbuild.precision.search.budget import Budget

Group = tuple[str, ...]

_PARTS = 8
_NEGLIGIBLE = 1 / 6  # A group with less than this fraction of the target error is not split.
_COARSE = 0.1  # It is worth a warning if a group with this much of the compute stays unsplit.
# Adjacent groups both round the tensor between them, so their errors may count it twice.
_LEAST_GAIN = 1 / 2
_LEAST_COST = 0.002  # Each layer costs at least this fraction of the compute, for its casts.
_OTHER_COST = _LEAST_COST / 5  # The other nodes come in chains, which share their casts.
_NOT_MEASURED = WORST / 1000  # An error this large stands for a NaN or a wrong shape.


@dataclass
class Ranking:
    """Finds the nodes that lose the most accuracy in low precision, in few trials.

    It measures groups of consecutive nodes, and subdivides only the groups with a large error.
    """

    kinds: Sequence[Group]
    """The nodes to rank, in lists that no group may mix, since their costs differ so much."""
    costs: Mapping[str, float]
    """Each layer's fraction of the compute, which estimates the cost of its fallback."""
    errors: dict[Group, float] = field(default_factory=dict)

    def refine(
        self, measure: Callable[[Group], float], budget: Budget, total: float, target: float
    ) -> None:
        """Measure each group of nodes, and keep splitting those with a large error.

        `total` is the whole graph's error, and `target` is the error to get down to. Splitting
        stops when the remaining groups are negligible next to `target`, or the budget is spent.
        """

        def add(groups: Sequence[Group], at_most: float) -> None:
            self.errors |= {g: budget.trial(partial(measure, g), at_most) for g in groups}

        if not self.errors:
            count = min(_PARTS, budget.trials_left // (2 * len(self.kinds)))
            add([part for kind in self.kinds for part in _split(kind, count)], math.inf)
        while (stakes := self._stakes(total, target)) and budget.trials_left >= 2:
            worst = max(stakes, key=stakes.__getitem__)
            add(_split(worst, min(_PARTS, budget.trials_left)), self.errors.pop(worst))
        if any(self._cost(group) > _COARSE for group in stakes):
            budget.shortage = budget.nearest_limit

    def variances(self, total: float) -> dict[Group, float]:
        """Return each group's share of the squared `total` error.

        The groups with the most error for their compute come first. Independent errors add in
        squares. The shares are rescaled to match `total`, which was measured on more test cases,
        unless `total` stands for a NaN or a failed run.
        """
        squares = {group: min(error, WORST) ** 2 for group, error in self.errors.items()}
        measured = math.fsum(squares.values())
        gain = max(total**2 / measured, _LEAST_GAIN) if total < _NOT_MEASURED and measured else 1
        order = sorted(squares, key=lambda group: squares[group] / self._cost(group), reverse=True)
        return {group: gain * squares[group] for group in order}

    def _stakes(self, total: float, target: float) -> dict[Group, float]:
        """Return the groups of nodes worth splitting, with squared error times cost as priority."""
        return {
            group: variance * self._cost(group)
            for group, variance in self.variances(total).items()
            if len(group) > 1 and variance >= (_NEGLIGIBLE * target) ** 2
        }

    def _cost(self, group: Group) -> float:
        costs = self.costs
        return sum(max(costs[n], _LEAST_COST) if n in costs else _OTHER_COST for n in group)


def _split(names: Group, most: int) -> list[Group]:
    count = min(max(most, 1), len(names))
    return [names[i * len(names) // count : (i + 1) * len(names) // count] for i in range(count)]
