"""Searches for inputs that take each side of the model's converted branches.

It works like a fuzzer. For each comparison and each outcome, it keeps the input that came nearest,
and changes that input a little to come nearer still.
"""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import RunFailed
from trtbuild.data import Array, Arrays
from trtbuild.data.generated import FREE_KINDS, MASKS, as_mask, bounds_of
from trtbuild.frontends.source import ControlFlow, Visit
from trtbuild.profiles.points import Point
from trtbuild.records.graph import TensorSpec

TRIP_COUNTS = 3
"""The number of different trip counts to look for, in a loop whose end depends on the data."""
_RUNS_FOR_TRIP_COUNTS = 150
_MOST_SECONDS = 100
_SCALES = (2, 0.5, 4, 0.1, 10, 0.01, 100, 1000)
_SHIFTS = (0.5, 1, 3, 10, 100)
_LARGEST = 1e6


@dataclass
class Coverage:
    """Holds what the test cases have been seen to do at the converted branches and loops."""

    sides: set[tuple[Hashable, bool]] = field(default_factory=set)
    trips: dict[Hashable, set[int]] = field(default_factory=lambda: defaultdict(set))

    def add(self, visit: Visit) -> None:
        self.sides |= visit.sides
        for key, counts in visit.trips.items():
            self.trips[key].update(counts)

    def unreached(self, flow: ControlFlow) -> list[bool]:
        """Return the values that a condition never had. A loop needs True, to run its body."""
        if flow.is_loop:
            return [] if any(self.trips[flow.key]) else [True]
        return [side for side in (True, False) if (flow.key, side) not in self.sides]

    def lacks_trip_counts(self, flow: ControlFlow) -> bool:
        return flow.is_loop and flow.on_data and len(self.trips[flow.key]) < TRIP_COUNTS

    def gains_from(self, visit: Visit, flow: ControlFlow) -> bool:
        if not flow.is_loop:
            return any((flow.key, side) in visit.sides for side in self.unreached(flow))
        new = set(visit.trips.get(flow.key, ())) - self.trips[flow.key]
        return bool(new) and (
            self.lacks_trip_counts(flow) or any(new) == bool(self.unreached(flow))
        )


@dataclass
class BranchSearch:
    """Runs the model on changed inputs, and keeps those that take a new branch or trip count."""

    flows: Sequence[ControlFlow]
    inputs: Sequence[TensorSpec]
    visit: Callable[[Arrays], Visit]
    """Runs the model, and says which way it went."""
    add_case: Callable[[Point, Arrays], bool]
    """Adds the inputs as a test case, unless the model gives no usable result for them."""
    most_runs: int = 3000
    coverage: Coverage = field(default_factory=Coverage)
    runs: int = 0
    _nearest: dict[Hashable, tuple[float, Case]] = field(default_factory=dict)
    _constants: set[float] = field(default_factory=set)
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def cover(self, cases: Sequence[Case], fresh: Callable[[Point, int], Arrays]) -> Coverage:
        """Add test cases until every side is taken, or the search runs out of tries.

        `cases` are those that exist already. `fresh(point, seed)` makes ordinary inputs.
        """
        cases = sorted((each for each in cases if each.expected), key=_size)
        if not any(each.on_data for each in self.flows):  # One case of each shape is enough.
            cases = list({str(each.point.sizes): each for each in reversed(cases)}.values())
        for case in cases:
            if visit := self._run(case):
                self.coverage.add(visit)
        if not self._is_worth_going_on():
            return self.coverage
        deadline = time.monotonic() + _MOST_SECONDS
        for case in self._candidates([c for c in cases if not c.is_edge_case], fresh):
            if not self._is_worth_going_on() or time.monotonic() > deadline:
                break
            visit = self._run(case)
            is_new = visit and any(self.coverage.gains_from(visit, each) for each in self.flows)
            if visit and is_new and self.add_case(case.point, case.inputs):
                self.coverage.add(visit)
        return self.coverage

    def _is_worth_going_on(self) -> bool:
        if any(each.on_data and self.coverage.unreached(each) for each in self.flows):
            return self.runs < self.most_runs
        lacks_counts = any(map(self.coverage.lacks_trip_counts, self.flows))
        return lacks_counts and self.runs < min(_RUNS_FOR_TRIP_COUNTS, self.most_runs)

    def _run(self, case: Case) -> Visit | None:
        self.runs += 1
        try:
            visit = self.visit(case.inputs)
        except RunFailed:
            return None
        self._constants |= visit.constants
        for goal, gap in visit.gaps.items():
            if goal not in self._nearest or gap < self._nearest[goal][0]:
                self._nearest[goal] = gap, case
        return visit

    def _candidates(
        self, usual: Sequence[Case], fresh: Callable[[Point, int], Arrays]
    ) -> Iterator[Case]:
        """Yield inputs to try, the most ordinary ones first."""
        base = usual[min(1, len(usual) - 1)]  # The smallest shape often has a single row.
        for seed in range(8):
            yield Case(base.point, fresh(base.point, 1000 + seed))
        steps = itertools.zip_longest(_SCALES, _SHIFTS, fillvalue=0)
        for scale, shift in itertools.chain.from_iterable(
            ((a, 0), (1, b), (1, -b), (-a, 0)) for a, b in steps
        ):
            if (scale, shift) != (1, 0):
                yield self._changed(base, self.inputs, lambda v, a=scale, b=shift: v * a + b)
        while True:
            missed = [case for gap, case in self._nearest.values() if gap]
            reached = [case for _, case in self._nearest.values()]
            pool = missed if missed and self._random.random() < 0.85 else [*reached, *usual[:4]]
            case = pool[self._random.integers(len(pool))]
            spec = self.inputs[int(self._random.integers(len(self.inputs)))]
            yield self._changed(case, [spec], self._mutated)

    def _changed(
        self, case: Case, specs: Iterable[TensorSpec], change: Callable[..., Array]
    ) -> Case:
        """Return the case with these inputs changed, as far as their ranges and kinds allow."""
        inputs = dict(case.inputs)
        for spec in specs:
            values = inputs[spec.name]
            if not values.size or spec.values is not None:
                continue
            if spec.kind in MASKS:
                visible = np.arange((values.shape or [1])[-1]) <= self._random.integers(values.size)
                inputs[spec.name] = as_mask(spec, np.resize(visible, values.shape))
            elif spec.kind in (*FREE_KINDS, "timesteps"):
                inputs[spec.name] = _valid(spec, change(values.astype(np.float64)))
        return Case(case.point, inputs)

    def _mutated(self, values: Array) -> Array:
        """Change all, a row, a column or one element, by an amount of random magnitude."""
        random = self._random
        step = (np.abs(values).mean() + 0.1) * 10 ** random.uniform(-3, 1) * random.choice([-1, 1])
        constant = random.choice([0, 1, *sorted(self._constants)])
        changed = [
            values + step,
            values + step * random.standard_normal(values.shape),
            values + step * random.standard_normal(values.shape[-1:]),
            values * np.exp(random.standard_normal() * 10 ** random.uniform(-2, 0.5)),
            np.full_like(values, constant + random.choice([0, step])),
            values + random.choice([-1, 1]),
        ][random.integers(6)]
        chosen = np.zeros(values.shape, bool)
        keeps = random.choice([0, 0.5, 1])
        chosen[
            tuple(
                random.integers(n) if random.random() < keeps else slice(None) for n in values.shape
            )
        ] = True
        return np.where(chosen, changed, values)


def is_bounded(spec: TensorSpec) -> bool:
    """Return whether the recipe, or the dtype, says which values an input can have."""
    is_structured = spec.values is not None or spec.kind not in FREE_KINDS
    return spec.range is not None or is_structured or spec.dtype in ("bool", "uint8")


def _valid(spec: TensorSpec, values: Array) -> Array:
    if "float" in spec.dtype and spec.kind != "integers":
        largest = float(np.finfo(np.float16).max) if spec.dtype == "float16" else _LARGEST
        return np.asarray(np.clip(values, *spec.range or (-largest, largest)), spec.dtype)
    low, high = (
        bounds_of(spec) if is_bounded(spec) else (0, 128 if spec.dtype == "int8" else 1 << 15)
    )
    return np.asarray(np.clip(np.rint(values), low, high - 1), spec.dtype)


def _size(case: Case) -> int:
    return sum(values.size for values in case.inputs.values())
