"""Assembles the manifest, NAME.json, from what the stages recorded."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import trtbuild
from trtbuild.pipeline.artifacts.output_sizes import with_largest_outputs
from trtbuild.pipeline.exporting import revisions
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.profiles.optimization import plan_profiles
from trtbuild.recipe import Recipe
from trtbuild.recipe.precision import lowest
from trtbuild.recipe.schema.model import Model
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.build_view import BuildView
from trtbuild.records.generation import DECODER
from trtbuild.records.latency import Trial
from trtbuild.records.manifest import Manifest
from trtbuild.records.stages import PLAN, ExportedModel, files_by_role


class Result(NamedTuple):
    """A finished export or build that has not been written to the output folder yet."""

    manifest: Manifest
    files: Mapping[str, Path]
    """Where each of the manifest's files lies in the cache, by role."""


def of_graph(pipeline: Pipeline) -> Result:
    """Return the manifest and the files of one part's final ONNX graph, with no plan."""
    recipe, cache, part = pipeline.recipe, pipeline.context.cache, pipeline.part
    exported, lowered = part.exported.record, pipeline.lowered.record
    unbuilt = StageCheck(stage="engine", status="not run", note="no plan was built")
    files = files_by_role(pipeline.lowered.folder, pipeline.lowered.files)
    profiles = plan_profiles(part.settings.profiles, specialize=False)
    manifest = Manifest(
        name=part.settings.stem,
        target=str(pipeline.context.target),
        recipe=recipe.as_json(),
        files={role: pipeline.lowered.files[path.name] for role, path in files.items()},
        sources=part.exported.sources | pipeline.lowered.sources,
        hub=revisions.commit_of(cache, recipe.model),
        versions=_versions(recipe.model),
        exporter=exported.exporter,
        control_flow=exported.control_flow,
        metadata=exported.metadata,
        bindings=lowered.bindings,
        profiles=with_largest_outputs(cache, pipeline.lowered, profiles),
        passes=lowered.passes,
        left_out=pipeline.left_out,
        repairs=pipeline.repairs,
        margin=pipeline.margin,
        precision=lowered.precision,
        slower_layers=pipeline.slower,
        arithmetic=lowered.arithmetic,
        accuracy=(*exported.accuracy, *lowered.accuracy, unbuilt),
        warnings=(
            *exported.warnings,
            *(lowered.precision.warnings if lowered.precision else ()),
            *map(str, pipeline.left_out),
            *_without_detections(lowered.accuracy[-1]),
        ),
    )
    return Result(manifest, files)


def _without_detections(check: StageCheck) -> Iterator[str]:
    if check.detections and not check.detections.expected:
        yield (
            "NO SAMPLE HAS A CLEAR DETECTION, so no box was compared; "
            "give the detector `data` in which it finds something"
        )


def of_plan(pipeline: Pipeline, trials: tuple[Trial, ...]) -> Result:
    """Return the manifest and the files of one part, with its plan and any tuning `trials`."""
    manifest, planned, context = of_graph(pipeline).manifest, pipeline.planned, pipeline.context
    plan = planned.files[PLAN].model_copy(update={"name": f"{manifest.name}.plan"})
    update = {
        "files": {"plan": plan} | manifest.files,
        "versions": manifest.versions | {context.target.module: planned.record.version},
        "gpu": context.gpu,
        "profiles": with_largest_outputs(context.cache, pipeline.lowered, planned.record.profiles),
        "padding": pipeline.buckets.padding,
        "bucket_cost": pipeline.buckets.cost(),
        "tuning": trials,
    }
    manifest = manifest.model_copy(update=update).with_engine_check(pipeline.engine_check)
    return Result(manifest, pipeline.runnable.files)


def joined(recipe: Recipe, model: ExportedModel, results: Mapping[str, Result]) -> Result:
    """Merge the manifests of the graphs of a `split` or `kv_cache` build into one manifest."""
    parts: dict[str, Manifest] = {}
    files: dict[str, Path] = {}
    for name, (manifest, own) in results.items():
        # A decoder's own samples are of no use without the calls before them.
        kept = {r: f for r, f in manifest.files.items() if (name, r) != (DECODER, "samples")}
        # A lone part keeps its own recipe, which holds what tuning or a retry has changed.
        built_from = manifest.recipe if len(results) == 1 else recipe.as_json()
        parts[name] = manifest.model_copy(update={"recipe": built_from, "files": kept})
        files |= {role if len(results) == 1 else f"{name}.{role}": own[role] for role in kept}
    last = parts[name]
    driver = {"interface": model.interface, "generation": model.generation}
    if len(parts) == 1:
        return Result(
            last.model_copy(update=driver | {"warnings": (*model.warnings, *last.warnings)}), files
        )
    shared = ("target", "recipe", "hub", "versions", "gpu", "exporter", "metadata")
    manifest = Manifest(
        **{field: getattr(last, field) for field in shared},
        name=recipe.name,
        files={
            f"{n}.{role}": file for n, part in parts.items() for role, file in part.files.items()
        },
        sources={path: sha for part in parts.values() for path, sha in part.sources.items()},
        bindings=model.interface,
        interface=model.interface,
        generation=model.generation,
        profiles=(),
        passes=(),
        arithmetic=lowest(*(part.arithmetic for part in parts.values())),
        accuracy=(*model.accuracy, BuildView(last).check("engine")),
        warnings=model.warnings,
        parts=parts,
    )
    return Result(manifest, files)


def _versions(model: Model) -> dict[str, str]:
    packages = ["onnx", "onnxsim", "onnx-graphsurgeon", "onnxruntime"]
    packages += [] if model.onnx else ["torch", "onnxscript"]
    packages += model.library.packages
    found = {d.name: d.version for name in packages for d in metadata.distributions(name=name)}
    return {"trtbuild": trtbuild.__version__, "python": platform.python_version()} | found
