"""Runs a pipeline to its graph or its plan, and gives the manifest with the files to publish."""

from __future__ import annotations

from collections.abc import Callable

from trtbuild.pipeline.artifacts import manifests
from trtbuild.pipeline.optimize import tuning
from trtbuild.pipeline.optimize.recovery import recovered
from trtbuild.pipeline.part import Built, assembled
from trtbuild.pipeline.part_pipeline import Pipeline


def made(pipeline: Pipeline, make: Callable[[Pipeline], Built]) -> Built:
    return assembled(pipeline, graph_of, make) if pipeline.recipe.has_parts else make(pipeline)


def graph_of(pipeline: Pipeline) -> Built:
    pipeline = recovered(pipeline, "lowered")
    return manifests.of_graph(pipeline), manifests.graph_files(pipeline)


def plan_of(pipeline: Pipeline, *, tune: bool) -> Built:
    pipeline = recovered(pipeline, "engine_check")
    pipeline, trials = tuning.tune(pipeline) if tune else (pipeline, ())
    manifest = manifests.of_plan(pipeline).with_engine_check(pipeline.engine_check)
    manifest = tuning.compared_with_fp16(pipeline, manifest.model_copy(update={"tuning": trials}))
    return manifest, pipeline.runnable.files
