"""Decides whether Triton may batch requests along the first axis, and the largest batch size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.invariance.batching_check import why_batch_items_interact
from trtbuild.commands.packaging.server_folder import BuildToPackage
from trtbuild.data.fitting import Sample
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.points import small_sizes
from trtbuild.recipe.dim_expressions import names_in
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.manifest import Manifest

_ROWS_COMPARED = 3


class CannotBatch(Exception):
    """Raised with the reason why requests to this model cannot be batched."""


@dataclass(frozen=True)
class Batching:
    dimension: str
    most: int


def batching_of(model: BuildToPackage) -> Batching:
    manifest = model.manifest
    profiles = [each.dimensions for each in manifest.profiles if each.is_the_recipes]
    name = _leading_dimension(manifest, profiles)
    if (most := min(_max_batch(name, each, profiles) for each in profiles)) < 1:
        raise CannotBatch(f"the profiles do not cover every `{name}` starting at 1")
    widest = max(profiles, key=lambda each: each[name].max)
    sizes = small_sizes(widest) | {name: min(_ROWS_COMPARED, most)}
    if most > 1 and (reason := _batch_dependence(model, sizes)):
        raise CannotBatch(reason)
    return Batching(name, most)


def _leading_dimension(manifest: Manifest, profiles: Sequence[Profile]) -> str:
    inputs, outputs = manifest.bindings.inputs, manifest.bindings.outputs
    name = next((size for spec in inputs for size in spec.shape[:1]), None)
    if not isinstance(name, str) or name not in profiles[0]:
        raise CannotBatch("the first input does not start with a named dimension")
    for spec in inputs:
        if spec.values is not None:
            raise CannotBatch(f"the values of `{spec.name}` are sizes, which batching would change")
        others = (n for size in (*spec.shape[1:], spec.of) for n in names_in(size, profiles[0]))
        if spec.shape[:1] != (name,) or name in others:
            raise CannotBatch(f"{spec} does not have `{name}` on its first axis alone")
    for spec in outputs:  # An unnamed first axis is checked later, by running the model.
        if not spec.shape or name in spec.shape[1:]:
            raise CannotBatch(f"{spec} does not have `{name}` on its first axis alone")
    return name


def _max_batch(name: str, profile: Profile, profiles: Sequence[Profile]) -> int:
    """Return the largest N such that `profiles` cover every batch size from 1 to N.

    `name` is the batch dimension. A profile counts only if it also covers the whole range of
    `profile` in every other dimension.
    """
    spans = [
        other[name]
        for other in profiles
        if all(
            other[n].min <= s.min and s.max <= other[n].max for n, s in profile.items() if n != name
        )
    ]
    largest = 0
    while holding := [span for span in spans if span.holds(largest + 1)]:
        largest = max(span.max if span.step == 1 else largest + 1 for span in holding)
    return largest


def _batch_dependence(model: BuildToPackage, sizes: dict[str, int]) -> str | None:
    """Run the model to test whether the items of a batch affect each other's outputs.

    Return the reason if they do, since Triton must then not batch requests. Otherwise return None.
    """
    stored = model.build.path("samples")
    cases = [c for c in load_cases(stored) if c.inputs and not c.is_edge_case] if stored else []
    samples = [Sample("", case.inputs, case.point.sizes) for case in cases]
    inputs = with_kinds(model.manifest.bindings.inputs, {})
    return why_batch_items_interact(model.graph, inputs, samples, sizes, model.recipe.criteria.task)
