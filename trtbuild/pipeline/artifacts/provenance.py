"""Records what a build was made from, and tells later whether any of that has changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic_core import to_jsonable_python

from trtbuild.cache.digests import Digests, of_value
from trtbuild.errors import Key, TrtbuildError
from trtbuild.pipeline.artifacts import sample_files
from trtbuild.pipeline.part import PartSettings
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.pipeline.stages.passes import PassSettings
from trtbuild.pipeline.stages.plan import TF32
from trtbuild.pipeline.stages.precision import GraphSettings
from trtbuild.recipe import Recipe, load_recipes, secrets
from trtbuild.recipe.checkouts import Move, files_of
from trtbuild.recipe.key_paths import value_at, with_value_at
from trtbuild.recipe.paths import keys_of_paths, named_paths, path_in, root_of
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.yaml.validation import dotted
from trtbuild.records.manifest import Manifest, SampleFiles
from trtbuild.records.migrations import folder_listings
from trtbuild.tracking import file_reads

_ANY_DEVICE = {"builder.device": 0}


def recorded(manifest: Manifest, recipe: Recipe, out: Path, digests: Digests) -> Manifest:
    """Return the manifest with hashes of the build's recipe files, model files and samples."""
    sets, samples = [], set[Path]()
    for key, data in sample_files.of_recipe(recipe).items():
        if listing := sample_files.listing(data):
            sets.append(_sample_set(key, data, listing, manifest.sources))
            samples.update(listing)
    named = {path for _, path in named_paths(recipe)}

    def is_listed(path: Path) -> bool:
        if path in samples or path == out.absolute():
            return False
        if named & {path, *path.parents}:  # A hidden file there, such as .DS_Store, is no source.
            return path in named or not path.name.startswith(".")
        # The files in the Hugging Face cache are left out, since the hub commit identifies them.
        return not any(part.startswith("models--") for part in path.parts)

    def with_sources(each: Manifest) -> Manifest:
        sources = {path: sha for path, sha in each.sources.items() if is_listed(Path(path))}
        parts = {name: with_sources(part) for name, part in each.parts.items()}
        return each.model_copy(update={"sources": sources, "parts": parts})

    own = {str(file): digest for file in files_of(recipe) if (digest := digests.of(file))}
    return with_sources(manifest).model_copy(update={"recipe_files": own, "samples": tuple(sets)})


@dataclass
class Changes:
    """Lists the input files of a build that differ from those it was made from."""

    changed: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """The files that are missing or unreadable here, so that a change cannot be detected."""

    def compare(self, path: Path, found: str | None, expected: str) -> None:
        if found is None:
            self.absent.append(str(path))
        elif found != expected:
            self.changed.append(str(path))


def changes_since(manifest: Manifest, digests: Digests, recipe: Recipe | None = None) -> Changes:
    """Return which of a build's input files have changed or gone missing since it was built.

    The manifest's paths must be absolute: see `locations.located`. If `recipe` is given, the files
    are looked up at that recipe's paths, which may be in another checkout. Otherwise they are
    looked up at the manifest's paths, and the recipe's YAML files are compared too.
    """
    changes = Changes()
    now = recipe or Recipe.model_validate(manifest.recipe)
    moved, move = _moved_paths(manifest, now), Move.between(manifest.recipe_files, now)

    def find(path: str) -> Path:
        for old, new in moved.items():
            if PureWindowsPath(path).is_relative_to(old):
                return new.joinpath(*PureWindowsPath(path).relative_to(old).parts)
        return move.find(path)

    for source, expected in manifest.sources.items():
        path = find(source)
        changes.compare(path, _digest_of(path, expected, digests), expected)
    sources = {dotted(key): data for key, data in sample_files.of_recipe(now).items()}
    for each in manifest.samples:
        path = find(each.path)
        changes.compare(path, _digest_of_set(each, sources.get(each.key), digests), each.sha256)
    if recipe is None and not _recipe_file_matches(manifest):
        for file, expected in manifest.recipe_files.items():
            changes.compare(Path(file), _digest_of(Path(file), expected, digests), expected)
    return changes


def has_the_graph_of(manifest: Manifest, recipe: Recipe) -> bool:
    """Return whether the recipe has the settings that the manifest's ONNX graph was made with.

    The `verify` section is ignored, and so are the settings that affect only the plan.
    """

    def settings(each: Recipe) -> Any:
        part = PartSettings.of(each)
        # A manifest's recipe states every default, so it cannot show whether `limit` was written.
        export = replace(ExportSettings.of(each), has_default_nms_limit=False)
        keys = [export.key, PassSettings.of(each, part), GraphSettings.of(each, part), part.repairs]
        return secrets.without_secrets(to_jsonable_python(keys))

    built = _built_recipe(manifest, recipe).model_copy(update={"verify": recipe.verify})
    return settings(built) == settings(_as_tuned(recipe, manifest))


def has_the_plan_of(manifest: Manifest, recipe: Recipe) -> bool:
    """Return whether `recipe` equals the manifest's recipe, apart from the `verify` section."""
    built, asked = (
        secrets.without_secrets(each.with_changes(_ANY_DEVICE).as_json(without=("verify",)))
        for each in (_built_recipe(manifest, recipe), _as_tuned(recipe, manifest))
    )
    return bool(built == asked)


def _as_tuned(recipe: Recipe, manifest: Manifest) -> Recipe:
    """Apply to the recipe what `--tune` or a retry changed, where the recipe still allows it."""
    chosen = dict(next((trial.settings for trial in manifest.tuning if trial.chosen), {}))
    if recipe.precision == Precision.FP32:
        chosen.pop("precision", None)
    if any(each.name == TF32 for each in manifest.left_out):
        chosen[TF32] = False
    if (skip := chosen.pop("passes.skip", None)) and set(recipe.passes.skip) <= set(skip):
        chosen["passes.skip"] = tuple(skip)
    if only := chosen.pop("passes.only", None):
        chosen["passes.only"] = {n: tuple(nodes) for n, nodes in only.items()} | recipe.passes.only
    return recipe.with_changes(chosen)


def _built_recipe(manifest: Manifest, recipe: Recipe) -> Recipe:
    """Return the manifest's recipe, with the paths of moved files updated from `recipe`."""
    built, asked = manifest.recipe, recipe.as_json()
    for key, _, _ in _moves(manifest, recipe):
        built = with_value_at(built, key, value_at(asked, key))
    if _has_the_root_of(manifest, recipe):
        built = built | {"model": built["model"] | {"root": asked["model"].get("root")}}
    return Recipe.model_validate(built)


def _has_the_root_of(manifest: Manifest, recipe: Recipe) -> bool:
    """Return whether the model was built in the recipe's `root`, written out or by default."""
    folders = (PureWindowsPath(file).parent.as_posix() for file in manifest.recipe_files)
    built = manifest.recipe["model"].get("root") or next(folders, None)
    return Move.between(manifest.recipe_files, recipe).same(built, str(root_of(recipe)))


def _moved_paths(manifest: Manifest, recipe: Recipe) -> dict[str, Path]:
    """Map old to new paths for the inputs that were moved since the build, longest path first."""
    moves = ((str(path_in(old)), path_in(new)) for _, old, new in _moves(manifest, recipe))
    return dict(sorted(moves, key=lambda each: -len(each[0])))


def _moves(manifest: Manifest, recipe: Recipe) -> Iterator[tuple[Key, str, str]]:
    """Yield the recipe key, old path and new path of each input that was moved since the build."""
    move, asked = Move.between(manifest.recipe_files, recipe), recipe.as_json()
    hashed = {*manifest.sources, *(each.path for each in manifest.samples)}
    for key in keys_of_paths(recipe):
        old, new = value_at(manifest.recipe, key), value_at(asked, key)
        if not isinstance(old, str):
            continue
        is_same_name = PureWindowsPath(old).name == PureWindowsPath(new).name
        if move.same(old, new) or (
            is_same_name and str(path_in(old)) in hashed and path_in(new).exists()
        ):
            yield key, old, new


def _recipe_file_matches(manifest: Manifest) -> bool:
    """Return whether the manifest's recipe file on disk still has the settings that were built.

    Unlike a comparison of hashes, this ignores edits to comments and layout.
    """
    if file := next(iter(manifest.recipe_files), None):
        with suppress(TrtbuildError):
            return any(has_the_plan_of(manifest, each) for each in load_recipes(file))
    return False


def _sample_set(
    key: Key, data: str | Media, listing: Sequence[Path], hashes: Mapping[str, str]
) -> SampleFiles:
    root = Path(str(data))
    read = {index: file for index, file in enumerate(listing) if str(file) in hashes}
    folders = {file.parent for file in read.values()} - {root, root.parent}
    return SampleFiles(
        key=dotted(key),
        path=str(root),
        files=len(listing),
        suffixes=Counter(file.suffix for file in read.values()),
        read=_as_runs(read),
        sha256=_set_digest(root, listing, [hashes[str(file)] for file in read.values()]),
        subfolders=tuple(sorted(each.relative_to(root).as_posix() for each in folders)),
    )


def _digest_of_set(stored: SampleFiles, data: str | Media | None, digests: Digests) -> str | None:
    if data is None or not (listing := sample_files.listing(data)):
        return None
    runs = (run.partition("-") for run in stored.read.split())
    read = (
        file for first, _, last in runs for file in listing[int(first) : int(last or first) + 1]
    )
    with suppress(PermissionError):
        return _set_digest(Path(str(data)), listing, [digests.of(file) for file in read])
    return None


def _set_digest(root: Path, listing: Sequence[Path], hashes: Sequence[str | None]) -> str:
    return of_value([[file.relative_to(root).as_posix() for file in listing], hashes])


def _as_runs(numbers: Collection[int]) -> str:
    """Format ascending numbers as ranges: 0, 1, 2, 3 and 7 become `0-3 7`."""
    runs = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs))
    return " ".join(str(first) if first == last else f"{first}-{last}" for first, last in ends)


def _digest_of(path: Path, expected: str, digests: Digests) -> str | None:
    with suppress(PermissionError):
        with file_reads.unrecorded():
            names = [entry.name for entry in path.iterdir()] if path.is_dir() else None
        if names is not None and expected in map(of_value, folder_listings(names)):
            return expected
        return digests.of(path)
    return None
