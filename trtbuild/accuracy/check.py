"""Runs the graph from one build stage on the CPU, and compares it with the source model."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case, run_cases
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.cpu.emulation import emulated, emulated_plan
from trtbuild.accuracy.cpu.session import CannotLoad, Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.locate import first_mismatch
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import Mismatch, check_cases
from trtbuild.data import Arrays
from trtbuild.errors import RecipeError
from trtbuild.graph.origins import Origins, describe
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace
from trtbuild.profiles.points import Point
from trtbuild.records.accuracy import Stage, StageCheck
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class Results:
    """Holds a graph's outputs for each test case. They may be computed lazily."""

    outputs: Iterable[Arrays]
    runtime: str
    """The library that ran the graph."""


@dataclass(frozen=True)
class Checker:
    """Runs graphs on the CPU over a fixed list of test cases, and checks their accuracy."""

    inputs: Sequence[TensorSpec]
    cases: Sequence[Case]
    origins: Origins
    while_checking: Callable[[gs.Graph], AbstractContextManager[object]] = nullcontext
    """Returns a context that is held while a graph is checked, and may start background work."""
    tf32: bool = False
    """Whether the plan may round the operands of the layers that stay in fp32 to TF32."""

    def plan_session(self, graph: gs.Graph) -> Session:
        """Return a session that predicts the errors of a low-precision graph's plan."""
        return Session(emulated_plan(graph, tf32=self.tf32))

    def check(self, stage: Stage, graph: gs.Graph, limits: Limits) -> StageCheck:
        """Run the graph on every test case and return the measured errors.

        Raise Mismatch if an output exceeds its limits.
        """
        with self.while_checking(graph):
            try:
                is_lowered = stage == "precision"
                session = self.plan_session(graph) if is_lowered else Session(emulated(graph))
            except CannotLoad as error:
                raise Mismatch(stage, self.cases[0], f"its graph is invalid: {error}") from error
            tracked = progress.track(f"checking the {stage} stage", self.cases)
            results = Results(run_cases(session, tracked, self.inputs), session.runtime)
            return self.judge(stage, graph, results, limits)

    def judge(self, stage: Stage, graph: gs.Graph, results: Results, limits: Limits) -> StageCheck:
        """Like `check`, but for `results` that the caller has already computed from the graph."""
        cases = analyze_outputs(graph, self.cases)
        runtime = "" if results.runtime == "onnxruntime" else f"run by {results.runtime}"
        note = "; ".join(filter(None, [runtime, plugins.note(graph)]))
        check = check_cases(cases, results.outputs, limits).require_passed(stage, note)
        for case in cases:
            if not case.expected:
                self._check_shapes(graph, case.point)
        return check

    def used_fraction(self, graph: gs.Graph, case: Case, limits: Limits) -> float:
        """Return the graph's worst ratio of error to allowed error on one test case.

        The result is infinity if the graph exceeds a limit or cannot run.
        """
        cases = [case]
        if case.point.is_step:  # A step's error depends on the earlier steps, so run them too.
            steps = [each for each in self.cases if each.point.is_step]
            cases = steps[: [each.point for each in steps].index(case.point) + 1]
        try:
            results = run_cases(self.plan_session(graph), cases, self.inputs)
        except CannotLoad:
            return math.inf
        verdict = check_cases(cases, results, limits)
        if verdict.failures:
            return math.inf
        return max((output.used_share for output in verdict.checks[-1].outputs), default=0)

    def locate(self, error: Mismatch, before: gs.Graph, after: gs.Graph, limits: Limits) -> None:
        """Find the first tensor that differs between two graphs, and add it to the error's text."""
        names = [tensor.name for tensor in after.outputs]
        tolerance = min(limits.tolerance(name) or limits.default_tolerance(name) for name in names)
        trace = Trace.of(before, self.inputs, error.case.point.sizes)
        found = first_mismatch(before, after, error.case.inputs, trace, tolerance, self.origins)
        if found:
            error.what += f"\n  {found}"

    def _check_shapes(self, graph: gs.Graph, point: Point) -> None:
        try:
            Trace.of(graph, self.inputs, point.sizes)
        except ShapeMismatch as error:
            raise RecipeError(
                f"the model cannot take {point}: at {describe(error.node, self.origins)}, {error}",
                key=("profiles", point.profile),
            ) from error


def with_graph_as_reference(
    graph: gs.Graph, cases: Sequence[Case], inputs: Sequence[TensorSpec], outputs: Collection[str]
) -> list[Case]:
    """Return the test cases with the expected values of `outputs` recomputed by running `graph`."""
    if not outputs:
        return list(cases)
    references = run_cases(Session(emulated(graph)), cases, inputs)
    return [
        replace(case, expected=case.expected | {n: found[n] for n in case.expected if n in outputs})
        for case, found in zip(cases, references, strict=True)
    ]
