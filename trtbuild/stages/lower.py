"""fp32 ONNX to the exact graph that TensorRT gets: the passes, then the precision."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case, load_cases, save_cases
from trtbuild.accuracy.check import Checker, Departure, coarsest_precision
from trtbuild.accuracy.verdict import Limits
from trtbuild.errors import ModelError, first_line
from trtbuild.graph import files, shapes, walk
from trtbuild.graph.skeleton import Skeleton
from trtbuild.passes.framework import Context
from trtbuild.passes.runner import run_passes, selected
from trtbuild.precision.lowering import lower_precision
from trtbuild.recipe import Recipe
from trtbuild.recipe.accuracy import RANDOM, Verify
from trtbuild.records.accuracy import Stage, StageCheck
from trtbuild.records.manifest import Bindings
from trtbuild.records.stages import CASES, SOURCE_GRAPH, Exported, Lowered
from trtbuild.target import Target

_FIXES = {
    "passes": "find the pass at fault with `passes.skip`",
    "precision": "hold the sensitive layers with `keep: {MODULE: fp32}`, give real `data`, "
    "or raise `verify.tolerance`",
}


def lower_graph(
    recipe: Recipe, target: Target, exported: Exported, source: Path, folder: Path
) -> Lowered:
    graph, origins = files.load(source / SOURCE_GRAPH), dict(exported.origins)
    checker = Checker(exported.inputs, load_cases(source / CASES), origins)
    context = Context(target, exported.inputs, recipe.profiles, recipe.bindings, origins)
    passes, skip, precision = selected(recipe.passes), recipe.passes.skip, None
    early = [each for each in passes if recipe.precision == "fp32" or not each.after_precision]

    reports = run_passes(graph, early, context, skip)
    accuracy = [_check(checker, "passes", graph, recipe.verify_before_lowering)]
    if recipe.precision != "fp32":
        precision = lower_precision(graph, recipe, checker)
        reports += run_passes(graph, passes[len(early) :], context, skip)
        accuracy.append(_check(checker, "precision", graph, recipe.verify))

    _require_standard(graph)
    files.save(graph, folder / f"{recipe.name}.onnx")
    if recipe.data not in (None, RANDOM):  # `verify` may run where the data is not
        save_cases(folder / f"{recipe.name}.npz", [Case(c.point, c.inputs) for c in checker.cases])
    inputs = (
        spec.model_copy(update={"dtype": str(walk.dtype_of(tensor))})
        for spec, tensor in zip(exported.inputs, graph.inputs, strict=True)
    )
    return Lowered(
        bindings=Bindings(inputs=tuple(inputs), outputs=tuple(map(shapes.spec_of, graph.outputs))),
        origins={n.name: origins[n.name] for n in walk.nodes(graph) if n.name in origins},
        passes=tuple(reports),
        precision=precision,
        arithmetic=coarsest_precision(graph),
        accuracy=tuple(accuracy),
    )


def _check(checker: Checker, stage: Stage, graph: gs.Graph, verify: Verify) -> StageCheck:
    try:
        return checker.check(stage, graph, Limits(coarsest_precision(graph), verify))
    except Departure as error:
        error.fix, error.key = error.fix or _FIXES[stage], (stage,)
        raise


def _require_standard(graph: gs.Graph) -> None:
    shapes.infer(graph)
    plugins = (n for n in walk.nodes(graph) if not n.domain and not onnx.defs.has(n.op))
    if not any(plugins) and all(tensor.shape is not None for tensor in graph.outputs):
        try:
            onnx.checker.check_model(Skeleton.of(graph).model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(
                f"the rewritten graph is not valid ONNX: {first_line(error)}", fix=_FIXES["passes"]
            ) from error
