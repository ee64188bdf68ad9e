"""Implements `trtbuild package`, which lays out a built plan for Triton or DeepStream."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtbuild.api import started
from trtbuild.commands.packaging import deepstream as for_deepstream
from trtbuild.commands.packaging import triton as for_triton
from trtbuild.commands.packaging.labels import Labels
from trtbuild.commands.packaging.server_folder import BuildToPackage, Unservable, deliver
from trtbuild.pipeline.artifacts import stored
from trtbuild.recipe import Recipe
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest


def package(
    recipe: Recipe,
    out: Path,
    *,
    triton: Path | None,
    deepstream: Path | None,
    labels: Path | None,
    cache_dir: Path | None,
) -> dict[str, Any]:
    """Write a built plan and its config into the `triton` folder, the `deepstream` one, or both.

    Return the result as fields of an `Outcome`. Nothing is written if either of the requested
    servers cannot run the build.
    """
    with started(recipe, cache_dir) as context:
        _require_standalone_plan(recipe)
        build = stored.built(context, out)
        model = BuildToPackage(recipe, build, Labels.of(labels, build.manifest.metadata))
        asked = ((triton, for_triton.bundle), (deepstream, for_deepstream.bundle))
        bundles = [(folder, make(model)) for folder, make in asked if folder]
        for _, bundle in bundles:
            bundle.warnings[:0] = _warnings(build.manifest)
        packages = [deliver(b, model, folder, context.cache.digests) for folder, b in bundles]
    warnings = tuple(dict.fromkeys(text for each in packages for text in each.warnings))
    result = build.manifest.model_copy(update={"warnings": warnings})
    return {"result": result, "packages": tuple(packages)}


def _require_standalone_plan(recipe: Recipe) -> None:
    if recipe.has_parts:
        key = "kv_cache" if recipe.kv_cache else "split"
        raise Unservable(
            f"a build with `{key}` needs the loop in `Engine`, which a server config cannot run",
            fix="call `trtbuild.Engine` from your own server, or from Triton's Python backend",
            key=(key,),
        )
    if recipe.builder.strip_weights:
        raise Unservable(
            "this plan holds no weights, and Triton and DeepStream cannot refit it",
            fix="remove `builder.strip_weights`",
            key=("builder", "strip_weights"),
        )


def _warnings(manifest: Manifest) -> Iterator[str]:
    if manifest.target.startswith("rtx"):
        yield (
            "this is a TensorRT-RTX plan, and the server loads only mainline plans. Build with "
            "`target: tensorrt` in the server's own container, on its GPU, and package that"
        )
    if BuildView(manifest).check("engine").status != "passed":
        yield "the plan was not checked on a GPU; run `trtbuild verify` on the server's GPU"
