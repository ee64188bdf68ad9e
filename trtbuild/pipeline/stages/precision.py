"""From the patched fp32 graph to the exact graph that TensorRT gets."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from trtbuild.accuracy import arithmetic
from trtbuild.accuracy.detection import raw_head
from trtbuild.accuracy.limits import Limits
from trtbuild.cache.store import Entry
from trtbuild.data import archive
from trtbuild.errors import ModelError, first_line
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.graph.origins import Origins
from trtbuild.graph.sizes import shapes
from trtbuild.graph.tables import with_tables
from trtbuild.passes.speed.kv_cache import with_aliases
from trtbuild.pipeline.checks import replay
from trtbuild.pipeline.checks.target_check import check_for_target
from trtbuild.pipeline.stages.passes import FIND_THE_PASS, Patched
from trtbuild.precision.calibrate.calibrator import Calibrator
from trtbuild.precision.calibrate.ranges import Ranges
from trtbuild.precision.lowering import Lowering, Vet
from trtbuild.recipe.schema.accuracy import RANDOM
from trtbuild.recipe.settings import CalibrationSettings, PrecisionSettings
from trtbuild.records.graph import PassReport
from trtbuild.records.manifest import Bindings
from trtbuild.records.precision import Calibrated
from trtbuild.records.stages import CODES, RANGES, Lowered


def calibrate_graph(patched: Patched, settings: CalibrationSettings, folder: Path) -> Calibrated:
    ranges, calibrated = Calibrator(settings, patched.checker).calibrate(patched.graph)
    ranges.save(folder / RANGES)
    archive.save(folder / CODES, [ranges.codes])
    return calibrated


def lower_graph(
    patched: Patched,
    settings: PrecisionSettings,
    calibrated: Entry[Calibrated] | None,
    folder: Path,
    parse: Vet | None = None,
) -> Lowered:
    def vet(graph: gs.Graph, origins: Origins, late: Sequence[PassReport]) -> None:
        reports = [*patched.reports, *late]
        check_for_target(graph, patched.target, origins, reports, has_plugins=settings.has_plugins)
        if parse:
            parse(graph, origins, reports)

    graph, checker, origins = patched.graph, patched.checker, patched.checker.origins
    passes, accuracy, precision = patched.reports, [patched.check], None
    asked = [settings.precision, *settings.keep.values()] if calibrated else []
    precisions = arithmetic.lowered(patched.arithmetic, asked)
    if calibrated:
        ranges = Ranges.load(calibrated.folder / RANGES)
        (ranges.codes,), _ = archive.load(calibrated.folder / CODES)
        inexact = [each.name for each in patched.late if each.approximates]
        limits = Limits(precisions, settings.verify)
        lowering = Lowering(settings, patched.target, checker, limits, patched.finish, vet, inexact)
        result = lowering.run(graph, ranges, calibrated.record)
        graph, origins, precision = result.graph, result.origins, result.report
        earlier = patched.check.model_copy(update={"pictures": ()})
        passes, accuracy = passes + result.passes, [earlier, result.check]
        if ranges.clip:
            ranges.save(folder / f"{settings.name}.ranges")

    raw_head.remove(graph)
    _require_standard(graph)
    samples, plugins = (case.inputs for case in checker.cases), settings.has_plugins
    check_for_target(graph, patched.target, origins, passes, samples, has_plugins=plugins)
    files.save(graph, folder / f"{settings.name}.onnx", patched.metadata)
    if settings.data not in (None, RANDOM):
        replay.save_inputs(folder / f"{settings.name}.npz", checker.cases)
    described = with_aliases(graph, with_tables(patched.graph, checker.inputs))
    inputs = (
        spec.model_copy(update={"dtype": str(walk.dtype_of(tensor))})
        for spec, tensor in zip(described, graph.inputs, strict=True)
    )
    outputs = (
        shapes.spec_of(tensor).model_copy(update={"arithmetic": precisions.get(tensor.name)})
        for tensor in graph.outputs
    )
    return Lowered(
        bindings=Bindings(inputs=tuple(inputs), outputs=tuple(outputs)),
        origins={n.name: origins[n.name] for n in walk.nodes(graph) if n.name in origins},
        passes=tuple(passes),
        precision=precision,
        arithmetic=arithmetic.lowest(settings.precision, *precisions.values()),
        accuracy=tuple(accuracy),
    )


def _require_standard(graph: gs.Graph) -> None:
    shapes.infer(graph)
    plugins = (n for n in walk.nodes(graph) if not n.domain and not onnx.defs.has(n.op))
    if not any(plugins) and all(tensor.shape is not None for tensor in graph.outputs):
        try:
            onnx.checker.check_model(Skeleton.of(graph).model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(
                f"the rewritten graph is not valid ONNX: {first_line(error)}",
                fix=FIND_THE_PASS,
                key=("passes",),
            ) from error
