"""From an fp32 graph to one of the recipe's precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtbuild.accuracy.check import Checker
from trtbuild.accuracy.session import CannotLoad, RunFailed
from trtbuild.data import Arrays
from trtbuild.data.generated import generate
from trtbuild.data.samples import Samples
from trtbuild.errors import ModelError, RecipeError
from trtbuild.graph import cost, origins, shapes, walk
from trtbuild.precision import casts, masks, policy, ranges
from trtbuild.profiles.optimization import corner
from trtbuild.recipe import Recipe
from trtbuild.records.graph import Origin
from trtbuild.records.precision import KeptNode, PrecisionReport

_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def lower_precision(graph: gs.Graph, recipe: Recipe, checker: Checker) -> PrecisionReport:
    """Rewrite `graph` in place."""
    asked = {
        node.name: f"`keep` names it as `{pattern}`"
        for pattern, precision in recipe.keep.items()
        for node in policy.matching(graph, pattern, checker.origins)
        if precision == "fp32"
    }
    found = masks.clamp(graph)
    try:
        measured = ranges.measure(graph, _calibration_inputs(recipe, checker), found.tensors)
    except CannotLoad as error:
        raise ModelError(
            f"{recipe.precision} needs measured ranges, and no CPU runs this graph: {error}",
            fix="write `precision: fp32`, and give the ONNX file the dtypes that you want",
            key=("precision",),
        ) from error
    except RunFailed as error:
        raise RecipeError(f"the model fails on a sample: {error}", key=("data",)) from error
    held = policy.held_in_fp32(graph, measured, found.tensors) | asked
    held |= {node.name: "its body stays as it is" for node in graph.nodes if walk.bodies(node)}
    kept = [
        KeptNode(
            node=node.name,
            op=node.op,
            module=checker.origins.get(node.name, Origin()).module,
            precision="fp32",
            reason=held[node.name],
        )
        for node in graph.nodes
        if node.name in held
    ]
    with origins.carried(graph, checker.origins):
        casts.lower(graph, held)
    share = _compute_share(graph, recipe, checker)
    warnings = []
    if share and share.get(recipe.precision, 0) < 0.1:
        warnings.append(
            f"only {share.get(recipe.precision, 0):.0%} of the arithmetic is in {recipe.precision}"
        )
    return PrecisionReport(
        requested=recipe.precision,
        compute_share=share,
        kept=tuple(kept),
        clamped_masks=tuple(found.clamped),
        warnings=tuple(warnings),
    )


def _calibration_inputs(recipe: Recipe, checker: Checker) -> Iterator[Arrays]:
    samples = Samples(recipe.data, checker.inputs)
    if not samples.is_random:
        yield from (sample.arrays for sample in samples.calibrating())
        return
    for seed, case in enumerate(checker.cases, start=1000):  # the cases' own seeds are small
        if case.expected:
            yield generate(checker.inputs, case.point.sizes, seed)


def _compute_share(graph: gs.Graph, recipe: Recipe, checker: Checker) -> dict[str, float]:
    sizes = corner(recipe.profiles[0], "opt") if recipe.profiles else {}
    trace = shapes.Trace.of(graph, checker.inputs, sizes)
    work: Counter[str] = Counter()
    for node in walk.nodes(graph):
        if node.op != "Cast" and (name := _NAMES.get(str(walk.dtype_of(node.outputs[0])))):
            work[name] += cost.flops(node, trace)
    return {name: amount / work.total() for name, amount in work.most_common() if amount}
