"""Runs a plan on the GPU, and compares it with the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.check import Mismatch, compare, compare_together
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.gallery import Gallery
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.meaning import interpreted
from trtbuild.accuracy.session import CannotLoad, Session
from trtbuild.cache.store import Entry
from trtbuild.data import Arrays, archive
from trtbuild.data.fitting import Sample, fit, with_distinct_rows
from trtbuild.engine.worker.jobs import Ran, RunJob
from trtbuild.engine.worker.process import run_job
from trtbuild.errors import ModelError, listed
from trtbuild.graph import cost, files, noise
from trtbuild.graph.shapes import Trace
from trtbuild.pipeline import replay
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.optimization import corner, holds
from trtbuild.profiles.points import Point
from trtbuild.recipe.accuracy import Verify
from trtbuild.records.accuracy import CaseCheck, StageCheck
from trtbuild.records.generation import CACHE
from trtbuild.records.graph import TensorSpec, count_of
from trtbuild.records.manifest import Manifest, PlanProfile
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported, Runnable

_FIX = (
    "the graph is right on the CPU, so the plan is at fault. If it comes from this build, try a "
    "higher `precision` or another TensorRT release, and run `trtbuild selftest`"
)


def check_engine(
    runnable: Runnable, verify: Verify, cases: Sequence[Case], scratch: Path
) -> StageCheck:
    inputs = runnable.bindings.inputs
    fed = {spec.fed_by for spec in inputs if spec.fed_by and spec.kind != CACHE}
    steps = [
        i for i, case in enumerate(cases) if case.point.is_step and fed <= case.expected.keys()
    ]
    archives = {name: scratch / f"{name}.npz" for name in ("inputs", "outputs")}
    job = RunJob.on(runnable, steps=steps, **archives)
    model = [Sample("", cases[0].inputs, cases[0].point.sizes)]
    archive.save(job.inputs, [c.inputs or fit(model, inputs, c.point.sizes) for c in cases])
    runs = run_job(job, Ran).runs
    uses_tf32 = runnable.arithmetic == "fp32" and runnable.options.tf32
    limits = Limits("tf32" if uses_tf32 else runnable.arithmetic, verify)
    checks, passed, gallery = [], set(), Gallery(limits)
    for run, outputs in zip(runs, archive.load(job.outputs)[0], strict=True):
        case = cases[run.case]
        if run.runner == "Engine with state":  # which keeps the outputs that feed it to itself
            outputs |= {name: case.expected[name] for name in fed}
        try:
            check = _check_run(case, outputs, limits)
        except Mismatch as error:
            error.what += f" (in the plan's profile {run.profile})"
            if run.runner in ("Engine", "Engine with state"):
                how = run.runner.replace("Engine", "`Engine`")
                error.what += f"; it was right through Polygraphy, and is wrong through {how}"
            elif (run.case, run.profile) in passed:
                error.what += "; it was right on these inputs before larger ones were run"
            error.fix = _FIX
            raise
        checks.append(check.model_copy(update={"plan_profile": run.profile, "runner": run.runner}))
        passed.add((run.case, run.profile))
        gallery.add(case, outputs)
    compare_together("engine", [cases[run.case] for run in runs], checks, limits)
    if not any(case.expected for case in cases):
        return StageCheck(stage="engine", status="not run", note="it ran, but has no reference")
    compared = {name for case in cases for name in case.expected}
    compared |= {
        *map(count_of, compared),
        *(spec.fed_by or "" for spec in inputs if spec.kind == CACHE),
    }
    noisy = [each.name for each in runnable.bindings.outputs if each.name not in compared]
    note = f"not compared, since the plan draws its own noise: {listed(noisy)}" if noisy else ""
    return StageCheck(
        stage="engine", status="passed", note=note, cases=tuple(checks), pictures=gallery.worst()
    )


def cases_of_export(
    exported: Entry[Exported], profiles: Sequence[PlanProfile], verify: Verify
) -> list[Case]:
    graph, cases = files.load(exported.folder / SOURCE_GRAPH), load_cases(exported.folder / CASES)
    return _for_a_plan(graph, exported.record.inputs, cases, profiles, verify)


def cases_by_onnxruntime(
    manifest: Manifest, onnx: Path, samples: Path | None, verify: Verify
) -> list[Case]:
    graph = files.load(onnx)
    try:
        cases = replay.answered(manifest, graph, samples)
    except CannotLoad as error:
        raise ModelError(f"no CPU runs {onnx}, so the plan has no reference: {error}") from error
    specs = with_kinds(manifest.bindings.inputs, {})
    return _for_a_plan(graph, specs, cases, manifest.profiles, verify)


def _for_a_plan(
    graph: gs.Graph,
    inputs: Sequence[TensorSpec],
    cases: Sequence[Case],
    profiles: Sequence[PlanProfile],
    verify: Verify,
) -> list[Case]:
    """With a case for each bucket, and without the outputs that depend on a plan's own noise."""
    cases = interpreted(graph, [*cases, *_in_buckets(graph, inputs, cases, profiles, verify)])
    noisy = noise.reached(graph)
    return [
        replace(case, expected={n: v for n, v in case.expected.items() if n not in noisy})
        for case in cases
    ]


def _in_buckets(
    graph: gs.Graph,
    inputs: Sequence[TensorSpec],
    cases: Sequence[Case],
    profiles: Sequence[PlanProfile],
    verify: Verify,
) -> Iterator[Case]:
    """For each bucket the smallest call that it takes, which is the one that is padded most."""
    buckets = [
        corner(p.dimensions, "max") | p.pads_from for p in profiles if p.pads_from is not None
    ]
    if not buckets or not cases[0].expected:
        return
    session, samples = Session(emulated(graph)), [Sample("", cases[0].inputs, cases[0].point.sizes)]
    for sizes in progress.track("computing the buckets' references", buckets):
        holder = next(index for index, each in enumerate(profiles) if holds(each.dimensions, sizes))
        arrays = with_distinct_rows(fit(samples, inputs, sizes), inputs, 1)
        is_cheap = cost.fits_a_cpu(graph, Trace.of(graph, inputs, sizes), verify.max_gflops)
        yield Case(Point("bucket", holder, sizes), arrays, session(arrays) if is_cheap else {})


def _check_run(case: Case, outputs: Arrays, limits: Limits) -> CaseCheck:
    for name in outputs.keys() - case.expected.keys():
        if outputs[name].dtype.kind not in "biu" and np.isnan(outputs[name]).any():
            raise Mismatch("engine", case, f"output `{name}` holds NaN")
    if case.expected:
        return compare("engine", case, outputs, limits)
    return CaseCheck(**asdict(case.point), method="shapes")
