"""Scores graphs for the accuracy search, mainly on calibration samples and not held-out ones."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case, run_cases
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import with_facts
from trtbuild.accuracy.verdict import Mismatch, Verdict, check_cases
from trtbuild.data.fitting import batch_dimension, fit
from trtbuild.data.generated import generate
from trtbuild.data.samples import in_memory
from trtbuild.precision.calibrate.calibrator import Calibrator
from trtbuild.profiles.optimization import corner
from trtbuild.profiles.points import Point
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.records.accuracy import OutputCheck

_RANKING_CASES = 6


class Scorer:
    """Measures the error of lowered graphs against the fp32 graph, as a fraction of the limits."""

    def __init__(
        self, graph: gs.Graph, calibrator: Calibrator, limits: Limits, failed: Point
    ) -> None:
        """Run the fp32 `graph` to get the references. `failed` is the case that missed a limit."""
        self.limits, self.checker, session = limits, calibrator.checker, Session(emulated(graph))
        judged = {name for case in self.checker.cases for name in case.expected}
        cases = [
            Case(c.point, c.inputs, {n: v for n, v in session(c.inputs).items() if n in judged})
            for c in _cases(calibrator, limits.criteria, failed)
        ]
        cases = with_facts(next(c.facts for c in self.checker.cases if c.facts).model, cases)
        edge_cases = [case for case in self.checker.cases if case.is_edge_case]
        self.cases = [*(c for c in edge_cases if c.point == failed), *cases]
        self.cases += [c for c in edge_cases if c.point != failed]
        steps = [case for case in self.checker.cases if case.point.is_step]
        self._ranking = steps if failed.is_step else self.cases[:_RANKING_CASES]
        self.cases = [*steps, *self.cases] if failed.is_step else [*self.cases, *steps]

    def add_failure(self, failure: Mismatch) -> bool:
        """Add the cases that failed the final check to the scoring. Return whether any are new."""
        samples = [case for case in self.checker.cases if case.point.kind == "sample"]
        known = {id(case) for case in self.cases}
        failed = [failure.case] if failure.is_of_one_case else samples
        new = [case for case in failed if id(case) not in known]
        if new and failure.is_of_one_case:
            self.cases[:0] = new
            self._ranking = [*new, *self._ranking[: _RANKING_CASES - 1]]
        elif new:
            self.cases = [*new, *(case for case in self.cases if case.point.kind != "sample")]
        return bool(new)

    def mean_error(self, graph: gs.Graph) -> float:
        """Return the mean fraction of the limits that a graph uses, on a few cases."""
        verdict = self._verdict(graph, self._ranking, stop_early=False)
        if len(verdict.checks) < len(self._ranking):
            return math.inf
        # The final check has the same edge cases, so they count only where they fail.
        return statistics.fmean(
            max(
                (_output_error(o) for o in check.outputs if o.problem or not case.is_edge_case),
                default=0,
            )
            for case, check in zip(self._ranking, verdict.checks, strict=True)
        )

    def worst_error(self, graph: gs.Graph) -> float:
        """Return the fraction of its tightest limit that a graph uses, on all cases."""
        return self._verdict(graph, self.cases, stop_early=True).used_fraction

    def _verdict(self, graph: gs.Graph, cases: Sequence[Case], *, stop_early: bool) -> Verdict:
        results = run_cases(Session(emulated(graph)), cases, self.checker.inputs)
        return check_cases(cases, results, self.limits, stop_early=stop_early)


def _output_error(check: OutputCheck) -> float:
    """Return an output's error for ranking. Lost boxes are rare, so matched boxes count too."""
    return max(check.used_share, (check.error or 0) / check.tolerance if check.detections else 0)


def _cases(calibrator: Calibrator, verify: Criteria, failed: Point) -> list[Case]:
    """Return the scoring cases: the shape that failed, the samples, and the other checked shapes.

    Each shape uses its smallest batch, which is cheapest and does not average errors away.
    """
    inputs, settings = calibrator.checker.inputs, calibrator.settings
    # Limits on top-k agreement or matched boxes need more samples to be measured.
    has_top_k = any(limits.top_k for limits in (verify, *verify.outputs.values()))
    wanted = 32 if verify.task.nms else 16
    if (has_top_k or settings.precision.is_quantized) and not calibrator.source.is_random:
        wanted = 64
    samples = in_memory(itertools.islice(calibrator.samples(repeats=4), wanted))
    usual = (c.point for c in calibrator.checker.cases if c.expected and not c.is_edge_case)
    checked = [point for point in usual if point.kind not in ("sample", "largest", "equal")]
    shapes: dict[str, Point] = {}
    for point in (failed, *checked):
        least = corner(settings.profiles[point.profile], "min") if settings.profiles else {}
        batch = {name: size for name, size in least.items() if name == batch_dimension(inputs)}
        shapes.setdefault(str(point.sizes | batch), Point("shape", 0, point.sizes | batch))
    first, *others = (
        Case(point, generate(inputs, point.sizes, 2000 + index))
        if calibrator.source.is_random
        else Case(point, fit(samples, inputs, point.sizes, start=-1 - index))
        for index, point in enumerate(shapes.values())
    )
    return [first, *(Case(Point("sample", 0, s.sizes), s.arrays) for s in samples), *others]
