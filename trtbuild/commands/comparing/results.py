"""Whether the new graphs answer the old build's own checks as the old graphs do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.check import Mismatch, compare_together
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.meaning import interpreted
from trtbuild.accuracy.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.verdict import judge_case
from trtbuild.data import Arrays, state
from trtbuild.errors import RecipeError
from trtbuild.graph import files
from trtbuild.pipeline import replay
from trtbuild.pipeline.parts import together
from trtbuild.pipeline.stored import Stored
from trtbuild.recipe.accuracy import Verify
from trtbuild.records.accuracy import COARSEST_LAST, CaseCheck, StageCheck
from trtbuild.records.comparison import Gate, GateStatus
from trtbuild.records.manifest import Manifest
from trtbuild.report.wording import check_details

Answering = Callable[[Case], Mapping[str, Any]]


def gate(old: Stored, new: Stored, verify: Verify) -> Gate:
    if _graphs(old.manifest) == _graphs(new.manifest):
        return _gate("passed", "the graphs are the same, byte for byte")
    if _inputs(old.manifest) != _inputs(new.manifest):
        return _gate("not run", "the builds take different inputs")
    try:
        cases, answer = _asked(old), _answering(new)
    except CannotLoad as error:
        return _gate("not run", f"no CPU runs these graphs: {error}")
    arithmetic = max(old.manifest.arithmetic, new.manifest.arithmetic, key=COARSEST_LAST.index)
    return _judged(cases, answer, Limits(arithmetic, verify))


def _judged(cases: Sequence[Case], answer: Answering, limits: Limits) -> Gate:
    judged, checks, refused = [], [], []
    problems: dict[str, str] = {}
    for case in cases:
        try:
            actual = dict(answer(case))
        except (RunFailed, RecipeError) as error:
            refused.append(f"the new graph fails at {case.point}: {error}")
            continue
        shared = replace(case, expected={n: v for n, v in case.expected.items() if n in actual})
        outputs = judge_case(shared, actual, limits)
        for each in (each for each in outputs if each.problem):
            problems.setdefault(each.name, f"at {case.point}, `{each.name}` {each.problem}")
        judged.append(shared)
        checks.append(CaseCheck(**vars(case.point), outputs=tuple(outputs)))
    if not any(check.outputs for check in checks):
        return _gate("not run", *refused[:1] or ["no output of the old build could be compared"])
    try:
        compare_together("whole", judged, checks, limits)
    except Mismatch as error:
        problems[""] = error.what.partition(": ")[2]
    summary = check_details(StageCheck(stage="whole", status="passed", cases=tuple(checks)))
    status: GateStatus = "failed" if problems or refused else "passed"
    return _gate(status, summary, *problems.values(), *refused[:1])


def _asked(build: Stored) -> list[Case]:
    if build.manifest.interface:
        return together.answered_again(build.manifest, build.paths)
    graph = files.load(build.paths[build.manifest.files["onnx"].name])
    cases = replay.answered(build.manifest, graph, build.path("samples"))
    return interpreted(graph, [case for case in cases if case.expected])


def _answering(build: Stored) -> Answering:
    """It carries its own state from call to call, so that drift shows."""
    manifest = build.manifest
    if manifest.interface:
        series = together.emulation_of(manifest, build.paths)

        def in_parts(case: Case) -> Mapping[str, Any]:
            if not case.point.continues:
                series.reset()
            return series(case.inputs)

        return in_parts
    session = Session(emulated(files.load(build.paths[manifest.files["onnx"].name])))
    carried: Arrays = {}

    def alone(case: Case) -> Arrays:
        outputs = session(case.inputs | (carried if case.point.continues else {}))
        carried.update(state.fed_back(manifest.bindings.inputs, outputs))
        return outputs

    return alone


def _graphs(manifest: Manifest) -> list[str]:
    return [f.sha256 for role, f in manifest.files.items() if role.endswith(("onnx", "weights"))]


def _inputs(manifest: Manifest) -> set[str]:
    return {spec.name for spec in (manifest.interface or manifest.bindings).inputs}


def _gate(status: GateStatus, *details: str) -> Gate:
    return Gate(name="results", status=status, details=details)
