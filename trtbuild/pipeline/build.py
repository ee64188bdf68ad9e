"""The control flow of `export` and `build`, with every retry. Start reading here.

A part is one ONNX graph and its plan. Most models have one; `split` and `kv_cache` can give more.

    export the model to its parts                 (tries each exporter in turn)
    for each smaller tolerance per part:          (only if the parts' errors add up too far)
        for each part:
            for each set of optional passes:      (optimize/recovery.py; only after a failure)
                run the passes
                for each set of layers to keep:   (precision/lowering.py; only if out of tolerance)
                    convert the other layers to the recipe's precision, and check the graph
                build the plan, and check it      (only for `build`)
                work around any TensorRT bug      (repair/search.py)
            use fp16 where 8 bits are slower      (optimize/eight_bits.py; only on a GPU)
        check the parts end to end

Every stage is cached, so a retry repeats only the work that it changes. Stages also overlap: while
the CPU checks a graph, a background thread builds and checks its plan, and caches the result.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial

from trtbuild.errors import TrtbuildError
from trtbuild.pipeline.artifacts import manifests
from trtbuild.pipeline.artifacts.manifests import Result
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.optimize import eight_bits, tuning
from trtbuild.pipeline.optimize.recovery import recovered
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.end_to_end import EndToEndFailure, check_end_to_end
from trtbuild.pipeline.stages.export import ExportedParts, export_parts
from trtbuild.recipe.precision import Precision

_ERROR_SHARES = (1, 0.5, 0.25, 0.1)


def make_graphs(context: BuildContext) -> Result:
    """Run the stages up to the final ONNX graphs, and return their manifest and files."""
    model = export_parts(context)
    share = _error_share(context, model, makes_plan=False)
    return _run_parts(context, model, _graph_of, share, makes_plan=False)


def make_plans(context: BuildContext, *, tune: bool) -> Result:
    """Build the plans, check them if there is a GPU, and return their manifest and files."""
    model = export_parts(context)
    with closing(context.prefetcher):
        share = _error_share(context, model, makes_plan=True)
        return _run_parts(context, model, partial(_plan_of, tune=tune), share, makes_plan=True)


def _error_share(context: BuildContext, model: ExportedParts, *, makes_plan: bool) -> float:
    """Return the fraction of the tolerance that each graph of a multi-graph build may use.

    The graphs' errors add up, so smaller fractions are tried until the whole model passes.
    """
    recipe = context.recipe
    if (
        model.interface is None
        or recipe.precision == Precision.FP32
        or not recipe.verify.max_trials
    ):
        return 1
    for share in _ERROR_SHARES:
        try:
            _run_parts(context, model, _graph_of, share, makes_plan=makes_plan)
            break
        except EndToEndFailure:
            if share == _ERROR_SHARES[-1]:
                raise
    return share


def _run_parts(
    context: BuildContext,
    model: ExportedParts,
    finish: Callable[[Pipeline], Result],
    error_share: float,
    *,
    makes_plan: bool,
) -> Result:
    results = {}
    for part in model.parts:
        try:
            pipeline = Pipeline(context, part, context.recipe, (), error_share, makes_plan)
            results[part.name] = finish(pipeline)
        except TrtbuildError as error:
            if len(model.parts) > 1:
                error.what = f"in the part `{part.name}`, {error.what}"
            raise
    if model.interface is None:
        return results[part.name]
    return check_end_to_end(
        context, model.entry, manifests.joined(context.recipe, model.entry.record, results)
    )


def _graph_of(pipeline: Pipeline) -> Result:
    return manifests.of_graph(recovered(pipeline, with_plan=False))


def _plan_of(pipeline: Pipeline, *, tune: bool) -> Result:
    pipeline = recovered(pipeline, with_plan=True)
    if (faster := eight_bits.where_they_pay(pipeline)) is not pipeline:
        pipeline = recovered(faster, with_plan=True)
    pipeline, trials = tuning.tune(pipeline) if tune else (pipeline, ())
    manifest, files = manifests.of_plan(pipeline, trials)
    return Result(eight_bits.compared_with_fp16(pipeline, manifest), files)
