"""Compares outputs with the reference on each test case. Every accuracy check goes through here."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from trtbuild.accuracy import comparators
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import WORST, Comparator, Counts, Finding, Judgement
from trtbuild.accuracy.cpu.session import RunFailed
from trtbuild.accuracy.detection.box_matching import MatchedImage
from trtbuild.accuracy.detection.gallery import worst_images
from trtbuild.accuracy.limits import Limits
from trtbuild.data import Arrays
from trtbuild.errors import AccuracyError
from trtbuild.records.accuracy import CaseCheck, DetectionCounts, OutputCheck, Stage, StageCheck
from trtbuild.records.graph import shape_output_name


class Mismatch(AccuracyError):
    """Raised when a stage's outputs differ from the source model's by more than the limits."""

    def __init__(
        self, stage: Stage, case: Case, problem: str, *, is_of_one_case: bool = True
    ) -> None:
        where = f"at {case.point}" if is_of_one_case else "over all samples"
        super().__init__(f"the {stage} stage is wrong {where}: {problem}")
        self.stage, self.case, self.is_of_one_case = stage, case, is_of_one_case


@dataclass(frozen=True)
class Failure:
    """Describes one limit that was missed, or a graph that failed to run."""

    index: int | None
    """The index of the case, or None for a limit that spans all cases."""
    problem: str
    output: str | None = None

    def __str__(self) -> str:
        return f"output `{self.output}` {self.problem}" if self.output else self.problem


@dataclass
class Verdict:
    """Holds the outcome of an accuracy check over a list of test cases."""

    cases: Sequence[Case]
    limits: Limits
    checks: list[CaseCheck] = field(default_factory=list)
    """The record of each case that was checked before the check stopped."""
    failures: list[Failure] = field(default_factory=list)
    totals: list[Finding] = field(default_factory=list)
    """The findings for the limits that apply to all cases together."""
    images: list[tuple[Case, int, MatchedImage]] = field(default_factory=list)
    """For a detector, each image's case, batch index and matched boxes."""
    used_fraction: float = 0
    """The largest fraction of a limit that is used, or infinity if the graph did not run.

    Edge cases do not count: they are the same on every run, and need no margin.
    """

    def require_passed(self, stage: Stage, note: str = "") -> StageCheck:
        """Return the measured errors for the report, or raise Mismatch if a check failed."""
        if self.failures:
            first = self.failures[0]
            case = self.cases[first.index or 0]
            raise Mismatch(stage, case, str(first), is_of_one_case=first.index is not None)
        is_bgr = self.limits.criteria.task.is_bgr
        images = () if stage == "export" else worst_images(self.images, is_bgr=is_bgr)
        cases = tuple(self.checks)
        return StageCheck(stage=stage, status="passed", note=note, cases=cases, pictures=images)


def check_cases(
    cases: Sequence[Case],
    results: Iterable[Arrays],
    limits: Limits,
    *,
    stop_early: bool = True,
    target: float = 1,
) -> Verdict:
    """Compare each result with its test case, and then check the limits that span all cases.

    `results` may be lazy, and may raise RunFailed. With `stop_early`, checking stops at the first
    failure, or at the first case whose error exceeds `target` times its limit.
    """
    verdict, pending = Verdict(cases, limits), iter(results)
    counts: dict[str, Counts] = defaultdict(Counter)
    counters: dict[str, Comparator] = {}
    for index, case in enumerate(cases):
        try:
            actual = trim_padding(next(pending), case.expected)
        except RunFailed as error:
            verdict.failures.append(Failure(index, f"it fails to run: {error}"))
            verdict.used_fraction = math.inf
            return verdict
        case_limits = limits.for_edge_case() if case.is_edge_case else limits
        judgements = _missing_or_nan(case, actual)
        if not judgements:
            for comparator in comparators.choose(case, case_limits):
                found = comparator.judge(case, actual, case_limits)
                counters |= {name: comparator for name in found if found[name].counts}
                judgements |= found
        for name, judgement in judgements.items():
            counts[name].update(judgement.counts)
            verdict.images += [(case, row, each) for row, each in enumerate(judgement.images)]
            if judgement.problem:
                verdict.failures.append(Failure(index, judgement.problem, name))
            if not case.is_edge_case:
                verdict.used_fraction = max(verdict.used_fraction, judgement.fraction)
        verdict.checks.append(_record(case, judgements, case_limits))
        if stop_early and (verdict.failures or verdict.used_fraction > target):
            return verdict
    for name, comparator in counters.items():
        findings = comparator.judge_totals(name, counts[name], limits)
        verdict.totals += findings
        verdict.failures += [Failure(None, f.problem, name) for f in findings if f.fraction > 1]
    verdict.used_fraction = max([verdict.used_fraction, *(t.fraction for t in verdict.totals)])
    return verdict


def trim_padding(actual: Arrays, expected: Arrays) -> Arrays:
    """Trim each padded, variable-length output to the length that its count output gives."""
    cut = dict(actual)
    for name in expected:
        if (key := shape_output_name(name)) in actual and key not in expected and name in actual:
            cut[name] = actual[name][tuple(map(slice, actual[key].tolist()))]
    return cut


def _missing_or_nan(case: Case, actual: Arrays) -> dict[str, Judgement]:
    """Return a failure for each missing output, and for NaN in an output with no expected value."""
    problems = {name: "is missing" for name in case.expected if name not in actual}
    for name, values in actual.items():
        if name not in case.expected and values.dtype.kind not in "biu" and np.isnan(values).any():
            problems[name] = "holds NaN"
    return {name: Judgement([Finding(WORST, problem)]) for name, problem in problems.items()}


def _record(case: Case, judgements: dict[str, Judgement], limits: Limits) -> CaseCheck:
    outputs = tuple(
        OutputCheck(
            name=name,
            error=_if_finite(each.error),
            raw_error=_if_finite(each.raw_error),
            tolerance=limits.tolerance(name),
            allowances=tuple(sorted(allowance.name for allowance in each.allowances)),
            quantity=each.quantity or None,
            used_share=each.fraction,
            metrics=each.metrics,
            problem=each.problem,
            detections=sum((i.tally for i in each.images), DetectionCounts())
            if each.images
            else None,
        )
        for name, each in judgements.items()
    )
    method = "values" if case.expected else "shapes"
    return CaseCheck(**asdict(case.point), method=method, outputs=outputs)


def _if_finite(error: float | None) -> float | None:
    """Return the error, or None if it is infinite or NaN, which JSON cannot store."""
    return error if error is not None and math.isfinite(error) else None
