"""Runs the passes on the fp32 graph, and checks the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy import arithmetic
from trtbuild.accuracy.cases import Case, load_cases
from trtbuild.accuracy.check import Checker, Mismatch, answered_by
from trtbuild.accuracy.cpu import plugins
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import interpreted
from trtbuild.cache.store import Entry
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.graph.origins import Origins
from trtbuild.passes.framework import Context, Pass
from trtbuild.passes.registry import FIRST, PASSES
from trtbuild.passes.runner import own_passes, require_known, run_passes
from trtbuild.precision import lowering
from trtbuild.recipe.settings import PassSettings
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import PassReport, TensorSpec
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported, Rewritten
from trtbuild.targets.target import Target

FIND_THE_PASS = "find the pass at fault with `passes.skip`"
_FLOAT64_FIX = (
    "the model computes in float64, which TensorRT lacks, and float32 may be too coarse for these "
    "values. Subtract large offsets before the plan or in integers, or give the inputs a `range` "
    f"or `data` that float32 can hold. If that is not the cause, {FIND_THE_PASS}"
)


@dataclass
class Rewriting:
    """The passes up to the recipe's own, whose graph is saved so that the cache can key on it."""

    settings: PassSettings
    target: Target
    exported: Entry[Exported]

    def simplify(self, folder: Path) -> Rewritten:
        start = Rewritten(origins=self.exported.record.origins, passes=())
        return self._saved(FIRST, self.exported.folder, start, folder)

    def customize(self, simplified: Entry[Rewritten], folder: Path) -> Rewritten:
        own = own_passes(self.settings.passes.extra)
        return self._saved(own, simplified.folder, simplified.record, folder)

    def context(self, origins: Origins) -> Context:
        settings, inputs = self.settings, self.exported.record.inputs
        return Context(
            self.target, inputs, settings.profiles, settings.bindings, origins, settings.tf32
        )

    def _saved(
        self, passes: Sequence[Pass], source: Path, before: Rewritten, folder: Path
    ) -> Rewritten:
        graph, origins = files.load(source / SOURCE_GRAPH), dict(before.origins)
        reports = run_passes(graph, passes, self.context(origins), self.settings.passes.skip)
        files.save(graph, folder / SOURCE_GRAPH)
        return Rewritten(origins=origins, passes=(*before.passes, *reports))


class Patched:
    """The checked fp32 graph after the passes, which calibration and lowering both start from."""

    def __init__(self, rewriting: Rewriting, customized: Entry[Rewritten] | None) -> None:
        settings, exported, self.target = rewriting.settings, rewriting.exported, rewriting.target
        self.settings, self.source = settings, exported.folder / SOURCE_GRAPH
        self.metadata = exported.record.metadata
        require_known(settings.passes.skip)
        self.graph, origins = files.load(self.source), dict((customized or exported).record.origins)
        self.arithmetic = arithmetic.with_bindings(
            arithmetic.of_source(self.graph), settings.bindings
        )
        self._has_float64 = any(walk.is_dtype(t, np.float64) for t in walk.tensors(self.graph))
        inputs, source = exported.record.inputs, self.graph
        self.context, passes = rewriting.context(origins), PASSES[len(FIRST) if customized else 0 :]
        self.reports: list[PassReport] = []
        if customized:
            self.graph = files.load(customized.folder / SOURCE_GRAPH)
            self.reports += customized.record.passes
        cases = _cases(load_cases(exported.folder / CASES), inputs, source, self.graph)
        self.checker = Checker(inputs, cases, origins)
        del source
        is_lowered = settings.precision != "fp32"
        self.late = [each for each in passes if is_lowered and each.after_precision]
        early = [each for each in passes if each not in self.late]
        self.reports += run_passes(self.graph, early, self.context, settings.passes.skip)
        if is_lowered:
            lowering.prepare(self.graph, settings.precision, self.target, self.checker)
        self.check = self._check()

    def finish(self, graph: gs.Graph, origins: Origins, exact: bool) -> list[PassReport]:
        """Run the passes that come after lowering: with `exact`, none that approximates."""
        context = replace(self.context, origins=origins)
        passes = [each.giving_way() if exact else each for each in self.late]
        return run_passes(graph, passes, context, self.settings.passes.skip)

    def _check(self) -> StageCheck:
        limits = Limits(self.arithmetic, self.settings.verify_before_lowering)
        try:
            return self.checker.check("passes", self.graph, limits)
        except Mismatch as error:
            self.checker.locate(error, files.load(self.source), self.graph, limits)
            usual = _FLOAT64_FIX if self._has_float64 else FIND_THE_PASS
            error.fix, error.key = error.fix or usual, ("passes",)
            raise


def _cases(
    cases: Sequence[Case], inputs: Sequence[TensorSpec], source: gs.Graph, customized: gs.Graph
) -> list[Case]:
    """Return the cases, with a reference that a CPU can match for the outputs of a plugin.

    The source with stand-ins gives it. If the recipe's own passes add or remove a plugin, the graph
    that they leave gives it, and only the engine check can compare that graph with the source.
    """
    base = source if plugins.ops(source) == plugins.ops(customized) else customized
    unknown = plugins.reached(source) | plugins.reached(customized)
    return interpreted(base, answered_by(base, cases, inputs, unknown))
