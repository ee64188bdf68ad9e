"""Gathers the stages' records into a manifest."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import trtbuild
from trtbuild.pipeline.artifacts.output_sizes import with_largest_outputs
from trtbuild.pipeline.exporting import revisions
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.profiles.optimization import plan_profiles
from trtbuild.recipe.schema.model import Model
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.manifest import Manifest
from trtbuild.records.stages import PLAN, files_by_role


def graph_files(pipeline: Pipeline) -> dict[str, Path]:
    return files_by_role(pipeline.lowered.folder, pipeline.lowered.files)


def of_graph(pipeline: Pipeline) -> Manifest:
    recipe, exported, lowered = pipeline.recipe, pipeline.exported.record, pipeline.lowered.record
    unbuilt = StageCheck(stage="engine", status="not run", note="no plan was built")
    files = graph_files(pipeline)
    return Manifest(
        name=recipe.name,
        target=str(pipeline.target),
        recipe=recipe.as_json(),
        files={role: pipeline.lowered.files[path.name] for role, path in files.items()},
        sources=pipeline.exported.sources | pipeline.lowered.sources,
        hub=revisions.commit_of(pipeline.cache, recipe.model),
        versions=_versions(recipe.model),
        exporter=exported.exporter,
        metadata=exported.metadata,
        bindings=lowered.bindings,
        profiles=with_largest_outputs(
            pipeline.cache, pipeline.lowered, plan_profiles(recipe.profiles, specialize=False)
        ),
        passes=lowered.passes,
        left_out=pipeline.left_out,
        precision=lowered.precision,
        arithmetic=lowered.arithmetic,
        accuracy=(*exported.accuracy, *lowered.accuracy, unbuilt),
        warnings=(
            *exported.warnings,
            *(lowered.precision.warnings if lowered.precision else ()),
            *map(str, pipeline.left_out),
            *_without_detections(lowered.accuracy[-1]),
        ),
    )


def _without_detections(check: StageCheck) -> Iterator[str]:
    if check.detections and not check.detections.expected:
        yield (
            "NO SAMPLE HAS A CLEAR DETECTION, so no box was compared; "
            "give the detector `data` in which it finds something"
        )


def of_plan(pipeline: Pipeline) -> Manifest:
    manifest, planned = of_graph(pipeline), pipeline.planned
    plan = planned.files[PLAN].model_copy(update={"name": f"{manifest.name}.plan"})
    return manifest.model_copy(
        update={
            "files": {"plan": plan} | manifest.files,
            "versions": manifest.versions | {pipeline.target.module: planned.record.version},
            "gpu": pipeline.gpu,
            "profiles": with_largest_outputs(
                pipeline.cache, pipeline.lowered, planned.record.profiles
            ),
            "padding": pipeline.padding,
            "bucket_cost": pipeline.bucket_cost,
        }
    )


def _versions(model: Model) -> dict[str, str]:
    packages = ["onnx", "onnxsim", "onnx-graphsurgeon", "onnxruntime"]
    packages += [] if model.onnx else ["torch", "onnxscript"]
    packages += ["transformers"] * bool(model.huggingface or model.sentence_transformers)
    libraries = ("timm", "diffusers", "sentence_transformers", "ultralytics")
    packages += [name for name in libraries if getattr(model, name)]
    found = {d.name: d.version for name in packages for d in metadata.distributions(name=name)}
    return {"trtbuild": trtbuild.__version__, "python": platform.python_version()} | found
