"""Measures the error of each candidate graph in the search for layers to keep in higher precision.

It mainly uses calibration samples, so that the held-out ones remain a fair final test.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case, run_cases
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import with_facts
from trtbuild.accuracy.verdict import Mismatch, Verdict, check_cases
from trtbuild.data.edge_cases import FLAT, SCALE_GUESSES
from trtbuild.data.fitting import batch_dimension, fit
from trtbuild.data.generated import generate
from trtbuild.data.samples import in_memory
from trtbuild.precision.calibrate.calibrator import Calibrator
from trtbuild.precision.search.switches import Run
from trtbuild.profiles.optimization import corner
from trtbuild.profiles.points import Point
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.records.accuracy import OutputCheck

_RANKING_CASES = 3
# The ranking uses more cases than that if they hold at most this fraction of all input elements.
_RANKING_SHARE = 1 / 24
_NOISY = (*FLAT, *SCALE_GUESSES)
_FEWEST_SAMPLES = 8
_HARDEST_SHARE = 1 / 3

Series = list[Case]
"""Cases that must run in order: the steps of a model with state, or else a single case."""


class Score(NamedTuple):
    """Holds a graph's worst ratio of error to limit, on ordinary test cases and on edge cases."""

    usual: float
    edge_case: float = 0

    @classmethod
    def of(cls, verdict: Verdict) -> Score:
        errors = zip(verdict.cases, _case_errors(verdict), strict=False)
        edges = (error for case, error in errors if case.is_edge_case and error < math.inf)
        return cls(verdict.used_fraction, max(edges, default=0))

    def against(self, target: float) -> float:
        """Combine both ratios into one number that passes if it is at most `target`.

        Edge cases only have to stay within their limit, so their ratio is multiplied by `target`.
        """
        return max(self.usual, target * self.edge_case)


class Scorer:
    """Measures low-precision graphs against the fp32 graph, as a ratio of error to limit."""

    def __init__(
        self, graph: gs.Graph, calibrator: Calibrator, limits: Limits, failed: Point
    ) -> None:
        """Run the fp32 `graph` for reference outputs. `failed` identifies the failing test case."""
        self.limits, self.checker, session = limits, calibrator.checker, Session(emulated(graph))
        judged = {name for case in self.checker.cases for name in case.expected}
        cases = [
            Case(c.point, c.inputs, {n: v for n, v in session(c.inputs).items() if n in judged})
            for c in _cases(calibrator, limits.criteria, failed)
        ]
        model = next(case.facts for case in self.checker.cases if case.facts).model
        # The noise allowance costs four more runs, and covers only errors far above any target.
        cases = with_facts(model, cases, allows_noise=False)
        cases += [case for case in self.checker.cases if case.is_edge_case]
        self._series = [[case] for case in cases]
        if steps := [case for case in self.checker.cases if case.point.is_step]:
            self._series.append(steps)
        self._hard: list[Series] = []
        """The hardest cases for their size, which rank the nodes."""
        self._failing: list[Series] = []
        """The edge cases and held-out samples that failed, which weigh as much as `_hard`."""

    def focus(self, graph: gs.Graph) -> Score:
        """Score the fully converted `graph`, and by its errors pick test cases for later trials.

        The hardest cases come first, so that a failing trial stops early. Easy samples are dropped,
        unless a limit such as top-k agreement applies to all samples together.
        """
        verdict = self._verdict(self.checker.plan_session(graph), self._series)
        found = dict(zip(map(id, verdict.cases), _case_errors(verdict), strict=True))

        def error(series: Series) -> float:
            return max(found[id(case)] for case in series)

        self._series.sort(key=error, reverse=True)
        usual = [series for series in self._series if not series[0].is_edge_case]
        self._failing = [s for s in self._series if s[0].is_edge_case and error(s) > 1][:2]
        hard = [series for series in usual if error(series) >= min(error(usual[0]), 1) / 2]
        hard.sort(key=lambda series: _size(series) / (error(series) ** 2 or 1))
        room = _RANKING_SHARE * sum(map(_size, usual))
        for series in hard:
            room -= _size(series)
            if room >= 0 or sum(map(len, self._hard + self._failing)) < _RANKING_CASES:
                self._hard.append(series)
        if not verdict.totals:
            easy = usual[max(_FEWEST_SAMPLES, int(_HARDEST_SHARE * len(usual))) :]
            dropped = {id(series) for series in easy if series[0].point.kind == "sample"}
            self._series = [series for series in self._series if id(series) not in dropped]
        return Score.of(verdict)

    def add_failure(self, failure: Mismatch) -> bool:
        """Add the test cases behind `failure` to later trials. Return whether any are new."""
        samples = [case for case in self.checker.cases if case.point.kind == "sample"]
        known = {id(case) for series in self._series for case in series}
        failed = [failure.case] if failure.is_of_one_case else samples
        new = [[case] for case in failed if id(case) not in known]
        if new and failure.is_of_one_case:
            self._series[:0] = new
            self._failing = [*new, *self._failing[:1]]
        elif new:
            self._series = [*new, *(s for s in self._series if s[0].point.kind != "sample")]
        return bool(new)

    def typical_error(self, run: Run) -> float:
        """Return the RMS ratio of error to limit that `run` gets on a few hard test cases."""
        squares = []
        for series in filter(None, (self._hard, self._failing)):
            verdict = self._verdict(run, series)
            # A small case has few values, so its error is mostly chance.
            weights = [_size([case]) + 1 for case in verdict.cases]
            squares.append(np.average(np.square(_case_errors(verdict)), weights=weights))
        return math.sqrt(statistics.fmean(squares))

    def score(self, graph: gs.Graph, target: float) -> Score:
        """Score a graph on the test cases.

        Stop early if an error exceeds `target` times its limit.
        """
        return Score.of(self._verdict(self.checker.plan_session(graph), self._series, target))

    def _verdict(self, run: Run, series: Sequence[Series], target: float = math.inf) -> Verdict:
        cases = [case for each in series for case in each]
        results = run_cases(run, cases, self.checker.inputs)
        return check_cases(cases, results, self.limits, stop_early=target < math.inf, target=target)


def _size(series: Series) -> int:
    """Return the number of input elements, which estimates the cost of running the cases."""
    return sum(case.point.calls * each.size for case in series for each in case.inputs.values())


def _case_errors(verdict: Verdict) -> list[float]:
    """Return each test case's ratio of error to limit, or infinity where the graph did not run."""
    # Where the check would allow for much rounding noise, an error counts only if it still fails.
    errors = [
        max(
            (_output_error(o) for o in check.outputs if o.problem or case.point.kind not in _NOISY),
            default=0,
        )
        for case, check in zip(verdict.cases, verdict.checks, strict=False)
    ]
    return errors + [math.inf] * (len(verdict.cases) - len(errors))


def _output_error(check: OutputCheck) -> float:
    """Return an output's ratio of error to limit.

    For detections it includes the error of matched boxes, as lost boxes are too rare to rank by.
    """
    return max(check.used_share, (check.error or 0) / check.tolerance if check.detections else 0)


def _cases(calibrator: Calibrator, verify: Criteria, failed: Point) -> list[Case]:
    """Return the test cases on which the search scores its candidate graphs.

    They are the input shape that failed, the calibration samples, and the other tested shapes. Each
    shape uses its smallest batch, which is cheapest and does not average errors away.
    """
    inputs, settings = calibrator.checker.inputs, calibrator.settings
    # Limits on top-k agreement or matched boxes need more samples to be measured.
    has_top_k = any(limits.top_k for limits in (verify, *verify.outputs.values()))
    wanted = 32 if verify.task.nms else 16
    if (has_top_k or settings.precision.is_quantized) and not calibrator.source.is_random:
        wanted = 64
    drawn = calibrator.samples(repeats=4)
    if calibrator.source.is_random and not has_top_k and not verify.task.nms:
        # Random samples of the max shape would take most of the time, and only average more values.
        large = [c.point.sizes for c in calibrator.checker.cases if c.point.kind == "max"]
        drawn = (sample for sample in drawn if sample.sizes not in large)
    samples = in_memory(itertools.islice(drawn, wanted))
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
