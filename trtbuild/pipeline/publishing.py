"""The output folder: a build's files appear together, and only on success."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from trtbuild.cache.digests import Digests, of_value
from trtbuild.errors import RecipeError
from trtbuild.pipeline.overwriting import (
    ANOTHER_PLACE,
    Read,
    files_read,
    files_written,
    refuse_overwriting,
)
from trtbuild.recipe import Recipe, reads
from trtbuild.records.manifest import Manifest


def manifest_path(out: Path, name: str) -> Path:
    return out / f"{name}.json"


def previous_manifest(out: Path, name: str) -> Manifest | None:
    with suppress(RecipeError):
        return Manifest.read(manifest_path(out, name))
    return None


def files_to_replace(recipe: Recipe, out: Path, *, plan: bool) -> list[Path]:
    """The existing files that a build would replace, but for those of its own earlier run."""
    previous = previous_manifest(out, recipe.name)
    own = {f"{recipe.name}.json", *(f.name for f in previous.files.values())} if previous else ()
    return [f for f in files_written(recipe, out, plan=plan) if f.name not in own and f.exists()]


def require_free(recipe: Recipe, out: Path, *, plan: bool) -> None:
    """Refuse, before any work, to write over a file that the recipe reads."""
    written = files_written(recipe, out, plan=plan)
    is_foreign = bool(files_to_replace(recipe, out, plan=plan))
    refuse_overwriting(written, files_read(recipe, external_data=is_foreign), ANOTHER_PLACE)
    if plan and (timing_cache := recipe.builder.timing_cache):
        outputs = (Read(file, "an output of the build") for file in written)
        others = [*files_read(recipe, external_data=False), *outputs]
        refuse_overwriting([timing_cache], others, "give `builder.timing_cache` a file of its own")


def sources_of(paths: Iterable[str]) -> list[Read]:
    """What only loading the model shows to be read, such as a file that its code opens."""
    return [Read(Path(path), "one of the model's own files") for path in paths]


def publish(manifest: Manifest, files: Mapping[str, Path], out: Path, digests: Digests) -> None:
    """Copy everything under other names first, then rename, the manifest last.

    The manifest holds each file's hash, so a kill between two renames does not go unnoticed.
    """
    out.mkdir(parents=True, exist_ok=True)
    final = manifest_path(out, manifest.name)
    written = [final, *(out / file.name for file in manifest.files.values())]
    refuse_overwriting(written, sources_of(manifest.sources), ANOTHER_PLACE)
    drafts = out / f".{manifest.name}.partial"
    with FileLock(Path(tempfile.gettempdir(), f"trtbuild-{of_value(final.resolve())[:16]}.lock")):
        shutil.rmtree(drafts, ignore_errors=True)  # left by a killed build
        drafts.mkdir()
        try:
            changed = {
                role: file
                for role, file in manifest.files.items()
                if role in files and digests.of(out / file.name) != file.sha256
            }
            for role, file in changed.items():
                shutil.copyfile(files[role], drafts / file.name)
            (drafts / final.name).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
            _swap_in([*(file.name for file in changed.values()), final.name], drafts, out)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
        for file in changed.values():
            digests.remember(out / file.name, file.sha256, reads.stamp(out / file.name))


def _swap_in(names: Sequence[str], drafts: Path, out: Path) -> None:
    """An interrupt, or a file that Windows has locked, puts the earlier files back."""
    earlier = drafts / ".earlier"
    earlier.mkdir()
    for name in names:
        with suppress(OSError):  # there is none, or the file system has no links
            (earlier / name).hardlink_to(out / name)
    try:
        for name in names:
            (drafts / name).replace(out / name)
    except BaseException:
        for kept in earlier.iterdir():
            if not (drafts / kept.name).exists():
                kept.replace(out / kept.name)
        raise
