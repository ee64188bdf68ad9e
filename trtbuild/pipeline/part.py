"""Defines a part of a build: one ONNX graph, and the plan that is built from it.

Most builds have one part. `split` and `kv_cache` can give several, each with its own profiles,
samples and binding dtypes in place of the recipe's.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trtbuild.cache.store import Entry
from trtbuild.errors import RecipeError
from trtbuild.recipe import Recipe
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import RANDOM, Calibration
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.generation import CACHE, DECODER
from trtbuild.records.stages import SAMPLES, SOURCE_GRAPH, Exported, ExportedModel


@dataclass(frozen=True)
class PartSettings:
    """The recipe settings that can differ between the graphs of a `split` or `kv_cache` build."""

    stem: str
    """The name of the part's files: NAME, or NAME.PART where there are several."""
    profiles: tuple[Profile, ...]
    data: str | Media | None
    calibration: Calibration
    keep: Mapping[str, Precision]
    bindings: Mapping[str, str]
    repairs: Mapping[str, RepairForm]

    @staticmethod
    def of(recipe: Recipe) -> PartSettings:
        return PartSettings(
            recipe.name,
            recipe.profiles,
            recipe.data,
            recipe.calibration,
            recipe.keep,
            recipe.bindings,
            recipe.repairs,
        )


@dataclass(frozen=True)
class Part:
    name: str
    settings: PartSettings
    exported: Entry[Exported]


def parts_of(recipe: Recipe, model: Entry[ExportedModel]) -> list[Part]:
    """Return each graph of an exported model with its settings, in the order in which they run."""
    parts, unmatched = [], dict(recipe.keep)
    for index, (name, record) in enumerate(model.record.parts.items(), 1):
        inside = {n: file for n, file in model.files.items() if Path(n).is_relative_to(name)}
        exported = Entry(model.folder / name, record.exported, inside, model.sources)
        keep = _matched_in(exported, recipe.keep) if len(model.record.parts) > 1 else {}
        unmatched = {pattern: each for pattern, each in unmatched.items() if pattern not in keep}
        is_last = index == len(model.record.parts)
        settings = replace(
            PartSettings.of(recipe),
            stem=recipe.name if len(model.record.parts) == 1 else f"{recipe.name}.{name}",
            profiles=record.profiles,
            # The last part gets the patterns that match nowhere, and so reports them.
            keep=keep | unmatched if is_last else keep,
            bindings=_bindings(recipe, name, model.record, is_last=is_last),
            repairs=_repairs(recipe, name, model.record),
        )
        if record.has_samples:
            settings = _with_own_samples(settings, exported.folder / SAMPLES)
        parts.append(Part(name, settings, exported))
    return parts


def _with_own_samples(settings: PartSettings, folder: Path) -> PartSettings:
    """Return settings in which one graph of a split model takes its samples from `folder`.

    The export saved that graph's inputs there while it ran the whole model.
    """
    asked, has_data = settings.calibration, settings.data not in (None, RANDOM)
    sizes = {name: size for name, size in asked.profile.items() if name in settings.profiles[0]}
    update = {"data": None, "profile": sizes, "rounding": asked.rounding if has_data else "nearest"}
    return replace(settings, data=str(folder), calibration=asked.model_copy(update=update))


def _bindings(recipe: Recipe, name: str, model: ExportedModel, *, is_last: bool) -> dict[str, str]:
    """Return the dtypes to give the inputs and outputs of the model's graph called `name`.

    These are the recipe's `bindings` for that graph. In a `kv_cache` build below fp32, the KV cache
    and the decoder's other float inputs default to 16 bits.
    """
    if model.interface is None:
        return dict(recipe.bindings)
    own = {spec.name for spec in model.parts[name].exported.inputs}
    if is_last:
        own |= {spec.name for spec in model.interface.outputs}
    others = {spec.name for spec in (*model.interface.inputs, *model.interface.outputs)} - own
    asked = {key: str(dtype) for key, dtype in recipe.bindings.items() if key not in others}
    if model.generation is None or recipe.precision == Precision.FP32:
        return asked
    narrow = []
    for spec in model.parts[DECODER].exported.inputs:
        if spec.kind == CACHE and name == DECODER:
            narrow += [spec.name, spec.fed_by or ""]
        elif spec.kind != CACHE and "float" in spec.dtype:
            narrow.append(spec.name)
    return (
        dict.fromkeys(narrow, "bfloat16" if recipe.precision == Precision.BF16 else "float16")
        | asked
    )


def _repairs(recipe: Recipe, name: str, model: ExportedModel) -> dict[str, RepairForm]:
    """Return the entries of the recipe's `repairs` that apply to the model's graph called `name`.

    A key such as `decoder:node_4` applies to that graph only, and a key with no prefix to all.
    """
    others = tuple(f"{each}:" for each in model.parts if each != name)
    own = {key: form for key, form in recipe.repairs.items() if not key.startswith(others)}
    return {key.removeprefix(f"{name}:"): form for key, form in own.items()}


def _matched_in(exported: Entry[Exported], keep: Mapping[str, Precision]) -> dict[str, Precision]:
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
