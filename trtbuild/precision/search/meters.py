"""Scores a graph for the accuracy search, on samples that the final check never uses."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

import onnx_graphsurgeon as gs

from trtbuild.accuracy.agreement import agreements
from trtbuild.accuracy.cases import Case, in_turn
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.session import Session
from trtbuild.accuracy.verdict import judge_case
from trtbuild.data.fitting import batch_dimension, fit
from trtbuild.data.generated import generate
from trtbuild.data.samples import in_memory
from trtbuild.precision.calibrate.calibrator import Calibrator
from trtbuild.profiles.optimization import corner
from trtbuild.profiles.points import Point
from trtbuild.recipe.settings import PrecisionSettings
from trtbuild.records.accuracy import OutputCheck

_RANKING_CASES = 6


class Meters:
    def __init__(
        self, graph: gs.Graph, calibrator: Calibrator, settings: PrecisionSettings, failed: Point
    ) -> None:
        """The fp32 `graph` gives the reference. `failed` is a shape at which a limit was missed."""
        self.settings, session = settings, Session(emulated(graph))
        self.checker = calibrator.checker
        judged = {name for case in self.checker.cases for name in case.expected}
        cases = [
            Case(c.point, c.inputs, {n: v for n, v in session(c.inputs).items() if n in judged})
            for c in _cases(calibrator, settings, failed)
        ]
        cases = next(c.reading for c in self.checker.cases if c.reading).meaning.read(cases)
        hard = [case for case in self.checker.cases if case.is_hard]
        self.cases = [*(c for c in hard if c.point == failed), *cases]
        self.cases += [c for c in hard if c.point != failed]
        steps = [case for case in self.checker.cases if case.point.is_step]
        self.cases = [*steps, *self.cases] if failed.is_step else [*self.cases, *steps]

    def harm(self, graph: gs.Graph) -> float:
        limits = Limits(self.settings.precision, self.settings.verify)
        return statistics.fmean(
            max(map(_harm, checks), default=0)
            for checks in self._judged(graph, self.cases[:_RANKING_CASES], limits)
        )

    def load(self, graph: gs.Graph) -> float:
        limits = Limits(
            self.checker.arithmetic_of(graph, self.settings.precision), self.settings.verify
        )
        judged, worst = [], 0.0
        for checks in self._judged(graph, self.cases, limits):
            judged.append(checks)
            if (worst := max([worst, *(check.used_share for check in checks)])) > 1:
                return math.inf
        return max([worst, *(each.used_share for each in agreements(self.cases, judged, limits))])

    def _judged(
        self, graph: gs.Graph, cases: Sequence[Case], limits: Limits
    ) -> Iterator[list[OutputCheck]]:
        results = in_turn(Session(emulated(graph)), cases, self.checker.inputs)
        for case, actual in zip(cases, results, strict=True):
            # The final check has the same hard cases, so they need no margin.
            checks = judge_case(case, actual, limits)
            yield [check for check in checks if check.problem or not case.is_hard]


def _harm(check: OutputCheck) -> float:
    """Lost detections are too few to rank by, so the error of the matched ones counts."""
    return max(check.used_share, (check.error or 0) / check.tolerance if check.detections else 0)


def _cases(calibrator: Calibrator, settings: PrecisionSettings, failed: Point) -> list[Case]:
    """The shape that failed, samples as they are, and the other checked shapes.

    Each shape gets its smallest batch, which is the cheapest and does not average errors away.
    """
    inputs = calibrator.checker.inputs
    wanted = max(16, settings.verify.samples_checked)
    samples = in_memory(itertools.islice(calibrator.samples(repeats=4), wanted))
    checked = (
        case.point for case in calibrator.checker.cases if case.expected and not case.is_hard
    )
    shapes: dict[str, Point] = {}
    for point in (failed, *(each for each in checked if each.kind != "sample")):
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
