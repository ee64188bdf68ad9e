"""Checks one stage against the reference at every shape, and blames it if it departs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import onnx
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.verdict import Limits, judge
from trtbuild.data import Arrays
from trtbuild.errors import AccuracyError, RecipeError
from trtbuild.graph import walk
from trtbuild.graph.origins import Origins, describe
from trtbuild.graph.shapes import ShapeMismatch, Trace
from trtbuild.profiles.points import Point
from trtbuild.records.accuracy import CaseCheck, Stage, StageCheck
from trtbuild.records.graph import TensorSpec

_COARSE_FIRST = {
    "float8_e4m3fn": "fp8",
    "bfloat16": "bf16",
    "float16": "fp16",
}


class Departure(AccuracyError):
    """A stage does not compute what the source model does."""

    def __init__(self, stage: Stage, case: Case, problem: str) -> None:
        super().__init__(f"the {stage} stage is wrong at {case.point}: {problem}")
        self.stage, self.case = stage, case


@dataclass(frozen=True)
class Checker:
    inputs: Sequence[TensorSpec]
    cases: Sequence[Case]
    origins: Origins

    def check(self, stage: Stage, graph: gs.Graph, limits: Limits) -> StageCheck:
        """Raises Departure at the first shape where the graph is wrong."""
        try:
            session = Session(emulated(graph))
        except CannotLoad as error:
            if any(case.expected for case in self.cases) and _is_standard(graph):
                raise Departure(stage, self.cases[0], f"its graph is invalid: {error}") from error
            return StageCheck(stage=stage, status="not run", note=f"no CPU runs it: {error}")
        checks = []
        for case in progress.track(f"checking the {stage} stage", self.cases):
            if not case.expected:
                checks.append(self.check_shapes(graph, case.point))
                continue
            try:
                checks.append(compare(stage, case, session(case.inputs), limits))
            except RunFailed as error:
                raise Departure(stage, case, f"it fails to run: {error}") from error
        if not any(check.method == "values" for check in checks):
            return StageCheck(stage=stage, status="not run", note="the source gave no reference")
        note = "" if session.runtime == "onnxruntime" else f"run by {session.runtime}"
        return StageCheck(stage=stage, status="passed", note=note, cases=tuple(checks))

    def check_shapes(self, graph: gs.Graph, point: Point) -> CaseCheck:
        try:
            Trace.of(graph, self.inputs, point.sizes)
        except ShapeMismatch as error:
            raise RecipeError(
                f"the model cannot take {point}: at {describe(error.node, self.origins)}, {error}",
                key=("profiles", point.profile),
            ) from error
        return CaseCheck(**asdict(point), method="shapes")


def compare(stage: Stage, case: Case, actual: Arrays, limits: Limits) -> CaseCheck:
    checks = []
    for name, expected in case.expected.items():
        if name not in actual:
            raise Departure(stage, case, f"it has no output `{name}`")
        checks.append(check := judge(name, actual[name], expected, limits))
        if check.problem:
            raise Departure(stage, case, f"output `{name}` {check.problem}")
    return CaseCheck(**asdict(case.point), outputs=tuple(checks))


def coarsest_precision(graph: gs.Graph) -> str:
    """The precision whose default tolerance applies to a graph."""
    dtypes = {str(walk.dtype_of(tensor)) for tensor in walk.tensors(graph)}
    if "float8_e4m3fn" not in dtypes and any("QuantizeLinear" in n.op for n in walk.nodes(graph)):
        return "int8"
    return next((name for dtype, name in _COARSE_FIRST.items() if dtype in dtypes), "fp32")


def _is_standard(graph: gs.Graph) -> bool:
    return all(onnx.defs.has(node.op, node.domain or "") for node in walk.nodes(graph))
