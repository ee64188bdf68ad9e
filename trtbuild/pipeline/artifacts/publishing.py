"""Writes a build to its output folder, so that its files appear together and only on success."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from trtbuild import writing
from trtbuild.cache.digests import Digests
from trtbuild.errors import RecipeError
from trtbuild.pipeline.artifacts import locations, provenance, sample_files
from trtbuild.pipeline.artifacts.overwriting import ANOTHER_PLACE, files_read, files_written
from trtbuild.pipeline.context import BuildContext
from trtbuild.recipe import Recipe
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import File, Manifest
from trtbuild.tracking import file_reads
from trtbuild.writing import Copy, Protected


def manifest_path(out: Path, name: str) -> Path:
    return out / f"{name}.json"


def previous_manifest(out: Path, name: str) -> Manifest | None:
    with file_reads.unrecorded(), suppress(RecipeError):
        return Manifest.read(manifest_path(out, name))
    return None


def files_to_replace(recipe: Recipe, out: Path, *, plan: bool) -> list[Path]:
    """Return the files in `out` that a build would overwrite, but no earlier build has written."""
    previous = previous_manifest(out, recipe.name)
    own = {f"{recipe.name}.json", *(f.name for f in previous.files.values())} if previous else ()
    return [f for f in files_written(recipe, out, plan=plan) if f.name not in own and f.exists()]


def require_free(recipe: Recipe, out: Path, *, plan: bool) -> None:
    """Raise if the folder `out` is not writable, or if a build would overwrite its own inputs."""
    writing.require_writable(out, "the output folder", "choose another `--out`")
    written = files_written(recipe, out, plan=plan)
    is_foreign = bool(files_to_replace(recipe, out, plan=plan))
    writing.protect(partial(files_read, recipe, external_data=is_foreign))
    writing.require_replaceable(written, ANOTHER_PLACE)
    for key, data in sample_files.of_recipe(recipe).items():
        if sample_files.would_list(data, out / f"{recipe.name}.npz"):
            raise RecipeError(
                f"the output {out / recipe.name}.npz would be in the folder of samples, so the "
                "next build would mistake it for one of the samples",
                fix="choose an `--out` outside the folder of samples",
                key=key,
            )
    if plan and (timing_cache := recipe.builder.timing_cache):
        fix = "give `builder.timing_cache` a file of its own"
        if timing_cache.resolve() in map(Path.resolve, written):
            raise RecipeError(
                f"the timing cache {timing_cache} is an output of the build too, so one would "
                "overwrite the other",
                fix=fix,
            )
        writing.require_replaceable([timing_cache], fix)
        writing.require_writable(timing_cache.parent, "the timing cache's folder", fix)


def files_of_build(recipe: Recipe, out: Path) -> Iterator[Protected]:
    """Yield the files that a build of this recipe has written to `out`, or may write there."""
    previous = previous_manifest(out, recipe.name)
    paths = [*files_written(recipe, out, plan=True), out / f"{recipe.name}.onnx.data"]
    if previous:
        paths += [out / file.name for file in previous.files.values()]
    if recipe.builder.timing_cache:
        paths.append(recipe.builder.timing_cache)
    return (Protected(path, f"a file of the build `{recipe.name}`") for path in paths)


def as_stored(context: BuildContext, manifest: Manifest, out: Path) -> Manifest:
    """Return the manifest ready to save: with hashes of its input files, and nothing private.

    Secrets are redacted, and absolute paths are made relative to the output folder `out`.
    """
    recipe, cache = context.recipe, context.cache
    manifest = provenance.recorded(manifest, recipe, out, cache.digests)
    return locations.portable(manifest, recipe, out, cache.places)


def with_earlier_plan(manifest: Manifest, out: Path, digests: Digests) -> Manifest:
    """Return the manifest for `export` to write, so that a plan that is still valid stays listed.

    If `out` holds a plan that was built from the same recipe and the same ONNX graph, this is the
    earlier build's manifest. Otherwise it is `manifest`.
    """
    previous = previous_manifest(out, manifest.name)
    if (
        previous
        and previous.plans
        and (previous.recipe, previous.target) == (manifest.recipe, manifest.target)
        and manifest.files.items() <= previous.files.items()
        and all(_is_there(plan, out, digests) for plan in previous.plans)
    ):
        return _with_sources_of(manifest, previous)
    return manifest


def _with_sources_of(new: Manifest, previous: Manifest) -> Manifest:
    fields = {name: getattr(new, name) for name in ("recipe_files", "sources", "samples", "hub")}
    parts = {name: _with_sources_of(new.parts[name], part) for name, part in previous.parts.items()}
    return previous.model_copy(update={**fields, "parts": parts})


def publish(
    context: BuildContext, manifest: Manifest, files: Mapping[str, Path], out: Path
) -> Manifest:
    """Write a build's files to `out`, and remove the previous build's files that are now obsolete.

    The manifest is written last and holds each file's hash, so that a folder left half-written by a
    killed process is detected later.
    """
    final, digests = manifest_path(out, manifest.name), context.cache.digests
    permissions = partial(sample_files.permissions_of_copy, context.recipe)
    writing.require_replaceable((out / f.name for f in manifest.files.values()), ANOTHER_PLACE)
    with writing.lock(final):
        earlier = list(_obsolete(manifest, out, digests))
        if not manifest.plans:  # An export must not delete a plan that took an hour to build.
            plans = tuple(file for file in earlier if file.name.endswith(".plan"))
            manifest = manifest.model_copy(update={"earlier_plans": plans})
            names = {
                *(f"{part.name}.plan" for part in BuildView(manifest).parts),
                *(f.name for f in plans),
            }
            for name in sorted(name for name in names if (out / name).exists()):
                manifest = manifest.with_warning(f"{name} is left from another build")
        obsolete = [file.name for file in earlier if file not in manifest.earlier_plans]
        contents: dict[str, writing.Content] = {}
        for role, source in files.items():
            if role.endswith("samples"):  # Copy again, since the originals' permissions may change.
                contents[manifest.files[role].name] = Copy(source, permissions)
            elif not _is_there(manifest.files[role], out, digests):
                contents[manifest.files[role].name] = Copy(source)
        text = manifest.model_dump_json(indent=2)
        writing.publish(out, {**contents, final.name: text}, ANOTHER_PLACE, remove=obsolete)
        for file in manifest.files.values():
            if file.name in contents:
                digests.remember(out / file.name, file.sha256, file_reads.stamp(out / file.name))
    return manifest.model_copy(update={"removed": tuple(obsolete)})


def _obsolete(manifest: Manifest, out: Path, digests: Digests) -> Iterator[File]:
    """Yield the files of the previous build in `out` that the new `manifest` no longer lists.

    A file is spared if the user has edited it, or if the new build reads it as an input.
    """
    previous = previous_manifest(out, manifest.name)
    if previous is None or previous.name != manifest.name:
        return
    kept = {file.name for file in manifest.files.values()}
    for file in (*previous.files.values(), *previous.earlier_plans):
        is_its_own = file.name == Path(file.name).name and file.name.startswith(f"{manifest.name}.")
        if (
            is_its_own
            and file.name not in kept
            and _is_there(file, out, digests)
            and not writing.is_protected(out / file.name)
        ):
            yield file


def _is_there(file: File, out: Path, digests: Digests) -> bool:
    with file_reads.unrecorded(), suppress(PermissionError):  # Another user's file may be private.
        return digests.of(out / file.name) == file.sha256
    return False
