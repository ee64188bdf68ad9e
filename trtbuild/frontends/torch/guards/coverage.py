"""Chooses input shapes that exercise every size-dependent branch in a torch model.

A trace follows one path through the model's Python, and records the conditions on sizes that lead
down that path. The model is traced again at a shape that no known path covers, until the whole
profile is covered. The exported graph is then checked on each path, and at each shape that violates
an assumption (a guard) that torch made while tracing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import sympy

from trtbuild.diagnosis.report import Blocker
from trtbuild.frontends.source import ExportBlocked
from trtbuild.frontends.torch.explain import escapes
from trtbuild.frontends.torch.guards.conditions import (
    Condition,
    TooManyShapes,
    dimensions,
    find_shape,
    symbol,
)
from trtbuild.frontends.torch.guards.size_decisions import SizeDecision, SizeTrace
from trtbuild.profiles.optimization import Sizes, corner, describe
from trtbuild.profiles.points import Point
from trtbuild.recipe.schema.model import Profile

_MOST_PATHS = 8


@dataclass
class PathCoverage:
    """Collects the shapes that are needed to check every path through the model's Python."""

    profiles: Sequence[Profile]
    points: list[Point] = field(default_factory=list)
    """The extra shapes at which the exported graph must be checked."""
    gaps: list[str] = field(default_factory=list)
    """The reasons why some paths may be unchecked."""

    def cover(self, first: SizeTrace, trace_at: Callable[[Sizes], SizeTrace]) -> None:
        """Find each size-dependent path through the model, and add test shapes for it to `points`.

        `first` is the export's own trace, and `trace_at` traces again at other sizes. Raises
        ExportBlocked if the model turns a dynamic size into a Python number, which the graph would
        hold as a constant.
        """
        traces = [first]
        try:
            paths = [self._path_condition(first)]
            for index, profile in enumerate(self.profiles):
                while sizes := _small_shape(sympy.Not(sympy.Or(*paths)), profile):
                    self.add(index, sizes)
                    if len(paths) == _MOST_PATHS:
                        self._refuse_frozen_sizes(traces)
                        self.gaps.append(f"it takes more than {_MOST_PATHS} paths")
                        break
                    traces.append(trace_at(sizes))
                    here = sympy.And(*(sympy.Eq(symbol(n), size) for n, size in sizes.items()))
                    path = self._path_condition(traces[-1])
                    if not traces[-1].is_complete:
                        self.gaps.append(f"it cannot be traced at {describe(sizes)}")
                    elif not find_shape(path & here, profile):
                        path = here
                    paths.append(path)
                    self.add(index, find_shape(path, profile, largest=True), "branch max")
        except TooManyShapes:
            self.gaps.append("the profile has too many shapes to try")
        decided = [each.condition for trace in traces for each in trace.decisions()]
        for condition in dict.fromkeys([*decided, *first.guards()]):
            self._add_counterexample(condition)

    def add(self, profile: int, sizes: Sizes | None, kind: str = "branch") -> None:
        if sizes and (point := Point(kind, profile, sizes)) not in self.points:
            self.points.append(point)

    def add_sizes(self, sizes: set[int]) -> None:
        """Add test shapes that set one dimension to each of `sizes`, and the others to min."""
        for index, profile in enumerate(self.profiles):
            for name, span in profile.items():
                for size in filter(span.holds, sorted(sizes)):
                    self.add(index, corner(profile, "min") | {name: size})

    def _add_counterexample(self, condition: Condition) -> None:
        """Add a test shape at which `condition` is false, if any profile contains such a shape."""
        try:
            for index, profile in enumerate(self.profiles):
                if sizes := find_shape(sympy.Not(condition), profile):
                    return self.add(index, sizes)
        except TooManyShapes:
            self.gaps.append(f"the profile has too many shapes to try `{condition}` on")
        return None

    def _path_condition(self, trace: SizeTrace) -> Condition:
        """Return the condition that a shape must meet to take the same path as this trace."""
        decided = [each.condition for each in trace.decisions() if each.kind != "check"]
        constants = {n: sympy.Eq(symbol(n), size) for n, size in trace.constants().items()}
        special = [each for each in constants.values() if each.rhs < 2]
        path = sympy.And(*decided, *special, *(symbol(name) > 0 for name in trace.positive()))
        # Branches on a size are not recorded once it is frozen.
        for name, constant in constants.items():
            if any(find_shape(path & ~constant, profile) for profile in self.profiles):
                self.gaps.append(f"torch.export freezes `{name}`")
        return path

    def _refuse_frozen_sizes(self, traces: Sequence[SizeTrace]) -> None:
        first, *others = ([d for d in each.decisions() if d.kind == "number"] for each in traces)
        seen = {each.condition for decisions in others for each in decisions}
        if varying := [each for each in first if each.condition not in seen]:
            raise ExportBlocked("it would freeze a size", [self._blocker(each) for each in varying])

    def _blocker(self, decision: SizeDecision) -> Blocker:
        site = escapes.EscapeSite("number", "int()", decision.origin)
        return escapes.size_blocker(site, dimensions(decision.condition, self.profiles[0]))


def _small_shape(condition: Condition, profile: Profile) -> Sizes | None:
    """Return a small shape at which the condition holds, avoiding the sizes 0 and 1 if possible."""
    sizes = find_shape(condition, profile)
    if not sizes:
        return None
    for name in profile:
        with suppress(TooManyShapes):
            if found := find_shape(condition & (symbol(name) > 1), profile):
                condition, sizes = condition & (symbol(name) > 1), found
    return sizes
