"""Runs a plan on the GPU, and compares its outputs with the reference outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, Session
from trtbuild.accuracy.detection import raw_head
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import Mismatch, Verdict, check_cases
from trtbuild.cache.store import Entry
from trtbuild.data import Arrays
from trtbuild.data.fitting import Sample, fit, with_distinct_batch_items
from trtbuild.engine.worker.jobs import Run, RunJob, Runner
from trtbuild.errors import ModelError, listed
from trtbuild.graph import cost, random_ops
from trtbuild.graph.io import files
from trtbuild.graph.sizes.shapes import Trace
from trtbuild.pipeline.checks import replay
from trtbuild.pipeline.checks.plan_runs import run_on_the_gpu
from trtbuild.profiles.buckets import smallest_call
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.points import Point
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.generation import CACHE
from trtbuild.records.graph import TensorSpec, shape_output_name
from trtbuild.records.manifest import Manifest, PlanProfile
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported, Runnable

_SELFTEST = "try another TensorRT release, and run `trtbuild selftest`"
_MOST_BY_ROUNDING = 50  # TF32 is not suspected of an error above this many tolerances.
_PLAN_AT_FAULT = f"the graph is right on the CPU, so the plan is at fault: {_SELFTEST}"


class WrongPlan(Mismatch):
    """Raised if a plan is out of tolerance or crashes. Holds test cases for locating the fault."""

    def __init__(
        self, verdict: Verdict, runs: Sequence[Run], runnable: Runnable, cases: Sequence[Case]
    ) -> None:
        first = verdict.failures[0]
        index, is_of_one_case = first.index or 0, first.index is not None
        problem = str(first) + (_circumstances(runs[index], runs[:index]) if is_of_one_case else "")
        super().__init__("engine", verdict.cases[index], problem, is_of_one_case=is_of_one_case)
        self.fix, self.limits = _PLAN_AT_FAULT, verdict.limits
        has_run = index < len(verdict.checks)
        self.outputs = verdict.checks[index].outputs if is_of_one_case and has_run else ()
        fractions = [*(o.used_share for o in self.outputs), *(t.fraction for t in verdict.totals)]
        self.used_share = max(fractions, default=math.inf)
        """The error as a fraction of the tightest limit."""
        facts = self.case.facts
        selects = facts and any(map(facts.depends_on_selection, self.case.expected))
        is_small = selects or self.used_share < _MOST_BY_ROUNDING
        self.may_come_from_tf32 = runnable.options.tf32 and has_run and is_small
        """Whether the error is small, or in a selection such as TopK, which rounding can change."""
        if self.may_come_from_tf32 and runnable.arithmetic == Precision.FP32:
            self.fix = (
                "the graph is right on the CPU. A GPU rounds the operands of matmuls to TF32, so "
                f"try `builder: {{tf32: false}}`; or else {_SELFTEST}"
            )
        failed = runs[index]
        self.profile = runnable.profiles[failed.profile].dimensions if runnable.profiles else {}
        self.cases = _cases_to_locate(cases[failed.case], cases, self.profile)
        """The cases with which to locate the fault in `profile`, the failing one first."""

    def rule_out_tf32(self) -> None:
        """Stop suggesting `tf32: false`, once a build with it has failed too."""
        self.fix = _PLAN_AT_FAULT


def _cases_to_locate(failed: Case, cases: Sequence[Case], profile: Profile) -> list[Case]:
    """Return the failing case, and one of each other shape that the profile was checked at.

    A fault may appear only after calls at other shapes. Samples are left out, as they may be many.
    """
    if not _fits_profile(failed, profile):
        return []
    chosen = [failed]
    for case in cases:
        is_new = all(case.point.sizes != each.point.sizes for each in chosen)
        if is_new and case.point.kind != "sample" and _fits_profile(case, profile):
            chosen.append(case)
    return chosen


def _fits_profile(case: Case, profile: Profile) -> bool:
    sizes = case.point.sizes
    return bool(case.expected) and all(
        s.min <= sizes.get(n, 0) <= s.max for n, s in profile.items()
    )


def check_engine(
    runnable: Runnable, criteria: Criteria, cases: Sequence[Case], scratch: Path
) -> StageCheck:
    """Run the plan on every test case, and raise WrongPlan if an output exceeds its limits."""
    inputs = runnable.bindings.inputs
    fed = {spec.fed_by for spec in inputs if spec.fed_by and spec.kind != CACHE}
    runs, results = _run_plan(runnable, cases, fed, scratch)
    # `Engine` keeps the state on the GPU, so the outputs that feed it show in the later steps.
    judged = [
        cases[run.case].without(fed) if run.runner is Runner.ENGINE_WITH_STATE else cases[run.case]
        for run in runs
    ]
    limits = Limits.of_build(runnable.bindings, runnable.arithmetic, criteria)
    verdict = check_cases(judged, results, limits.with_tf32() if runnable.options.tf32 else limits)
    compared = {name for case in cases for name in case.expected}
    compared |= {
        *map(shape_output_name, compared),
        *(s.fed_by or "" for s in inputs if s.kind == CACHE),
    }
    others = listed(each.name for each in runnable.bindings.outputs if each.name not in compared)
    note = others and f"not compared, as random numbers or a plugin decide them: {others}"
    if verdict.failures:
        raise WrongPlan(verdict, runs, runnable, cases)
    check = verdict.require_passed("engine", note)
    if not any(case.expected for case in cases):
        return StageCheck(stage="engine", status="not run", note=f"it ran, but was {note}")
    checks = (
        each.model_copy(update={"plan_profile": run.profile, "runner": run.runner.value})
        for each, run in zip(check.cases, runs, strict=True)
    )
    return check.model_copy(update={"cases": tuple(checks)})


def _run_plan(
    runnable: Runnable, cases: Sequence[Case], fed: set[str], scratch: Path
) -> tuple[list[Run], Iterable[Arrays]]:
    """Run the plan on the test cases, and return the runs and their outputs."""
    steps = [
        index
        for index, case in enumerate(cases)
        if case.point.is_step and fed <= case.expected.keys()
        for _ in range(case.point.calls)
    ]
    archives = {name: scratch / f"{name}.npz" for name in ("inputs", "outputs")}
    job = RunJob.on(runnable, steps=steps, **archives)
    model, inputs = [Sample("", cases[0].inputs, cases[0].point.sizes)], runnable.bindings.inputs
    return run_on_the_gpu(job, [c.inputs or fit(model, inputs, c.point.sizes) for c in cases])


def _circumstances(run: Run, earlier: Sequence[Run]) -> str:
    """Return text for an error message on how a failing run differs from earlier, passing runs."""
    text = f" (in the plan's profile {run.profile})"
    if not earlier:
        return text
    if run.runner is Runner.ENGINE and run in earlier:
        return f"{text}; it was right in an earlier call with these very inputs"
    if run.runner not in (Runner.POLYGRAPHY, Runner.ENGINE_WITH_CACHE):
        how = run.runner.value.replace("Engine", "`Engine`")
        return f"{text}; it was right through Polygraphy, and is wrong through {how}"
    if any((each.case, each.profile) == (run.case, run.profile) for each in earlier):
        return f"{text}; it was right on these inputs before larger ones were run"
    return text


def cases_of_export(
    exported: Entry[Exported], profiles: Sequence[PlanProfile], criteria: Criteria
) -> list[Case]:
    """Return the test cases for checking a plan against the source model's stored outputs."""
    graph, cases = files.load(exported.folder / SOURCE_GRAPH), load_cases(exported.folder / CASES)
    # A torch model gives a plugin's true outputs, but an ONNX source was run with a stand-in.
    unknown = set() if exported.record.exporter else plugins.reached(graph)
    unknown |= raw_head.among(tensor.name for tensor in graph.outputs)
    return _cases_for_plan(graph, exported.record.inputs, cases, profiles, criteria, unknown)


def cases_by_onnxruntime(
    manifest: Manifest, onnx: Path, samples: Path | None, criteria: Criteria
) -> list[Case]:
    """Return the test cases for checking a plan against its ONNX file, run on the CPU."""
    graph = files.load(onnx)
    try:
        cases = replay.answered(manifest, graph, samples)
    except CannotLoad as error:
        raise ModelError(
            f"onnxruntime cannot load {onnx}, so the plan has no reference outputs: {error}"
        ) from error
    if len(unknown := plugins.reached(graph)) == len(graph.outputs):
        raise ModelError(
            f"every output of {onnx} depends on a plugin that has no CPU implementation "
            f"({listed(plugins.ops(graph))}), so the plan has no reference outputs",
            fix="check this plan against your own implementation of the plugin",
        )
    specs = with_kinds(manifest.bindings.inputs, {})
    return _cases_for_plan(graph, specs, cases, manifest.profiles, criteria, unknown)


def _cases_for_plan(
    graph: gs.Graph,
    inputs: Sequence[TensorSpec],
    cases: Sequence[Case],
    profiles: Sequence[PlanProfile],
    criteria: Criteria,
    unknown: set[str],
) -> list[Case]:
    """Return the test cases for checking a plan: `cases`, and one for each fixed-shape bucket.

    Outputs that have no reference are left out: those named in `unknown`, and random ones.
    """
    in_buckets = _bucket_cases(graph, inputs, cases, profiles, criteria)
    cases = analyze_outputs(
        graph, [*cases, *(c.without(plugins.reached(graph)) for c in in_buckets)]
    )
    return [case.without(unknown | random_ops.reached(graph)) for case in cases]


def _bucket_cases(
    graph: gs.Graph,
    inputs: Sequence[TensorSpec],
    cases: Sequence[Case],
    profiles: Sequence[PlanProfile],
    criteria: Criteria,
) -> Iterator[Case]:
    """Yield a test case for each fixed-shape bucket, at the smallest shape that is padded up to it.

    That shape gets the most padding, so it is the likeliest to show an error.
    """
    buckets = [smallest_call(each, profiles) for each in profiles if each.pads_from is not None]
    if not buckets or not cases[0].expected:
        return
    session, samples = Session(emulated(graph)), [Sample("", cases[0].inputs, cases[0].point.sizes)]
    for holder, sizes in progress.track("computing the buckets' references", buckets):
        arrays = with_distinct_batch_items(fit(samples, inputs, sizes), inputs, 1)
        is_cheap = cost.fits_a_cpu(graph, Trace.of(graph, inputs, sizes), criteria.max_gflops)
        yield Case(Point("bucket", holder, sizes), arrays, session(arrays) if is_cheap else {})
