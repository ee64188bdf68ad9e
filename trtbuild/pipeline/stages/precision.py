"""The precision stage: converts the fp32 graph to the recipe's precision, and writes NAME.onnx."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import stopwatch
from trtbuild.cache.store import Entry
from trtbuild.errors import ModelError, first_line
from trtbuild.pipeline.part import PartSettings
from trtbuild.pipeline.stages import plan
from trtbuild.pipeline.stages.keys import metrics_key
from trtbuild.pipeline.stages.memory import free_weights_of
from trtbuild.pipeline.stages.passes import FIND_THE_PASS, PassStage
from trtbuild.precision.settings import PrecisionSettings
from trtbuild.recipe import Recipe
from trtbuild.recipe.precision import lowest
from trtbuild.recipe.schema.accuracy import RANDOM
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.graph import PassReport, TensorSpec
from trtbuild.records.manifest import Bindings
from trtbuild.records.precision import SlowerLayers
from trtbuild.records.stages import CODES, RANGES, Lowered, Measured

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

    from trtbuild.accuracy.arithmetic import Arithmetic
    from trtbuild.graph.io.skeleton import Skeleton
    from trtbuild.graph.origins import Origins
    from trtbuild.precision.lowering import LoweredGraph

Meanwhile = Callable[[Callable[[Path], Lowered]], AbstractContextManager[None]]
"""Takes a function that saves a graph, and returns a context to hold while the graph is checked."""


class InvalidGraph(ModelError):
    """Raised if a pass has produced a graph that ONNX's checker rejects."""


@dataclass(frozen=True)
class GraphSettings:
    stem: str
    lowering: PrecisionSettings
    has_plugins: bool
    margin: float
    """The fraction of the tolerance that the graph may use after its precision is lowered."""

    @staticmethod
    def of(
        recipe: Recipe,
        part: PartSettings,
        error_share: float = 1,
        margin: float = 1,
        slower: Sequence[SlowerLayers] = (),
    ) -> GraphSettings:
        calibration = recipe.precision, part.profiles, part.data, part.calibration
        nodes = tuple(name for each in slower for name in each.nodes)
        lowering = PrecisionSettings(*calibration, part.keep, recipe.criteria, error_share, nodes)
        return GraphSettings(part.stem, lowering, bool(recipe.builder.plugins), margin)


def lower(
    passes: PassStage,
    settings: GraphSettings,
    calibrated: Entry[Measured] | None,
    builder: Builder | None,
    meanwhile: Meanwhile | None,
) -> Entry[Lowered]:
    """Convert the graph to the recipe's precision, and return the cache entry with NAME.onnx.

    If `builder` is given, TensorRT first parses the graph, so that an unsupported op fails before
    the slow search for layers to keep in higher precision. `meanwhile` starts background work while
    the graph is checked. Neither changes the result, so neither is in the cache key.
    """
    metrics = metrics_key(settings.lowering.criteria, passes.exported.folder)
    # The precision search also reads the samples, so key on the calibration entry, not its ranges.
    key = passes.key, settings, calibrated and calibrated.folder.name, metrics
    work = _Work(passes, settings, calibrated, builder, meanwhile)
    entry = passes.cache.stage("graph", key, Lowered, work.run)
    for earlier in filter(None, [passes.customized, calibrated]):
        entry = replace(entry, sources=entry.sources | earlier.sources)
    return entry


@dataclass(frozen=True)
class _Work:
    passes: PassStage
    settings: GraphSettings
    calibrated: Entry[Measured] | None
    builder: Builder | None
    meanwhile: Meanwhile | None

    @stopwatch.stage("precision")
    def run(self, folder: Path) -> Lowered:
        from trtbuild.data.edge_cases import OTHER_BRANCH
        from trtbuild.graph import walk
        from trtbuild.graph.io.skeleton import Skeleton
        from trtbuild.pipeline.checks import replay
        from trtbuild.pipeline.checks.target_check import check_for_target

        patched, target, asked = self.passes.result, self.passes.target, self.settings.lowering
        graph, origins, reports = patched.graph, patched.checker.origins, patched.reports
        report = None
        if self.calibrated:
            checks = [self.calibrated.record.passes_check]
        else:
            with self._while_checking(graph):
                checks = [self.passes.check()]
        if self.builder:
            plan.require_known_shapes(graph, target, origins, reports)
        if self.calibrated:
            result = self._lowered(self.calibrated, folder)
            graph, origins, report = result.graph, result.origins, result.report
            reports, checks = reports + result.passes, [*checks, result.check]
        _require_valid(graph := _final(Skeleton.of(graph)))
        samples = (case.inputs for case in patched.checker.cases)
        plugins = self.settings.has_plugins
        check_for_target(graph, target, origins, reports, samples, has_plugins=plugins)
        has_found_inputs = any(case.point.kind == OTHER_BRANCH for case in patched.checker.cases)
        # `verify` can generate random inputs again, but not samples or the inputs a search found.
        if asked.data not in (None, RANDOM) or has_found_inputs:
            replay.save_inputs(folder / f"{self.settings.stem}.npz", patched.checker.cases)
        found = {
            "origins": {n.name: origins[n.name] for n in walk.nodes(graph) if n.name in origins},
            "passes": tuple(reports),
            "precision": report,
            "accuracy": tuple(checks),
        }
        free_weights_of(self.passes.exported.files)  # The checks made an fp32 copy of them.
        return self._save(graph, folder).model_copy(update=found)

    @property
    def _precisions(self) -> Arithmetic:
        """The precision in which each output is computed."""
        from trtbuild.accuracy import arithmetic

        asked, fp32 = self.settings.lowering, self.passes.result.arithmetic
        used = [asked.precision, *asked.keep.values()]
        return arithmetic.lowered(fp32, used) if self.calibrated else fp32

    def _save(self, graph: gs.Graph, folder: Path) -> Lowered:
        """Write NAME.onnx, and return a record with only what it takes to build and run a plan."""
        from trtbuild.graph.io import files

        patched, precisions = self.passes.result, self._precisions
        metadata = self.passes.exported.record.metadata
        files.save(graph, folder / f"{self.settings.stem}.onnx", metadata)
        return Lowered(
            bindings=_bindings(graph, patched.graph, patched.checker.inputs, precisions),
            origins={},
            passes=(),
            precision=None,
            arithmetic=lowest(self.settings.lowering.precision, *precisions.values()),
            accuracy=(),
        )

    def _while_checking(self, graph: gs.Graph) -> AbstractContextManager[None]:
        """Return a context for checking `graph`, in which its plan may be built in the background.

        `self.meanwhile` does that, and gets a function that saves the graph as NAME.onnx.
        """
        from trtbuild.graph.io.skeleton import Skeleton

        if self.meanwhile is None:
            return nullcontext()
        snapshot = Skeleton.of(graph)  # Another thread may save it, so it must not change.
        return self.meanwhile(lambda folder: self._save(_final(snapshot), folder))

    def _lowered(self, calibrated: Entry[Measured], folder: Path) -> LoweredGraph:
        from trtbuild.accuracy.limits import Limits
        from trtbuild.data import archive
        from trtbuild.precision.calibrate.ranges import Ranges
        from trtbuild.precision.lowering import Lowering

        patched, asked = self.passes.result, self.settings.lowering
        ranges = Ranges.load(calibrated.folder / RANGES)
        (ranges.codes,), _ = archive.load(calibrated.folder / CODES)
        inexact = [each.name for each in patched.late if each.approximates]
        limits = Limits(self._precisions, asked.criteria).scaled(self.settings.margin)
        checker = replace(patched.checker, while_checking=self._while_checking)
        lowering = Lowering(
            asked, self.passes.target, checker, limits, self._finish, self._vet, inexact
        )
        result = lowering.run(patched.graph, ranges, calibrated.record.calibrated)
        if ranges.clip:
            ranges.save(folder / f"{self.settings.stem}.ranges")
        return result

    def _finish(self, graph: gs.Graph, origins: Origins, exact: bool) -> list[PassReport]:
        """Run the passes that follow the precision conversion. `exact` forbids approximations."""
        late = [each.giving_way() if exact else each for each in self.passes.result.late]
        reports = self.passes.run(late, graph, origins)
        free_weights_of(self.passes.exported.files)  # A pass may have replaced many of them.
        return reports

    def _vet(self, graph: gs.Graph, origins: Origins, late: Sequence[PassReport]) -> None:
        """Raise if TensorRT cannot build the graph, before the slow search for precisions."""
        from trtbuild.pipeline.checks.target_check import check_for_target

        target, reports = self.passes.target, [*self.passes.result.reports, *late]
        check_for_target(graph, target, origins, reports, has_plugins=self.settings.has_plugins)
        if self.builder:
            plan.require_parsed(self.builder, target, self.passes.cache, graph, origins, reports)


def _bindings(
    graph: gs.Graph, fp32: gs.Graph, inputs: Sequence[TensorSpec], precisions: Arithmetic
) -> Bindings:
    from trtbuild.graph import walk
    from trtbuild.graph.lookup_tables import with_tables
    from trtbuild.graph.sizes.shapes import spec_of
    from trtbuild.passes.speed.kv_cache import with_aliases

    described = zip(with_aliases(graph, with_tables(fp32, inputs)), graph.inputs, strict=True)
    return Bindings(
        inputs=tuple(s.model_copy(update={"dtype": str(walk.dtype_of(t))}) for s, t in described),
        outputs=tuple(
            spec_of(tensor).model_copy(update={"arithmetic": precisions.get(tensor.name)})
            for tensor in graph.outputs
        ),
    )


def _final(checked: Skeleton) -> gs.Graph:
    """Return the graph to save: with inferred shapes, and without outputs added only for checks."""
    from trtbuild.accuracy.detection import raw_head
    from trtbuild.graph.sizes import shapes

    raw_head.remove(graph := checked.to_graph())
    shapes.infer(graph)
    return graph


def _require_valid(graph: gs.Graph) -> None:
    import onnx

    from trtbuild.graph import walk
    from trtbuild.graph.io.skeleton import Skeleton

    plugins = (n for n in walk.nodes(graph) if not n.domain and not onnx.defs.has(n.op))
    if not any(plugins) and all(tensor.shape is not None for tensor in graph.outputs):
        try:
            onnx.checker.check_model(Skeleton.of(graph).model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise InvalidGraph(
                f"the rewritten graph is not valid ONNX: {first_line(error)}",
                fix=FIND_THE_PASS,
                key=("passes",),
            ) from error
