"""Removes absolute paths from a manifest before it is shipped, and restores them when it is read.

Paths are stored relative to the manifest. A relative path that climbs as far as / or /home would
still reveal the absolute path, so its folder is replaced by an opaque label, which only this user's
cache can resolve.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from trtbuild.cache.folder_labels import FolderLabels
from trtbuild.recipe import Recipe, secrets
from trtbuild.recipe.checkouts import files_of
from trtbuild.recipe.key_paths import value_at, with_value_at
from trtbuild.recipe.paths import keys_of_paths
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.records import with_texts_changed
from trtbuild.records.manifest import Manifest
from trtbuild.tracking import file_reads
from trtbuild.tracking.installed import library_folders

_START_OF_A_PATH = re.compile(r"(?<![\w.:/\\>~-])(/|[A-Za-z]:[\\/])(?=[^\s/\\])")
_END_OF_A_NAME = re.compile(r"[/\\\s:;,'\"`)\]]|\.(?!\w)|$")
_CHECKOUT_LEVELS = 2  # A recipe may lie this deep in its checkout, as configs/a/net.yaml does.
_LONGEST_PATH = 1024
_NAMES_ONLY = ("recipe", "bindings", "interface")


def portable(manifest: Manifest, recipe: Recipe, out: Path, places: FolderLabels) -> Manifest:
    """Return the manifest ready to be saved in the folder `out`: no secrets, no absolute paths."""
    keys = keys_of_paths(recipe)
    hidden = secrets.hidden_in(manifest.recipe)  # Tuning may have changed the recipe.
    whole = {"recipe_files": manifest.recipe_files, "samples": manifest.samples}

    def with_the_recipe(each: Manifest) -> Manifest:
        return each.model_copy(update={"recipe": hidden, "recipe_paths": keys, **whole})

    parts = {name: with_the_recipe(part) for name, part in manifest.parts.items()}
    manifest = with_the_recipe(manifest).model_copy(update={"parts": parts})
    paths: set[str] = set()

    def collect(path: str) -> str:
        paths.add(path)
        return path

    _with_paths_changed(manifest, collect)
    base = next((file.parent for file in files_of(recipe)), Path.cwd())
    with file_reads.unrecorded():
        stored = _stored_forms(paths, _absolute(out), base, places)
    manifest = _with_paths_changed(manifest, stored.__getitem__)
    return with_texts_changed(
        manifest, lambda text: secrets.hidden(shortened(text, base)), skip=_NAMES_ONLY
    )


def located(manifest: Manifest, folder: Path, places: FolderLabels) -> Manifest:
    """Return a manifest that was read from `folder`, with its stored paths made absolute again."""

    def find(path: str) -> str:
        if PureWindowsPath(path).root:  # An absolute path needs no resolving.
            return path
        label, _, rest = path.partition("/")
        with file_reads.unrecorded():
            place = places.find(label)
        return str(_absolute(place / rest if place else folder / path))

    return _with_paths_changed(manifest, find)


def recipe_in(manifest: Manifest, folder: Path, places: FolderLabels) -> dict[str, Any]:
    """Return the recipe that a manifest stores, with absolute paths, ready to be used again.

    The placeholder for a redacted Hugging Face token is dropped, so that HF_TOKEN applies.
    """
    manifest = located(manifest, folder, places)
    recipe = copy.deepcopy(manifest.recipe)
    model = recipe.get("model", {})
    is_from_the_hub = "torch" not in model
    runs_in_recipe_folder = model.get("replace") and "program" not in model
    if is_reference(str(model.get("torch"))) or runs_in_recipe_folder:
        # By default the model loads in the folder of the YAML file, not that of the manifest.
        file = next(map(Path, manifest.recipe_files), None)
        if file and file.parent.is_dir():
            model.setdefault("root", str(file.parent))
    for *section, name in secrets.placeholder_keys(recipe):
        is_hubs = name in ("token", "use_auth_token") and section[-1] == "args"
        if is_hubs and (is_from_the_hub or section[0] != "model"):
            del value_at(recipe, tuple(section))[name]
    return recipe


def shortened(text: str, base: Path) -> str:
    """Replace each absolute path in a message by a relative path or a bare file name.

    ONNX node names look like paths too, so only paths that exist on this machine are replaced.
    """
    pieces, done = [], 0
    for start in _START_OF_A_PATH.finditer(text):
        if start.start() >= done and (path := _existing_path(text, start.start())):
            pieces += [text[done : start.start()], _short_form(Path(path), base)]
            done = start.start() + len(path)
    return "".join([*pieces, text[done:]])


def _existing_path(text: str, start: int) -> str | None:
    longest = None
    for end in _END_OF_A_NAME.finditer(text, start + 2, start + _LONGEST_PATH):
        candidate = text[start : end.start()]
        if file_reads.stamp(candidate):
            longest = candidate if len(Path(candidate).parts) > 2 else None
        elif end[0] in ("/", "\\"):
            break
    return longest


def _short_form(path: Path, base: Path) -> str:
    for folder in (*library_folders()[1:], base):
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
    return "~" if path == _home() else path.name


def _stored_forms(
    texts: Collection[str], out: Path, base: Path, places: FolderLabels
) -> dict[str, str]:
    """Map each absolute path in `texts` to the string that the manifest stores in its place.

    That string is relative to the output folder `out` or, for a distant path, starts with an opaque
    folder label. `base` is the recipe's folder.
    """
    paths = {text: Path(text) for text in texts}
    too_high = {*_home().parents, Path(out.anchor)}
    near = {out, *out.parents} - too_high
    stored = {
        text: Path(os.path.relpath(path, out)).as_posix()
        for text, path in paths.items()
        if near & {path, *path.parents}
    }
    far = {path for text, path in paths.items() if text not in stored}
    # Files in the recipe's checkout keep their layout, so that another checkout can be matched.
    checkout = {base, *base.parents[:_CHECKOUT_LEVELS]} - too_high
    together = [path.parent for path in far if checkout & set(path.parents)]
    root = Path(os.path.commonpath(together)) if together else None
    for text in paths.keys() - stored.keys():
        path = paths[text]
        if root and root in path.parents:
            folder = root
        else:
            folder = next((each for each in reversed(path.parents) if each in far), path).parent
        stored[text] = str(PurePosixPath(places.label(folder), *path.relative_to(folder).parts))
    return stored


def _with_paths_changed(manifest: Manifest, change: Callable[[str], str]) -> Manifest:
    recipe = manifest.recipe
    for key in manifest.recipe_paths:
        text = value_at(recipe, key)
        if isinstance(text, str):
            file, colon, name = text.rpartition(":") if is_reference(text) else (text, "", "")
            recipe = with_value_at(recipe, key, f"{change(file)}{colon}{name}")
    samples = (each.model_copy(update={"path": change(each.path)}) for each in manifest.samples)
    changed = {
        "recipe": recipe,
        "recipe_files": {change(path): sha for path, sha in manifest.recipe_files.items()},
        "sources": {change(path): sha for path, sha in manifest.sources.items()},
        "samples": tuple(samples),
        "parts": {name: _with_paths_changed(part, change) for name, part in manifest.parts.items()},
    }
    return manifest.model_copy(update=changed)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (Path.resolve would follow links.)


def _home() -> Path:
    return _absolute(Path(os.path.expanduser("~")))  # noqa: PTH111 (it never raises)
