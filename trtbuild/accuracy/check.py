"""Checks one stage against the reference at every shape, and reports the first mismatch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import onnx
import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.agreement import agreements
from trtbuild.accuracy.cases import Case, in_turn
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.gallery import Gallery
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE, Limits
from trtbuild.accuracy.meaning import interpreted
from trtbuild.accuracy.mismatch import first_mismatch
from trtbuild.accuracy.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.verdict import judge_case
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


class Mismatch(AccuracyError):
    """A stage does not compute what the source model does."""

    def __init__(
        self, stage: Stage, case: Case, problem: str, *, is_of_one_case: bool = True
    ) -> None:
        where = f"at {case.point}" if is_of_one_case else "over all samples"
        super().__init__(f"the {stage} stage is wrong {where}: {problem}")
        self.stage, self.case, self.is_of_one_case = stage, case, is_of_one_case


@dataclass(frozen=True)
class Checker:
    inputs: Sequence[TensorSpec]
    cases: Sequence[Case]
    origins: Origins
    arithmetic: str = "fp32"
    """The lowest precision in the source, which still applies once a pass spells it in fp32."""

    def arithmetic_of(self, graph: gs.Graph, requested: str = "fp32") -> str:
        return coarsest_precision(graph, requested, self.arithmetic)

    def check(self, stage: Stage, graph: gs.Graph, limits: Limits) -> StageCheck:
        """Raises Mismatch at the first shape where the graph is wrong."""
        try:
            session = Session(emulated(graph))
        except CannotLoad as error:
            if any(case.expected for case in self.cases) and _is_standard(graph):
                raise Mismatch(stage, self.cases[0], f"its graph is invalid: {error}") from error
            return StageCheck(stage=stage, status="not run", note=f"no CPU runs it: {error}")
        checks, cases, gallery = [], interpreted(graph, self.cases), Gallery(limits)
        try:
            tracked = progress.track(f"checking the {stage} stage", cases)
            for case, actual in zip(tracked, in_turn(session, cases, self.inputs), strict=True):
                if case.expected:
                    checks.append(compare(stage, case, actual, limits))
                    gallery.add(case, actual)
                else:
                    checks.append(self.check_shapes(graph, case.point))
        except RunFailed as error:
            raise Mismatch(stage, cases[len(checks)], f"it fails to run: {error}") from error
        if not any(check.method == "values" for check in checks):
            return StageCheck(stage=stage, status="not run", note="the source gave no reference")
        compare_together(stage, cases, checks, limits)
        note = "" if session.runtime == "onnxruntime" else f"run by {session.runtime}"
        pictures = () if stage == "export" else gallery.worst()
        return StageCheck(
            stage=stage, status="passed", note=note, cases=tuple(checks), pictures=pictures
        )

    def used_share(self, graph: gs.Graph, case: Case, limits: Limits) -> float:
        """How much of its tightest limit a graph uses on one case."""
        try:
            check = compare("precision", case, Session(emulated(graph))(case.inputs), limits)
        except (CannotLoad, RunFailed, Mismatch):
            return math.inf
        return max((output.used_share for output in check.outputs), default=0)

    def locate(self, error: Mismatch, before: gs.Graph, after: gs.Graph, limits: Limits) -> None:
        """Add to an error the first tensor whose values differ between the two graphs."""
        tolerance = min(limits.tolerance(tensor.name) for tensor in after.outputs)
        trace = Trace.of(before, self.inputs, error.case.point.sizes)
        if found := first_mismatch(
            before, after, error.case.inputs, trace, tolerance, self.origins
        ):
            error.what += f"\n  {found}"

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
    for name in case.expected.keys() - actual.keys():
        raise Mismatch(stage, case, f"it has no output `{name}`")
    checks = judge_case(case, actual, limits)
    for check in (each for each in checks if each.problem):
        raise Mismatch(stage, case, f"output `{check.name}` {check.problem}")
    return CaseCheck(**asdict(case.point), outputs=tuple(checks))


def compare_together(
    stage: Stage, cases: Sequence[Case], checks: Sequence[CaseCheck], limits: Limits
) -> None:
    """Check the limits that span all cases. `checks` has one entry for each case."""
    for found in agreements(cases, [check.outputs for check in checks], limits):
        if found.used_share > 1 + 1e-9:
            raise Mismatch(stage, cases[0], str(found), is_of_one_case=False)


def coarsest_precision(graph: gs.Graph, *others: str) -> str:
    """The precision whose default tolerance applies. Fallback layers do not tighten it."""
    dtypes = {str(walk.dtype_of(tensor)) for tensor in walk.tensors(graph)}
    if "float8_e4m3fn" not in dtypes and any("QuantizeLinear" in n.op for n in walk.nodes(graph)):
        return "int8"
    own = next((name for dtype, name in _COARSE_FIRST.items() if dtype in dtypes), "fp32")
    return max([own, *others], key=DEFAULT_TOLERANCE.__getitem__)


def _is_standard(graph: gs.Graph) -> bool:
    return all(onnx.defs.has(node.op, node.domain or "") for node in walk.nodes(graph))
