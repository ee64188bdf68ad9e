"""Computes each output's largest shape in each profile, so that callers can allocate buffers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trtbuild.cache.store import Cache, Entry
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.model import Profile
from trtbuild.records import Record
from trtbuild.records.manifest import Bindings, PlanProfile
from trtbuild.records.stages import Lowered, files_by_role

Largest = dict[str, tuple[int, ...] | None]


class _Traced(Record):
    profiles: tuple[Largest, ...]


def with_largest_outputs(
    cache: Cache, lowered: Entry[Lowered], planned: Sequence[PlanProfile]
) -> tuple[PlanProfile, ...]:
    """Return the profiles in `planned`, each with the largest shape of every output filled in.

    The ONNX graph is loaded only if the declared output shapes are not enough to tell.
    """
    bindings, profiles = lowered.record.bindings, [each.dimensions for each in planned]

    def trace(_: Path) -> _Traced:
        return _traced(files_by_role(lowered.folder, lowered.files)["onnx"], bindings, profiles)

    sizes = (size for spec in bindings.outputs for size in spec.shape or [None])
    found: Sequence[Largest]
    if not profiles or all(
        isinstance(size, int) or all(size in each for each in profiles) for size in sizes
    ):
        found = [{s.name: s.shape_at(corner(p, "max")) for s in bindings.outputs} for p in profiles]
    else:
        found = cache.stage("outputs", (lowered.files, profiles), _Traced, trace).record.profiles
    return tuple(
        profile.model_copy(update={"largest_outputs": largest})
        for profile, largest in zip(planned, found, strict=True)
    )


def _traced(onnx: Path, bindings: Bindings, profiles: Sequence[Profile]) -> _Traced:
    from trtbuild.graph.io import files
    from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace

    graph = files.load(onnx)

    def largest(profile: Profile) -> Largest:
        # An output may grow as a dimension shrinks, so the max shape alone is not enough.
        low, high = corner(profile, "min"), corner(profile, "max")
        points = [
            high,
            low,
            *(low | {n: high[n]} for n in high),
            *(high | {n: low[n]} for n in low),
        ]
        traces = []
        for sizes in {tuple(each.values()): each for each in points}.values():
            with suppress(ShapeMismatch):
                traces.append(Trace.of(graph, bindings.inputs, sizes))
        return {t.name: _bound([trace.shape(t) for trace in traces]) for t in graph.outputs}

    return _Traced(profiles=tuple(map(largest, profiles)))


def _bound(shapes: Sequence[tuple[int, ...] | None]) -> tuple[int, ...] | None:
    if None in shapes or len({len(each or ()) for each in shapes}) != 1:
        return None
    return tuple(map(max, zip(*filter(None, shapes), strict=True)))
