"""Whether Triton may join requests along the first axis, and up to how many rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.invariance.batching_check import dependence_of_rows
from trtbuild.commands.packaging.server_folder import BuildToPackage
from trtbuild.data.fitting import Sample
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.points import small_sizes
from trtbuild.recipe.dim_expressions import names_in
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.manifest import Manifest

_ROWS_COMPARED = 3


class CannotBatch(Exception):
    """The text says why."""


@dataclass(frozen=True)
class Batching:
    dimension: str
    most: int


def batching_of(subject: BuildToPackage) -> Batching:
    manifest = subject.manifest
    profiles = [each.dimensions for each in manifest.profiles if each.is_the_recipes]
    name = _leading_dimension(manifest, profiles)
    if (most := min(_reach(name, each, profiles) for each in profiles)) < 1:
        raise CannotBatch(f"the profiles do not take every `{name}` from 1 up")
    widest = max(profiles, key=lambda each: each[name].max)
    sizes = small_sizes(widest) | {name: min(_ROWS_COMPARED, most)}
    if most > 1 and (reason := _dependence(subject, sizes)):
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
    for spec in outputs:  # one whose first size has no name is settled by running it
        if not spec.shape or name in spec.shape[1:]:
            raise CannotBatch(f"{spec} does not have `{name}` on its first axis alone")
    return name


def _reach(name: str, own: Profile, profiles: Sequence[Profile]) -> int:
    """The most rows up to which every batch of this profile's other sizes has a profile."""
    spans = [
        other[name]
        for other in profiles
        if all(other[n].min <= s.min and s.max <= other[n].max for n, s in own.items() if n != name)
    ]
    reach = 0
    while holding := [span for span in spans if span.holds(reach + 1)]:
        reach = max(span.max if span.step == 1 else reach + 1 for span in holding)
    return reach


def _dependence(subject: BuildToPackage, sizes: dict[str, int]) -> str | None:
    stored = subject.build.path("samples")
    cases = [c for c in load_cases(stored) if c.inputs and not c.is_edge_case] if stored else []
    samples = [Sample("", case.inputs, case.point.sizes) for case in cases]
    inputs = with_kinds(subject.manifest.bindings.inputs, {})
    return dependence_of_rows(subject.graph, inputs, samples, sizes, subject.recipe.criteria.task)
