"""Predicts the files that a build reads and writes, so that it never overwrites its own inputs.

This lets a clash be refused before any work. `trtbuild.writing` checks again at each write, against
the files that were really read.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trtbuild.errors import TrtbuildError
from trtbuild.pipeline.artifacts import sample_files
from trtbuild.recipe import Recipe
from trtbuild.recipe.checkouts import files_of
from trtbuild.recipe.paths import argument_paths, named_paths
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import RANDOM
from trtbuild.recipe.yaml.validation import dotted
from trtbuild.records.generation import DECODER, ENCODER
from trtbuild.records.stages import SPLIT_PARTS
from trtbuild.writing import Protected

ANOTHER_PLACE = "choose another `--out` or `name`"


def files_written(recipe: Recipe, out: Path, *, plan: bool) -> list[Path]:
    """Return the files that an export or a build may write, except for ONNX external data."""
    suffixes = ["onnx"]
    if recipe.data not in (None, RANDOM) or recipe.has_parts:
        suffixes.append("npz")
    if recipe.precision in (Precision.INT8, Precision.FP8):
        suffixes.append("ranges")
    if plan:
        suffixes.append("plan")
    if recipe.split:
        stems = [f"{recipe.name}.{part}" for part in SPLIT_PARTS[: len(recipe.split) + 1]]
    elif recipe.kv_cache:
        stems = [recipe.name, f"{recipe.name}.{ENCODER}", f"{recipe.name}.{DECODER}"]
    else:
        stems = [recipe.name]
    names = [f"{recipe.name}.json", *(f"{stem}.{each}" for stem in stems for each in suffixes)]
    if recipe.split:
        names.append(f"{recipe.name}.npz")
    return [out / name for name in names]


def files_read(recipe: Recipe, *, external_data: bool = True) -> Iterator[Protected]:
    """Yield the recipe's input files that are known without loading the model.

    With `external_data=False`, skip an ONNX model's external weight files, which are slow to list.
    """
    yield from (Protected(file, "a recipe") for file in files_of(recipe))
    for key, path in (*named_paths(recipe), *argument_paths(recipe)):
        yield Protected(path, f"`{dotted(key)}` of `{recipe.name}`", key)
    for key, data in sample_files.of_recipe(recipe).items():
        role = f"part of `{dotted(key)}` of `{recipe.name}`"
        yield from (Protected(file, role, key) for file in sample_files.listing(data))
    if (checkpoint := recipe.model.checkpoint) and Path(checkpoint).is_absolute():
        role = f"part of the model of `{recipe.name}`"
        yield from (Protected(file, role, ("model",)) for file in Path(checkpoint).glob("*"))
    if recipe.model.onnx and external_data:
        yield from weights_beside(recipe.model.onnx)


def weights_beside(model: Path) -> Iterator[Protected]:
    from trtbuild.graph.io.outline import read_outline

    with suppress(TrtbuildError):  # The export reports a damaged file later.
        for name in read_outline(model).external_files:
            yield Protected(model.parent / name, f"the external data of {model}", ("model", "onnx"))
