"""Runs a plan on the GPU, and compares it with the reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from trtbuild import progress
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.check import Mismatch, compare, compare_together
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.meaning import interpreted
from trtbuild.accuracy.session import CannotLoad, Session
from trtbuild.accuracy.verdict import Limits
from trtbuild.data import Arrays, archive
from trtbuild.data.fitting import Sample, fit
from trtbuild.data.generated import generate
from trtbuild.data.hard import HARD, hardened
from trtbuild.engine.worker.jobs import Ran, RunJob
from trtbuild.engine.worker.process import run_job
from trtbuild.errors import ModelError
from trtbuild.graph import files
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.points import Point, check_points
from trtbuild.recipe.accuracy import Verify
from trtbuild.records.accuracy import CaseCheck, StageCheck
from trtbuild.records.manifest import Manifest
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Runnable

_FIX = (
    "the graph is right on the CPU, so the plan is at fault. If it comes from this build, try a "
    "higher `precision` or another TensorRT release, and run `trtbuild selftest`"
)


def check_engine(
    runnable: Runnable, verify: Verify, cases: Sequence[Case], scratch: Path
) -> StageCheck:
    job = RunJob(
        module=runnable.module,
        options=runnable.options,
        onnx=runnable.files["onnx"],
        plan=runnable.files["plan"],
        inputs=scratch / "inputs.npz",
        outputs=scratch / "outputs.npz",
    )
    model = [Sample("", cases[0].inputs, cases[0].point.sizes)]
    inputs = runnable.bindings.inputs
    archive.save(job.inputs, [c.inputs or fit(model, inputs, c.point.sizes) for c in cases])
    runs = run_job(job, Ran).runs
    uses_tf32 = runnable.arithmetic == "fp32" and runnable.options.tf32
    limits = Limits("tf32" if uses_tf32 else runnable.arithmetic, verify)
    checks, passed = [], set()
    for run, outputs in zip(runs, archive.load(job.outputs)[0], strict=True):
        try:
            check = _check_run(cases[run.case], outputs, limits)
        except Mismatch as error:
            error.what += f" (in the plan's profile {run.profile})"
            if run.runner == "Engine":
                error.what += "; it was right through Polygraphy, and is wrong through `Engine`"
            elif (run.case, run.profile) in passed:
                error.what += "; it was right on these inputs before larger ones were run"
            error.fix = _FIX
            raise
        checks.append(check.model_copy(update={"plan_profile": run.profile, "runner": run.runner}))
        passed.add((run.case, run.profile))
    compare_together("engine", [cases[run.case] for run in runs], checks, limits)
    if not any(case.expected for case in cases):
        return StageCheck(stage="engine", status="not run", note="it ran, but has no reference")
    return StageCheck(stage="engine", status="passed", cases=tuple(checks))


def cases_of_export(exported: Path) -> list[Case]:
    return interpreted(files.load(exported / SOURCE_GRAPH), load_cases(exported / CASES))


def cases_by_onnxruntime(manifest: Manifest, onnx: Path, samples: Path | None) -> list[Case]:
    """The build's own shapes, answered by its ONNX file. Needs neither the model nor its data."""
    graph = files.load(onnx)
    try:
        session = Session(emulated(graph))
    except CannotLoad as error:
        raise ModelError(f"no CPU runs {onnx}, so the plan has no reference: {error}") from error
    stored = load_cases(samples) if samples and manifest.accuracy[0].cases else []
    shapes = manifest.accuracy[0].cases or _unanswered(manifest)
    cases, specs = [], with_kinds(manifest.bindings.inputs, {})
    for index, checked in enumerate(progress.track("running onnxruntime", shapes)):
        point = Point(checked.kind, checked.profile, checked.sizes)
        if checked.method == "shapes":
            cases.append(Case(point, stored[index].inputs if stored else {}))
            continue
        inputs = stored[index].inputs if stored else generate(specs, point.sizes, index + 1)
        if point.kind in HARD and not stored:
            inputs = hardened(point.kind, inputs, specs, point.sizes) or inputs
        cases.append(Case(point, inputs, session(inputs)))
    return interpreted(graph, cases)


def _unanswered(manifest: Manifest) -> list[CaseCheck]:
    """The usual shapes, for a build whose source gave no reference and so lists none."""
    points = check_points([p.dimensions for p in manifest.profiles if p.is_the_recipes])
    return [CaseCheck(**asdict(point)) for point in points]


def _check_run(case: Case, outputs: Arrays, limits: Limits) -> CaseCheck:
    if case.expected:
        return compare("engine", case, outputs, limits)
    for name, values in outputs.items():
        if values.dtype.kind not in "biu" and np.isnan(values).any():
            raise Mismatch("engine", case, f"output `{name}` holds NaN")
    return CaseCheck(**asdict(case.point), method="shapes")
