"""fp32 ONNX to the exact graph that TensorRT gets: the passes, then the precision."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from trtbuild.accuracy import ties
from trtbuild.accuracy.cases import Case, load_cases, save_cases
from trtbuild.accuracy.check import Checker, Mismatch, coarsest_precision
from trtbuild.accuracy.verdict import Limits
from trtbuild.errors import ModelError, first_line
from trtbuild.graph import files, shapes, walk
from trtbuild.graph.origins import Origins
from trtbuild.graph.skeleton import Skeleton
from trtbuild.passes.framework import Context
from trtbuild.passes.runner import run_passes, selected
from trtbuild.pipeline.target_check import check_for_target
from trtbuild.precision import lowering
from trtbuild.precision.calibrate.calibrator import Calibrator
from trtbuild.precision.calibrate.ranges import Ranges
from trtbuild.profiles.calibration import check_calibration_profile
from trtbuild.recipe import Recipe
from trtbuild.recipe.accuracy import RANDOM
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import PassReport
from trtbuild.records.manifest import Bindings
from trtbuild.records.precision import Calibrated
from trtbuild.records.stages import CASES, RANGES, SOURCE_GRAPH, Exported, Lowered
from trtbuild.targets.target import Target

_FIND_THE_PASS = "find the pass at fault with `passes.skip`"


class Patched:
    """The checked fp32 graph after the passes, which calibration and lowering both start from."""

    def __init__(self, recipe: Recipe, target: Target, exported: Exported, source: Path) -> None:
        check_calibration_profile(recipe.calibration.profile, recipe.profiles)
        self.recipe, self.target, self.source = recipe, target, source / SOURCE_GRAPH
        self.graph, origins = files.load(self.source), dict(exported.origins)
        cases = ties.with_rankings(self.graph, load_cases(source / CASES))
        self.checker = Checker(exported.inputs, cases, origins, coarsest_precision(self.graph))
        self.context = Context(target, exported.inputs, recipe.profiles, recipe.bindings, origins)
        passes = selected(recipe.passes)
        early = [each for each in passes if recipe.precision == "fp32" or not each.after_precision]
        self.late = passes[len(early) :]
        self.reports = run_passes(self.graph, early, self.context, recipe.passes.skip)
        if recipe.precision != "fp32":
            lowering.prepare(self.graph, recipe, target, origins)
        self.check = self._check()

    def calibrate(self, folder: Path) -> Calibrated:
        ranges, calibrated = Calibrator(self.recipe, self.checker).calibrate(self.graph)
        ranges.save(folder / RANGES)
        return calibrated

    def lower(self, measured: tuple[Calibrated, Path] | None, folder: Path) -> Lowered:
        """`measured` is what `calibrate` returned, and its folder."""
        recipe, graph, origins = self.recipe, self.graph, self.checker.origins
        passes, accuracy, precision = self.reports, [self.check], None
        if measured:
            calibrated, ranges = measured[0], Ranges.load(measured[1] / RANGES)
            inexact = [each.name for each in self.late if each.approximates]
            lower = lowering.Lowering(recipe, self.target, self.checker, self._finish, inexact)
            result = lower.run(graph, ranges, calibrated)
            graph, origins, precision = result.graph, result.origins, result.report
            passes, accuracy = passes + result.passes, [*accuracy, result.check]
            if ranges.clip:
                ranges.save(folder / f"{recipe.name}.ranges")

        _require_standard(graph)
        samples, plugins = (
            (case.inputs for case in self.checker.cases),
            bool(recipe.builder.plugins),
        )
        check_for_target(graph, self.target, origins, passes, samples, has_plugins=plugins)
        files.save(graph, folder / f"{recipe.name}.onnx")
        if recipe.data not in (None, RANDOM):  # `verify` may run where the data is not
            cases = [Case(case.point, case.inputs) for case in self.checker.cases]
            save_cases(folder / f"{recipe.name}.npz", cases)
        inputs = (
            spec.model_copy(update={"dtype": str(walk.dtype_of(tensor))})
            for spec, tensor in zip(self.checker.inputs, graph.inputs, strict=True)
        )
        outputs = map(shapes.spec_of, graph.outputs)
        return Lowered(
            bindings=Bindings(inputs=tuple(inputs), outputs=tuple(outputs)),
            origins={n.name: origins[n.name] for n in walk.nodes(graph) if n.name in origins},
            passes=tuple(passes),
            precision=precision,
            arithmetic=self.checker.arithmetic_of(graph, recipe.precision),
            accuracy=tuple(accuracy),
        )

    def _finish(self, graph: gs.Graph, origins: Origins, exact: bool) -> list[PassReport]:
        context = replace(self.context, origins=origins)
        passes = [each.giving_way() if exact else each for each in self.late]
        return run_passes(graph, passes, context, self.recipe.passes.skip)

    def _check(self) -> StageCheck:
        limits = Limits(self.checker.arithmetic_of(self.graph), self.recipe.verify_before_lowering)
        try:
            return self.checker.check("passes", self.graph, limits)
        except Mismatch as error:
            self.checker.locate(error, files.load(self.source), self.graph, limits)
            error.fix, error.key = error.fix or _FIND_THE_PASS, ("passes",)
            raise


def _require_standard(graph: gs.Graph) -> None:
    shapes.infer(graph)
    plugins = (n for n in walk.nodes(graph) if not n.domain and not onnx.defs.has(n.op))
    if not any(plugins) and all(tensor.shape is not None for tensor in graph.outputs):
        try:
            onnx.checker.check_model(Skeleton.of(graph).model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(
                f"the rewritten graph is not valid ONNX: {first_line(error)}", fix=_FIND_THE_PASS
            ) from error
