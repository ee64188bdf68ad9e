"""Checks, for `trtbuild compare`, that a new build gives the same outputs as an old one.

The ONNX graphs of both builds run on the CPU, on the test inputs saved with the old build.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from trtbuild.accuracy.cases import Case, run_cases
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import check_cases
from trtbuild.data import Arrays
from trtbuild.graph.io import files
from trtbuild.pipeline.artifacts.stored import Stored
from trtbuild.pipeline.checks import parts_check, replay
from trtbuild.recipe.precision import Precision, lowest
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.build_comparison import Gate, GateStatus
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest
from trtbuild.report.wording import check_details


def gate(old: Stored, new: Stored, criteria: Criteria) -> Gate:
    if _graphs(old.manifest) == _graphs(new.manifest):
        return _gate("passed", "the graphs are the same, byte for byte")
    if _inputs(old.manifest) != _inputs(new.manifest):
        return _gate("not run", "the builds take different inputs")
    before, after = _arithmetic(old.manifest), _arithmetic(new.manifest)
    shared = {name: lowest(before[name], after[name]) for name in before.keys() & after.keys()}
    try:
        cases = [case.without(before.keys() - after.keys()) for case in _reference_cases(old)]
        if not any(case.expected for case in cases):
            return _gate("not run", "no output of the old build could be compared")
        return _compare(cases, _outputs_of(new, cases), Limits(shared, criteria))
    except CannotLoad as error:
        return _gate("not run", f"these graphs cannot run on the CPU: {error}")


def _compare(cases: Sequence[Case], outputs: Iterable[Arrays], limits: Limits) -> Gate:
    verdict = check_cases(cases, outputs, limits, stop_early=False)
    problems: dict[str | None, str] = {}
    for each in verdict.failures:
        where = "over all samples" if each.index is None else f"at {cases[each.index].point}"
        problems.setdefault(each.output, f"{where}, {each if each.output else each.problem}")
    if not verdict.checks:
        return _gate("not run", *problems.values())
    summary = check_details(StageCheck(stage="whole", status="passed", cases=tuple(verdict.checks)))
    return _gate("failed" if problems else "passed", summary, *problems.values())


def _reference_cases(build: Stored) -> list[Case]:
    """Return the old build's test inputs, with its outputs on the CPU as the expected values."""
    if BuildView(build.manifest).has_driver:
        cases = parts_check.reference_cases(build.manifest, build.paths)
        return parts_check.with_output_analysis(build.manifest, build.paths, cases)
    graph = files.load(build.paths[build.manifest.files["onnx"].name])
    cases = replay.answered(build.manifest, graph, build.path("samples"))
    return analyze_outputs(graph, [case for case in cases if case.expected])


def _outputs_of(build: Stored, cases: Sequence[Case]) -> Iterator[Arrays]:
    """Run a build's ONNX graphs on the CPU, and yield the outputs for each test case.

    A stateful model carries its own state from call to call, so that its errors add up as they
    would in real use.
    """
    manifest = build.manifest
    if BuildView(manifest).has_driver:
        return parts_check.emulate(manifest, build.paths, cases)
    session = Session(emulated(files.load(build.paths[manifest.files["onnx"].name])))
    return run_cases(session, cases, manifest.bindings.inputs)


def _arithmetic(manifest: Manifest) -> dict[str, Precision]:
    outputs = BuildView(manifest).interface.outputs
    return {each.name: each.arithmetic or manifest.arithmetic for each in outputs}


def _graphs(manifest: Manifest) -> list[str]:
    return [f.sha256 for role, f in manifest.files.items() if role.endswith(("onnx", "weights"))]


def _inputs(manifest: Manifest) -> set[str]:
    return {spec.name for spec in BuildView(manifest).interface.inputs}


def _gate(status: GateStatus, *details: str) -> Gate:
    return Gate(name="results", status=status, details=details)
