"""Converts (lowers) an fp32 graph to the recipe's precision, except where accuracy would suffer."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from trtbuild.accuracy.check import Checker
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.verdict import Mismatch
from trtbuild.data.edge_cases import SCALE_GUESSES
from trtbuild.errors import MissedInFp32, PrecisionFailure, RecipeError, listed
from trtbuild.graph import opset, origins
from trtbuild.graph.origins import Origins
from trtbuild.precision import summary
from trtbuild.precision.calibrate.calibrator import Calibrator
from trtbuild.precision.calibrate.ranges import Ranges
from trtbuild.precision.formats import OPSETS
from trtbuild.precision.layers import has_qdq
from trtbuild.precision.rewrite import masks
from trtbuild.precision.rewrite.variants import Fallbacks, Variants
from trtbuild.precision.search.budget import Budget
from trtbuild.precision.search.fallback import FallbackSearch
from trtbuild.precision.search.scoring import Scorer
from trtbuild.precision.settings import PrecisionSettings
from trtbuild.recipe.precision import Precision
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import PassReport
from trtbuild.records.precision import Calibrated, PrecisionReport
from trtbuild.targets.target import Target

Finish = Callable[[gs.Graph, Origins, bool], list[PassReport]]
"""Runs the passes that follow lowering. If the flag is true, it skips the approximate ones."""
Vet = Callable[[gs.Graph, Origins, Sequence[PassReport]], None]
"""Raises an error if the target cannot build the graph, given the reports of those passes."""

# The search uses other samples than the final check, so it targets these fractions of the limit in
# turn. The 16-bit targets are lower, since a GPU's rounding errors are as large as the emulated
# ones only on average.
_QUANTIZED_TARGETS = (0.9, 0.7, 0.5, 0.25, 0.1)
_FLOAT_TARGETS = (0.7, 0.4, 0.2, 0.1)
_MOST_ROUNDS = 4
_MORE_THAN_ROUNDING = 5
"""A pass is blamed if it raises a small error to this many times the tolerance."""


@dataclass(frozen=True)
class LoweredGraph:
    graph: gs.Graph
    origins: Origins
    passes: list[PassReport]
    check: StageCheck
    report: PrecisionReport


def prepare(graph: gs.Graph, precision: Precision, target: Target, checker: Checker) -> None:
    """Prepare a graph for conversion to `precision`, in place, without changing its results.

    This upgrades the opset, and adds nodes with which attention mask inputs can be clamped later.
    """
    _upgrade_opset(graph, precision, target, checker.origins)
    with origins.carried(graph, checker.origins):
        masks.bound_inputs(graph, [spec.name for spec in checker.inputs if spec.kind == "bias"])


def _upgrade_opset(
    graph: gs.Graph, precision: Precision, target: Target, node_origins: Origins
) -> None:
    if not target.has("strong_typing"):
        if precision in (Precision.BF16, Precision.FP8, Precision.INT4):
            raise RecipeError(
                f"{target} has no {precision} kernels",
                fix="write `precision: fp16` or `precision: int8`",
                key=("precision",),
            )
        needed = 13 if precision.is_quantized else 0  # Per-channel scales need opset 13.
    elif has_qdq(graph):
        lowered = max(OPSETS[Precision.INT8], OPSETS.get(precision, 0))
        needed = 0 if precision.is_quantized else lowered
    else:
        needed = OPSETS.get(precision, 0)
    with origins.carried(graph, node_origins):
        opset.raise_to(graph, needed, precision, ("precision",))


@dataclass(frozen=True)
class Lowering:
    """Converts a graph to the recipe's precision, and checks its accuracy.

    If the check fails, it searches for layers to keep in higher precision.
    """

    settings: PrecisionSettings
    target: Target
    checker: Checker
    limits: Limits
    finish: Finish
    vet: Vet
    inexact_passes: Collection[str]

    def run(self, graph: gs.Graph, ranges: Ranges, calibrated: Calibrated) -> LoweredGraph:
        """Return a low-precision graph that is accurate enough, or raise PrecisionFailure."""
        settings, node_origins = self.settings, self.checker.origins
        if settings.precision.is_quantized and has_qdq(graph):
            report = summary.of_graph(graph, settings, self.checker.inputs, node_origins)
            passes = self.finish(graph, node_origins, False)
            return self._checked(graph, node_origins, passes, summary.passed_through(report))
        variants = Variants(graph, settings, ranges, node_origins, self.target, self.checker.inputs)
        calibrator = Calibrator(settings, self.checker)
        search: FallbackSearch | None = None
        is_for_a_guess = False

        def attempt(fallbacks: Fallbacks, *, exact: bool = False) -> LoweredGraph:
            traced = dict(node_origins)
            lowered = variants.lowered(fallbacks, traced)
            report = summary.of_graph(lowered, settings, self.checker.inputs, traced)
            report = summary.explained(report, variants, fallbacks, search, calibrator, calibrated)
            report = summary.with_guesses(report, variants, fallbacks if is_for_a_guess else {})
            passes = self.finish(lowered, traced, exact)
            try:
                return self._checked(lowered, traced, passes, report)
            except Mismatch:
                inexact = (each for each in passes if each.name in self.inexact_passes)
                if exact or not any(each.changes for each in inexact):
                    raise
            del lowered
            return attempt(fallbacks, exact=True)

        try:
            return attempt({})
        except Mismatch as error:
            failure = error.with_traceback(None)  # The traceback would keep the graph in memory.
        self._blame_later_passes(variants, failure)
        is_for_a_guess = failure.case.point.kind in SCALE_GUESSES
        if settings.criteria.max_trials:
            self._require_tf32_to_pass(variants, failure)
            search = self._search(variants, calibrator, failure)
            tried: list[Fallbacks] = [{}]
            failures = [failure]
            for fallbacks in self._proposals(search, failures):
                if fallbacks not in tried:
                    tried.append(fallbacks)
                    try:
                        return attempt(fallbacks)
                    except Mismatch as error:
                        failures.append(error.with_traceback(None))
            if self.checker.tf32:
                raise _missed_in_fp32(f"at {failures[-1].case.point}")
        failure = self._explained(failure, variants, search)
        raise PrecisionFailure(failure.what, fix=failure.fix, key=("precision",)) from failure

    def _require_tf32_to_pass(self, variants: Variants, failure: Mismatch) -> None:
        """Raise MissedInFp32 if TF32 alone fails the case, since no search could then succeed."""
        if self.checker.tf32 and failure.is_of_one_case:
            used = self.checker.used_fraction(variants.graph, failure.case, self.limits)
            if used > 1:
                raise _missed_in_fp32(f"at {failure.case.point}")

    def _search(
        self, variants: Variants, calibrator: Calibrator, failure: Mismatch
    ) -> FallbackSearch:
        """Set up the search for layers to keep in higher precision.

        First check that the target can build the graph, so that no search is wasted.
        """

        def finished(fallbacks: Fallbacks) -> gs.Graph:
            graph = variants.lowered(fallbacks, traced := dict(variants.origins))
            self.finish(graph, traced, True)
            return graph

        lowest = variants.lowered({}, traced := dict(variants.origins))
        self.vet(lowest, traced, self.finish(lowest, traced, True))
        scorer = Scorer(variants.graph, calibrator, self.limits, failure.case.point)
        scores = {frozenset[tuple[str, Precision]](): scorer.focus(lowest)}
        verify = self.settings.criteria
        budget = Budget(verify.max_trials, time.monotonic() + verify.max_seconds)
        report = summary.of_graph(variants.graph, self.settings, self.checker.inputs, {})
        costs = {layer.node: layer.compute_share for layer in report.layers}
        return FallbackSearch(variants, finished, scorer, budget, costs, scores)

    def _proposals(self, search: FallbackSearch, failures: list[Mismatch]) -> Iterator[Fallbacks]:
        """Yield sets of layers to keep in higher precision, the smallest first.

        The caller appends to `failures` when it rejects a set. The search's samples may not show
        that failure, so the search is then repeated with the failing case added. Raise MissedInFp32
        if TF32 alone fails on those samples, since a graph could then pass its check only by luck.
        """
        usual = _QUANTIZED_TARGETS if self.settings.precision.is_quantized else _FLOAT_TARGETS
        limit = self.settings.error_share
        for _ in range(_MOST_ROUNDS):
            # TF32's error remains even in fp32, so the targets apply to the rest of the limit.
            if (floor := search.error_in_fp32() if self.checker.tf32 else 0) >= limit:
                raise _missed_in_fp32("on a sample of the accuracy search")
            room = math.sqrt(limit**2 - floor**2)
            yield from (search.run(math.hypot(floor, each * room)) for each in usual)
            if not search.scorer.add_failure(failures[-1]):
                break
            search.forget()
        yield search.everything()

    def _checked(
        self,
        graph: gs.Graph,
        node_origins: Origins,
        passes: list[PassReport],
        report: PrecisionReport,
    ) -> LoweredGraph:
        check = self.checker.check("precision", graph, self.limits)
        for case, found in zip(self.checker.cases, check.cases, strict=False):
            used = max((each.used_share for each in found.outputs), default=0)
            if used > self.settings.error_share and not case.is_edge_case:
                problem = (
                    "the model is split into several graphs, and this one "
                    "uses more than its share of the end-to-end tolerance"
                )
                raise Mismatch("precision", case, problem)
        return LoweredGraph(graph, node_origins, passes, check, report)

    def _blame_later_passes(self, variants: Variants, failure: Mismatch) -> None:
        """Raise `failure` if a later graph pass caused it, and not the lower precision itself.

        Otherwise the search could hide a faulty pass, by keeping the nodes that it breaks in fp32.
        """
        if not failure.is_of_one_case:
            return
        before = variants.with_wide_sums(variants.lowered({}))
        used = self.checker.used_fraction(before, failure.case, self.limits)
        if used >= 0.5 * self.settings.error_share:
            return
        self.finish(after := variants.lowered({}), dict(variants.origins), True)
        # Even a correct pass changes the rounding, which can multiply a sensitive case's error.
        limits = self.limits.scaled(_MORE_THAN_ROUNDING / self.limits.scale)
        if self.checker.used_fraction(after, failure.case, limits) > 1:
            self.checker.locate(failure, before, after, self.limits)
            failure.fix = "a pass that runs after lowering caused this: find it with `passes.skip`"
            failure.key = ("passes",)
            raise failure

    def _explained(
        self, failure: Mismatch, variants: Variants, search: FallbackSearch | None
    ) -> Mismatch:
        lowered = variants.lowered({})
        self.checker.locate(failure, variants.with_masks(variants.masks), lowered, self.limits)
        if search is None:
            failure.fix = (
                "keep the sensitive layers in fp32 with `keep: {MODULE: fp32}`, or remove "
                "`verify.max_trials` to let the search find them"
            )
            return failure
        worst = sorted(search.sensitivity, key=search.sensitivity.__getitem__, reverse=True)
        nodes = {node.name: node for node in variants.graph.nodes}
        blamed = (origins.describe(nodes[name], variants.origins) for name in worst[:3])
        if worst:
            failure.what += f"\n  the most sensitive layers are {listed(blamed)}"
        failure.fix = "loosen the limits under `verify`: even an all-fp32 graph misses them"
        return failure


def _missed_in_fp32(where: str) -> MissedInFp32:
    return MissedInFp32(
        f"TF32's rounding misses a limit {where}, with every layer in fp32",
        fix="write `builder: {tf32: false}`",
        key=("precision",),
    )
