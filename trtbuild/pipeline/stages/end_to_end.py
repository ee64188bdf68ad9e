"""The end-to-end stage: checks the accuracy of a `split` or `kv_cache` build as a whole."""

from __future__ import annotations

import gc
from pathlib import Path

from trtbuild import stopwatch
from trtbuild.cache.store import Entry
from trtbuild.errors import AccuracyError
from trtbuild.pipeline.artifacts.manifests import Result
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.stages.keys import metrics_key
from trtbuild.records import Record
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.build_view import BuildView
from trtbuild.records.stages import CASES, ExportedModel


class EndToEndFailure(AccuracyError):
    """Raised if each graph of a build is within tolerance alone, but the whole model is not."""


def check_end_to_end(context: BuildContext, model: Entry[ExportedModel], result: Result) -> Result:
    """Check a `split` or `kv_cache` build as a whole, and add the results to its manifest.

    The ONNX graphs are run together on the CPU. If there are plans and a GPU, the plans are also
    run through `Engine`.
    """
    cache, criteria, builder = context.cache, context.recipe.criteria, context.recipe.builder
    manifest, files = _with_calls(context, model, result)
    paths = {manifest.files[role].name: path for role, path in files.items()}

    @stopwatch.stage("end to end")
    def on_the_cpu(_: Path) -> StageCheck:
        from trtbuild.accuracy.cases import load_cases
        from trtbuild.pipeline.checks.parts_check import check_on_the_cpu

        gc.collect()
        try:
            return check_on_the_cpu(manifest, paths, criteria, load_cases(model.folder / CASES))
        except AccuracyError as error:
            raise EndToEndFailure(error.what, fix=error.fix, key=error.key) from error

    @stopwatch.stage("engine")
    def on_the_gpu(_: Path) -> StageCheck:
        from trtbuild.accuracy.cases import load_cases
        from trtbuild.pipeline.checks.parts_check import check_on_the_gpu

        cases = load_cases(model.folder / CASES)
        return check_on_the_gpu(manifest, paths, criteria, builder, cases, cache)

    graphs = [file for file in manifest.files.values() if file not in manifest.plans]
    # The graphs may be the same with and without TF32, but their emulation is not.
    tf32 = builder.tf32, [part.left_out for part in BuildView(manifest).parts]
    key = model.digest, graphs, tf32, criteria, metrics_key(criteria, model.folder)
    *earlier, engine = manifest.accuracy
    whole = cache.stage("whole", key, StageCheck, on_the_cpu).record
    if manifest.plans and context.gpu:
        gpu_key = key, manifest.plans, builder, context.gpu
        engine = cache.stage("calls-engine", gpu_key, StageCheck, on_the_gpu).record
    return Result(manifest.model_copy(update={"accuracy": (*earlier, whole, engine)}), files)


def _with_calls(context: BuildContext, model: Entry[ExportedModel], result: Result) -> Result:
    """Add NAME.npz to the build's files. It holds the end-to-end test inputs, for `verify`."""
    name, (manifest, files) = f"{context.recipe.name}.npz", result

    def make(folder: Path) -> Record:
        from trtbuild.accuracy.cases import load_cases
        from trtbuild.pipeline.checks.replay import save_inputs

        save_inputs(folder / name, load_cases(model.folder / CASES))
        return Record()

    calls = context.cache.stage("calls", (model.files[CASES], name), Record, make)
    manifest = manifest.model_copy(
        update={"files": manifest.files | {"samples": calls.files[name]}}
    )
    return Result(manifest, {**files, "samples": calls.folder / name})
