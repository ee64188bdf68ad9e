"""Lists how two builds differ in recipe, weights, package versions and precision.

The list is only for information, and never makes `trtbuild compare` fail.
"""

from __future__ import annotations

import hashlib
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.errors import listed
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.pipeline.artifacts.locations import shortened
from trtbuild.pipeline.artifacts.stored import Stored
from trtbuild.recipe import Recipe, secrets
from trtbuild.recipe.checkouts import Move
from trtbuild.records.build_comparison import Change
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest

_MIN_WEIGHT_ELEMENTS = 2  # A single number is a scalar constant, not a weight.


def between(old: Stored, new: Stored) -> Iterator[Change]:
    before, after = old.manifest, new.manifest
    recipes = [next(iter(each.recipe_files), "/") for each in (before, after)]
    move = Move(recipes[0], Path(recipes[1]))
    found: dict[Any, Iterator[str]] = {
        "recipe": _differing(_recipe_values(before), _recipe_values(after), move),
        "weights": _of_weights(old, new),
        "versions": _differing(_versions(before), _versions(after)),
        "precision": _differing(_precision_mix(before), _precision_mix(after)),
    }
    return (Change(of=kind, what=each) for kind, texts in found.items() for each in texts)


def _differing(
    old: Mapping[str, Any], new: Mapping[str, Any], move: Move | None = None
) -> Iterator[str]:
    def shown(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text = shortened(text, Path.cwd())
        return "none" if value is None else textwrap.shorten(text, 300, placeholder=" ...")

    for key in {**old, **new}:
        before_value, after_value = old.get(key), new.get(key)
        if not (move.same(before_value, after_value) if move else before_value == after_value):
            yield f"{key}: {shown(before_value)} to {shown(after_value)}"


def _recipe_values(manifest: Manifest) -> dict[str, Any]:
    """Return a build's recipe as a flat dict, with keys such as `builder.tf32`.

    A key that did not exist in the trtbuild version that made the build gets its default value.
    """

    def flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list) and any(isinstance(each, dict) for each in value):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            yield key, value
            return
        for name, inner in value.items():
            yield from flattened(inner, f"{key}.{name}" if key else name)

    return dict(
        flattened(secrets.without_secrets(Recipe.model_validate(manifest.recipe).as_json()), "")
    )


def _versions(manifest: Manifest) -> dict[str, Any]:
    gpu = manifest.gpu and manifest.gpu.name
    return {"target": manifest.target, **manifest.versions, "GPU": gpu}


def _precision_mix(manifest: Manifest) -> dict[str, str]:
    def of(part: Manifest) -> str:
        shares = part.precision.compute_share if part.precision else {}
        used = [f"{share:.0%} {name}" for name, share in shares.items() if share]
        return ", ".join(used) or f"100% {part.arithmetic}"

    parts = BuildView(manifest).named_parts or {"compute": manifest}
    return {name: of(part) for name, part in parts.items()}


def _of_weights(old: Stored, new: Stored) -> Iterator[str]:
    before, after = old.manifest, new.manifest
    known = set(before.sources.values())
    others = (path for path, sha in after.sources.items() if sha not in known)
    if names := list(dict.fromkeys(PureWindowsPath(path).name for path in others)):
        yield f"these source files changed: {listed(names)}"
    if before.hub and after.hub and before.hub != after.hub:
        yield f"built from {after.hub}, instead of {before.hub}"
    hashes = [[each.sha256 for each in build.samples] for build in (before, after)]
    if all(hashes) and hashes[0] != hashes[1]:
        yield "built with different samples"
    if before.arithmetic != after.arithmetic:  # A change of precision changes every weight.
        return
    yield from _of_values(_weights(old), _weights(new))


def _of_values(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    if before.keys() != after.keys():
        added = [name for digest, name in after.items() if digest not in before]
        removed = len(before.keys() - after.keys())
        yield (
            f"{len(added)} of {len(after)} weights are not in the old graph: {listed(added)}"
            if added
            else f"{removed} of the old graph's {len(before)} weights are gone"
        )


def _weights(build: Stored) -> dict[str, str]:
    """Map the content hash of each weight in the build's graphs to the weight's name."""
    graphs = (
        files.load(build.paths[p.files["onnx"].name]) for p in BuildView(build.manifest).parts
    )
    constants = (t for graph in graphs for t in walk.tensors(graph) if isinstance(t, gs.Constant))
    return {
        hashlib.sha256(each.values.tobytes()).hexdigest(): each.name
        for each in constants
        if each.values.size >= _MIN_WEIGHT_ELEMENTS
        and each.values.dtype not in (np.int32, np.int64, object)
    }
