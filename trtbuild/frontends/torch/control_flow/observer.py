"""Runs the converted functions on real tensors, to see which way each branch goes."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from trtbuild.frontends.source import Visit
from trtbuild.frontends.torch.control_flow.sites import Site
from trtbuild.frontends.torch.control_flow.tracing.sizes import DynamicSizes
from trtbuild.frontends.torch.control_flow.tracing.tracer import Condition, Tracer

_MOST_TESTS = 2000
_MARGINS = {
    **dict.fromkeys(("gt", "ge", "greater"), lambda a, b: a - b),
    **dict.fromkeys(("lt", "le", "less"), lambda a, b: b - a),
    "eq": lambda a, b: -(a - b).abs(),
    "ne": lambda a, b: (a - b).abs(),
}
_LOGIC = {
    **dict.fromkeys(("and", "logical_and"), torch.minimum),
    **dict.fromkeys(("or", "logical_or"), torch.maximum),
    **dict.fromkeys(("invert", "logical_not"), torch.neg),
    "any": torch.max,
    "all": torch.min,
}


class Observer(Tracer):
    """Takes the place of the `Tracer` in a run on real tensors, where Python decides each branch.

    It follows the margin of each comparison: a number that is positive if the comparison holds, and
    near zero if a small change would flip it.
    """

    def __init__(self) -> None:
        super().__init__(DynamicSizes((), (), ()), (), (), lambda site: True)
        self.visit = Visit()
        self._margins: dict[int, tuple[Any, Any]] = {}
        self._tests = Counter[Site]()

    def truth(self, value: Any, site: Site) -> Condition:
        result = bool(value)
        if not torch.is_tensor(value):
            return result
        self._tests[site] += 1
        if self._tests[site] > _MOST_TESTS:
            raise RuntimeError(f"the loop at {site.place} does not end")
        margin = self._margin(value)
        gap = 1.0 if margin is None else float(margin.abs().nan_to_num(1e30).min())
        gaps = self.visit.gaps
        gaps[site, result] = 0
        gaps[site, not result] = min(gaps.get((site, not result), float("inf")), gap + 1e-30)
        return result

    def constant(self, value: Any) -> Any:
        return None

    def note_branch(self, site: Site, condition: Condition) -> None:
        self.visit.sides.add((site, condition))

    def note_trips(self, site: Site, count: int, *, is_new: bool = False) -> None:
        """Record a loop's trips so far. `is_new` says that this run of the loop has just begun."""
        counts = self.visit.trips.setdefault(site, [])
        if not is_new:
            counts.pop()
        counts.append(count)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if not torch.is_tensor(result) or result.dtype != torch.bool:
            return result
        name, margins = function.__name__.strip("_"), [self._margin(each) for each in args]
        if name in _MARGINS and len(args) == 2:
            margin = _MARGINS[name](*(torch.as_tensor(each).double() for each in args))
            self.visit.constants.update(each for each in args if type(each) in (int, float))
        elif name in _LOGIC and all(each is not None for each in margins) and not kwargs:
            margin = _LOGIC[name](*margins) if margins[0].numel() else None
        else:
            margin = margins[0] if name in ("reshape", "to", "bool") else None
        if margin is not None:
            self._margins[id(result)] = result, margin
        return result

    def _margin(self, value: Any) -> Any:
        if torch.is_tensor(value) and value.dtype != torch.bool:
            return value.double().abs()
        return self._margins.get(id(value), (None, None))[1]
