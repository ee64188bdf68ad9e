"""Defines the test cases that every build stage is checked on, and saves, loads and runs them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild.data import Arrays, archive, state_values
from trtbuild.data.edge_cases import EDGE_CASES
from trtbuild.profiles.points import Point
from trtbuild.records.graph import TensorSpec

if TYPE_CHECKING:
    from trtbuild.accuracy.output_facts import CaseFacts


@dataclass(frozen=True)
class Case:
    """One test case: a set of inputs, and the source model's outputs for them (the reference)."""

    point: Point
    inputs: Arrays = field(default_factory=dict)
    expected: Arrays = field(default_factory=dict)
    """The reference outputs. This is empty if the shape is too costly to run on a CPU."""
    facts: CaseFacts | None = None
    """What the comparators know about the outputs. `output_analysis.py` adds it after loading."""

    @property
    def is_edge_case(self) -> bool:
        return self.point.kind in EDGE_CASES

    def without(self, outputs: Collection[str]) -> Case:
        """Return a copy of this test case without expected values for the named outputs."""
        return replace(self, expected={n: v for n, v in self.expected.items() if n not in outputs})


def save_cases(path: Path, cases: Sequence[Case]) -> None:
    groups = [arrays for case in cases for arrays in (case.inputs, case.expected)]
    archive.save(path, groups, [asdict(case.point) for case in cases])


def load_cases(path: Path) -> list[Case]:
    groups, points = archive.load(path)
    return [Case(Point(**p), groups[2 * i], groups[2 * i + 1]) for i, p in enumerate(points)]


def run_cases(
    run: Callable[[Arrays], Arrays], cases: Iterable[Case], inputs: Sequence[TensorSpec]
) -> Iterator[Arrays]:
    """Call `run` on each test case and yield the outputs, or {} if the case has no expected values.

    For a stateful model, each call in a sequence is fed the state that the previous call returned,
    so that errors accumulate as they would in real use.
    """
    outputs: Arrays = {}
    for case in cases:
        if not case.expected:
            yield {}
            continue
        for _ in range(case.point.calls):
            carried = state_values.fed_back(inputs, outputs) if case.point.continues else {}
            outputs = run(case.inputs | carried)
        yield outputs
