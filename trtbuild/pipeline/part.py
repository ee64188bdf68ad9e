"""Takes each part through the usual stages, and joins the results under one manifest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trtbuild.cache.store import Entry
from trtbuild.errors import AccuracyError, RecipeError, TrtbuildError
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.parts import cached
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.accuracy import RANDOM
from trtbuild.recipe.settings import DividingSettings
from trtbuild.records.accuracy import COARSEST_LAST
from trtbuild.records.generation import CACHE, DECODER
from trtbuild.records.manifest import Manifest
from trtbuild.records.stages import SAMPLES, SOURCE_GRAPH, Divided, Exported

Built = tuple[Manifest, Mapping[str, Path]]
"""With its files, by their role."""
_SHARES = (1, 0.5, 0.25, 0.1)


def assembled(
    pipeline: Pipeline, lower: Callable[[Pipeline], Built], make: Callable[[Pipeline], Built]
) -> Built:
    """No plan is made before the graphs pass together. Until then, each gets a tighter limit."""
    recipe, divided = pipeline.recipe, _divided(pipeline)
    may_search = recipe.precision != "fp32" and recipe.verify.max_trials
    for share in _SHARES if may_search else ():
        pipeline = replace(pipeline, recipe=recipe.with_error_share(share))
        try:
            _checked(pipeline, divided, lower)
            break
        except AccuracyError as error:
            if getattr(error, "stage", None) != "whole" or share == _SHARES[-1]:
                raise
    return _checked(pipeline, divided, make)


def _checked(
    pipeline: Pipeline, divided: Entry[Divided], make: Callable[[Pipeline], Built]
) -> Built:
    recipe, cache, built = pipeline.recipe, pipeline.cache, {}
    for name, part in parts_of(pipeline, divided).items():
        try:
            built[name] = make(part)
        except TrtbuildError as error:
            if part.recipe.name != recipe.name:
                error.what = f"in the part `{name}`, {error.what}"
            raise
    calls = cached.calls(cache, divided, f"{recipe.name}.npz")
    manifest, files = _joined(recipe, divided, built)
    (file,) = calls.files.values()
    manifest = manifest.model_copy(update={"files": manifest.files | {"samples": file}})
    files = {**files, "samples": calls.folder / file.name}
    paths = {manifest.files[role].name: path for role, path in files.items()}
    whole, engine = cached.check_together(
        cache, recipe, divided, manifest, paths, pipeline.gpu if manifest.plans else None
    )
    *earlier, own = manifest.accuracy
    manifest = manifest.model_copy(update={"accuracy": (*earlier, whole, engine or own)})
    return manifest, files


def parts_of(pipeline: Pipeline, divided: Entry[Divided] | None = None) -> dict[str, Pipeline]:
    divided, parts = divided or _divided(pipeline), {}
    unmatched = dict(pipeline.recipe.keep)
    for name, part in divided.record.parts.items():
        own = {
            n.removeprefix(f"{name}/"): f
            for n, f in divided.files.items()
            if n.startswith(f"{name}/")
        }
        exported = Entry(divided.folder / name, part.exported, own, divided.sources)
        keep = _kept_in(exported, pipeline.recipe.keep)
        unmatched = {pattern: each for pattern, each in unmatched.items() if pattern not in keep}
        is_last = name == list(divided.record.parts)[-1]
        recipe = _recipe_of(pipeline.recipe, name, divided, keep | unmatched if is_last else keep)
        parts[name] = replace(pipeline, recipe=recipe)
        parts[name].exported = exported
    return parts


def _divided(pipeline: Pipeline) -> Entry[Divided]:
    recipe = pipeline.recipe
    if recipe.is_quantized and recipe.data is None:
        raise RecipeError(
            f"{recipe.precision} needs samples to calibrate on",
            fix="name some with `data`; write `data: random` for a plan that is only timed",
            key=("precision",),
        )
    return cached.divide(pipeline.cache, DividingSettings.of(pipeline.pinned))


def _recipe_of(recipe: Recipe, name: str, divided: Entry[Divided], keep: dict[str, str]) -> Recipe:
    part, is_alone = divided.record.parts[name], len(divided.record.parts) == 1
    calibration, data = recipe.calibration, recipe.data
    if part.has_samples:
        rounding = "nearest" if data in (None, RANDOM) else calibration.rounding
        sizes = {n: size for n, size in calibration.profile.items() if n in part.profiles[0]}
        calibration = calibration.model_copy(
            update={"data": None, "rounding": rounding, "profile": sizes}
        )
        data = str(divided.folder / name / SAMPLES)
    return recipe.model_copy(
        update={
            "name": recipe.name if is_alone else f"{recipe.name}.{name}",
            "profiles": part.profiles,
            "data": data,
            "calibration": calibration,
            "keep": keep,
            "bindings": _bindings_of(recipe, name, divided.record),
        }
    )


def _bindings_of(recipe: Recipe, name: str, divided: Divided) -> dict[str, str]:
    """Keys and values are kept in 16 bits. What passes between parts keeps its dtype."""
    inputs = {spec.name for spec in divided.parts[name].exported.inputs}
    public = {spec.name for spec in (*divided.bindings.inputs, *divided.bindings.outputs)}
    is_last = name == list(divided.parts)[-1]
    own = inputs | ({spec.name for spec in divided.bindings.outputs} if is_last else set())
    bindings: dict[str, str] = {
        key: dtype for key, dtype in recipe.bindings.items() if key in own or key not in public
    }
    if divided.generation and recipe.precision != "fp32":
        dtype = "bfloat16" if recipe.precision == "bf16" else "float16"
        bindings = (
            dict.fromkeys(_keys_and_values(divided, with_caches=name == DECODER), dtype) | bindings
        )
    return bindings


def _keys_and_values(divided: Divided, *, with_caches: bool) -> Iterator[str]:
    for spec in divided.parts[DECODER].exported.inputs:
        if spec.kind == CACHE and with_caches:
            yield from (spec.name, spec.fed_by or "")
        elif spec.kind != CACHE and "float" in spec.dtype:
            yield spec.name


def _kept_in(exported: Entry[Exported], keep: Mapping[str, str]) -> dict[str, str]:
    if not keep:
        return {}
    from trtbuild.graph.io import files
    from trtbuild.precision.rewrite.policy import matching

    graph, found = files.load(exported.folder / SOURCE_GRAPH), {}
    for pattern, precision in keep.items():
        with suppress(RecipeError):
            matching(graph, pattern, exported.record.origins)
            found[pattern] = precision
    return found


def _joined(recipe: Recipe, divided: Entry[Divided], built: Mapping[str, Built]) -> Built:
    """A decoder's own samples are of no use without the calls before them, so they are left out."""
    record, parts = divided.record, {}
    files: dict[str, Path] = {}
    for name, (manifest, own) in built.items():
        roles = [role for role in manifest.files if not (name == DECODER and role == "samples")]
        parts[name] = manifest.model_copy(
            update={"recipe": recipe.as_json(), "files": {r: manifest.files[r] for r in roles}}
        )
        files |= {role if len(built) == 1 else f"{name}.{role}": own[role] for role in roles}
    last = list(parts.values())[-1]
    whole = {"interface": record.bindings, "generation": record.generation}
    if len(parts) == 1:
        return last.model_copy(
            update=whole | {"warnings": (*record.warnings, *last.warnings)}
        ), files
    joined = {
        "name": recipe.name,
        "files": {
            f"{name}.{role}": f for name, each in parts.items() for role, f in each.files.items()
        },
        "sources": {path: sha for each in parts.values() for path, sha in each.sources.items()},
        "bindings": record.bindings,
        "profiles": (),
        "passes": (),
        "left_out": (),
        "precision": None,
        "latency": (),
        "tuning": (),
        "arithmetic": max((each.arithmetic for each in parts.values()), key=COARSEST_LAST.index),
        "accuracy": (*record.accuracy, last.accuracy[-1]),
        "warnings": record.warnings,
        "parts": parts,
    }
    return last.model_copy(update=whole | joined), files
