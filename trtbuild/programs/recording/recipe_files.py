"""Writes recorded recipes and their samples, and widens those that an earlier recording wrote."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild import writing
from trtbuild.data import Arrays, npy_files
from trtbuild.errors import RecipeError
from trtbuild.profiles.optimization import corner
from trtbuild.programs.recording import samples
from trtbuild.programs.recording.dimensions import Dimensions
from trtbuild.programs.recording.samples import Reservoir, SampleFile
from trtbuild.programs.recording.variants import Variant
from trtbuild.programs.shapes import Declared, sizes_of
from trtbuild.recipe import Recipe, load_recipes, secrets
from trtbuild.recipe.dim_expressions import size_at
from trtbuild.recipe.paths import program_of
from trtbuild.recipe.schema.program import ModuleName
from trtbuild.recipe.yaml.draft import Draft
from trtbuild.tracking import file_reads
from trtbuild.tracking.program import Program

FIX = "choose another folder with -o"
_HEADER = "# Written by `trtbuild record`, which widens it until you edit it (checksum {:08x})."
_SAMPLE_NAME = re.compile(r"[0-9a-f]{12}\.npz")
_OWNER_ONLY = 0o600  # Nothing is known about who may see the program's data.


@dataclass(frozen=True)
class EarlierRecipe:
    """A recipe for the same program that was in the folder before this recording."""

    path: Path
    recipe: Recipe

    @property
    def is_edited(self) -> bool:
        with file_reads.unrecorded():
            header, *lines = self.path.read_text("utf-8-sig", errors="replace").splitlines()
        return header.rstrip() != _header(lines)

    def describes(self, name: ModuleName, variant: Variant) -> bool:
        inputs = self.recipe.inputs
        constants = {key: each.value for key, each in inputs.items() if each.is_constant}
        ranks = dict(zip(variant.dtypes, map(len, next(iter(variant.seen))), strict=True))
        return (
            self.recipe.model.module == str(name)
            and constants == variant.constants
            and {key: len(shape) for key, shape in self._declared.items()} == ranks
            and all((inputs[key].dtype or "float32") == d for key, d in variant.dtypes.items())
        )

    def uncovered(self, variant: Variant) -> RecipeError | None:
        """Return the error for the largest recorded call that the recipe does not cover, if any."""
        for shapes in sorted(variant.seen, reverse=True):
            try:
                named = dict(zip(variant.dtypes, shapes, strict=True))
                sizes_of(self._declared, self.recipe.profiles, named)
            except RecipeError as error:
                return error
        return None

    def merged_into(self, variant: Variant) -> Variant:
        """Return a copy of `variant` that also has this recipe's shapes and samples."""
        seen, kept = Counter(variant.seen), Reservoir[Callable[[], Arrays]]()
        for profile in self.recipe.profiles or [{}]:
            for sizes in (corner(profile, which) for which in ("min", "opt", "max")):
                shapes = (self._declared[name] for name in variant.dtypes)
                seen.setdefault(tuple(tuple(size_at(s or 0, sizes) for s in e) for e in shapes), 0)
        earlier: list[Callable[[], Arrays]]
        earlier = [partial(_read_unrecorded, file) for file in _sample_files(self.path)]
        for read in (*earlier, *variant.samples):
            with suppress(*npy_files.UNREADABLE, KeyError):  # A damaged sample is replaced.
                arrays = read()
                shapes_by_name = {name: arrays[name].shape for name in variant.dtypes}
                seen.setdefault(tuple(shapes_by_name.values()), 0)
                scores = dict(samples.scores_of(shapes_by_name, _magnitudes(arrays)))
                kept.offer(scores, sum(a.nbytes for a in arrays.values()), lambda r=read: r)  # type: ignore[misc]
        return replace(variant, seen=seen, samples=kept.kept())

    @property
    def _declared(self) -> Declared:
        inputs = self.recipe.inputs.items()
        return {name: each.shape or () for name, each in inputs if not each.is_constant}


class RecipeFolder:
    """The folder that holds the recipes of one program, and perhaps other files."""

    def __init__(self, folder: Path, program: Program, scratch: Path) -> None:
        self._folder, self._program, self._scratch = folder, program, scratch
        self._earlier: list[EarlierRecipe] = []
        with file_reads.unrecorded():
            for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
                with suppress(RecipeError):  # Other YAML files may lie there too.
                    recipe = load_recipes(path)[0]
                    if (other := program_of(recipe)) and other.has_the_code_of(program):
                        self._earlier.append(EarlierRecipe(path, recipe))

    def earlier(self, name: ModuleName, variant: Variant) -> EarlierRecipe | None:
        return next((each for each in self._earlier if each.describes(name, variant)), None)

    def new_path(self, name: ModuleName) -> Path:
        stem = re.sub(r"[^\w-]+", "-", str(name))[:100]
        with file_reads.unrecorded():
            taken = {each.stem.casefold() for each in self._folder.glob("*")}
        stems = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        return self._folder / f"{next(s for s in stems if s.casefold() not in taken)}.yaml"

    def write(self, path: Path, name: ModuleName, variant: Variant, dimensions: Dimensions) -> None:
        """Write a recipe and its samples, all or nothing, and remove samples that were dropped."""
        data, staged = path.with_suffix(".samples").name, {}
        for read in variant.samples:
            arrays = read()
            staged[f"{data}/{samples.name_for(arrays)}"] = SampleFile(self._scratch, arrays)
        files: dict[str, writing.Content] = {
            file: writing.Copy(each.path, lambda _: _OWNER_ONLY) for file, each in staged.items()
        }
        keys = {"model": self._model(name), "data": data, "precision": "fp16"}
        draft = Draft(keys | variant.recipe_keys(dimensions), _comments(variant, dimensions))
        files[path.name] = f"{_header(draft.text().splitlines())}\n{draft.text()}"
        dropped = [n for each in _sample_files(path) if (n := f"{data}/{each.name}") not in files]
        with writing.lock(path):
            writing.publish(self._folder, files, FIX, remove=dropped)

    def _model(self, name: ModuleName) -> dict[str, Any]:
        program, words = self._program, secrets.hidden_in_command(self._program.words)
        if program.script:
            words[0] = self._relative(program.script)
        model: dict[str, Any] = {"program": words, "module": str(name)}
        if not program.script or program.script.parent != program.folder:
            model["root"] = self._relative(program.folder)
        return model

    def _relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._folder)).as_posix()


def _comments(variant: Variant, dimensions: Dimensions) -> dict[str, str]:
    guesses = [f"Guess: {each}." for each in dimensions.guesses]
    guesses += [f"Guess: `{name}` is an input, since its value varies." for name in variant.numbers]
    is_dynamic = any(span.min < span.max for span in dimensions.profile.values())
    return {
        "inputs": "\n".join(guesses),
        "profiles": "Guess: no call goes past the sizes that were seen. The commonest is opt."
        if is_dynamic
        else "Guess: every call has the one shape that was seen.",
        "precision": "Guess: fp16 is accurate enough. The build checks that.",
    }


def _header(lines: list[str]) -> str:
    """Return a recipe's first line, which has a checksum of its other lines."""
    return _HEADER.format(zlib.crc32("\n".join(map(str.rstrip, lines)).strip().encode()))


def _sample_files(recipe: Path) -> list[Path]:
    """Return the samples that were recorded for a recipe, and not any that the user has added."""
    with file_reads.unrecorded():
        files = sorted(recipe.with_suffix(".samples").glob("*"))
    return [each for each in files if _SAMPLE_NAME.fullmatch(each.name)]


def _read_unrecorded(path: Path) -> Arrays:
    """Read an earlier sample without protecting its file, which this command may replace."""
    with file_reads.unrecorded():
        return samples.read(path)


def _magnitudes(arrays: Arrays) -> dict[str, float]:
    """Return the largest finite magnitude in each array of floats."""
    finite = {name: a[np.isfinite(a)] for name, a in arrays.items() if a.dtype.kind == "f"}
    return {name: float(np.abs(values).max(initial=0)) for name, values in finite.items()}
