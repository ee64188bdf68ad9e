"""Adds test cases that take every converted branch, and refuses a branch that none can take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from trtbuild import progress
from trtbuild.data import Arrays
from trtbuild.diagnosis.report import Blocker, report
from trtbuild.errors import ModelError, listed
from trtbuild.frontends.source import CodeSource, ControlFlow
from trtbuild.pipeline.reference.branch_search import BranchSearch, Coverage, is_bounded
from trtbuild.pipeline.reference.source_runs import Reference
from trtbuild.profiles.points import Point
from trtbuild.records.graph import ConvertedFlow, Origin

_RUNS_AT_EACH_SHAPE = 40


@dataclass(frozen=True)
class BranchChecks:
    """Says what the test cases do at each converted branch and loop."""

    converted: tuple[ConvertedFlow, ...] = ()
    warnings: tuple[str, ...] = ()
    unreached: tuple[Blocker, ...] = ()

    def require_complete(self) -> None:
        if self.unreached:
            subject = "a part of this model cannot be checked"
            raise ModelError(report(subject, self.unreached), key=("model",))


def add_cases(reference: Reference, flows: Sequence[ControlFlow]) -> BranchChecks:
    """Add test cases to `reference` that take each side of each branch, and several trip counts."""
    source, samples = reference.source, reference.samples
    if not flows or not isinstance(source, CodeSource):
        return BranchChecks()
    progress.step("looking for inputs that take each branch")

    def fresh(point: Point, seed: int) -> Arrays:
        return samples.judging_at(point.sizes, seed)

    new_search = partial(
        BranchSearch, inputs=samples.inputs, visit=source.visit, add_case=reference.add_other_branch
    )
    search = new_search(flows)
    seen = search.cover(reference.cases, fresh)
    # A size that the trace assumed may matter on only one side, so take both at each such shape.
    branches = [each for each in flows if each.on_data and not each.is_loop]
    for case in [each for each in reference.cases if each.point.kind == "branch" and branches]:
        new_search(branches, most_runs=_RUNS_AT_EACH_SHAPE).cover([case], fresh)
    unbounded = [f"`{spec.name}`" for spec in samples.inputs if not is_bounded(spec)]
    warnings, unreached = [], []
    for flow in flows:
        if not (sides := seen.unreached(flow)):
            continue
        what = "enters the loop" if flow.is_loop else f"makes the condition {sides[0]}"
        if flow.on_data and unbounded and samples.is_random:
            unreached.append(_blocker(flow, what, search.runs, unbounded))
        else:
            limit = "the inputs' ranges" if samples.is_random else "`data`"
            warnings.append(
                f"at {flow.line}, none of {search.runs} inputs from "
                f"{limit if flow.on_data else 'the profiles'} {what}. That side is in the plan, "
                "but it is not checked"
            )
    warnings += [
        f"the loop at {flow.line} makes {min(counts)} trips on every input that was tried, so no "
        "other number of trips is checked"
        for flow in flows
        if flow.on_data and len(counts := seen.trips[flow.key]) == 1 and any(counts)
    ]
    converted = tuple(_record(each, seen) for each in flows)
    return BranchChecks(converted, tuple(warnings), tuple(unreached))


def _blocker(flow: ControlFlow, what: str, runs: int, unbounded: Sequence[str]) -> Blocker:
    return Blocker(
        flow.keyword,
        f"none of the {runs} inputs that were tried {what}, so the plan would hold code that no "
        "check has reached",
        "set `data` to samples of which some do. If real inputs never do, say so with `data`, or "
        f"with a `range` for {listed(unbounded)}",
        Origin(line=flow.line),
    )


def _record(flow: ControlFlow, seen: Coverage) -> ConvertedFlow:
    sides = (side for side in (True, False) if (flow.key, side) in seen.sides)
    return ConvertedFlow(
        function=flow.function,
        line=flow.line,
        keyword=flow.keyword,
        op=flow.op,
        on_data=flow.on_data,
        sides=() if flow.is_loop else tuple(sides),
        trips=tuple(sorted(seen.trips[flow.key])),
    )
