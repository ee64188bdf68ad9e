"""Checks, for `trtbuild compare`, that a new build is not slower, by timing both alternately."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from trtbuild.engine.gpu import find_gpu
from trtbuild.errors import TrtbuildError
from trtbuild.pipeline.artifacts.stored import Stored
from trtbuild.pipeline.optimize.timing import race
from trtbuild.profiles.optimization import corner, describe, holds
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.build_comparison import Gate, GateStatus
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import require_installed, resolve


def gate(old: Stored, new: Stored, max_slowdown: float, scratch: Path) -> Gate:
    try:
        if obstacle := _obstacle(old, new):
            return _gate("not run", obstacle)
        if [f.sha256 for f in old.manifest.plans] == [f.sha256 for f in new.manifest.plans]:
            return _gate("passed", "the plans are the same, byte for byte")
        timings = list(_timings(old, new, scratch))
    except TrtbuildError as error:
        return _gate("not run", error.what)
    return judged(timings, max_slowdown)


def judged(timings: list[tuple[str, float, float]], max_slowdown: float) -> Gate:
    """Return the result of the speed check, given `timings` of (label, old ms, new ms).

    The check fails if any new time exceeds the old by more than `max_slowdown` (0.1 means 10%).
    """
    lines = (f"{at}: {old:.3f} to {new:.3f} ms, {new / old - 1:+.1%}" for at, old, new in timings)
    if any(new > old * (1 + max_slowdown) for _, old, new in timings):
        return _gate("failed", f"the new build is more than {100 * max_slowdown:g}% slower", *lines)
    return _gate("passed", *lines)


def _obstacle(old: Stored, new: Stored) -> str | None:
    """Return why the two builds cannot be timed on this machine, or None if they can."""
    for which, build in (("old", old), ("new", new)):
        plans = build.manifest.plans
        if not plans or any(plan.name not in build.paths for plan in plans):
            return f"the {which} build has no plan here"
    if old.manifest.tensorrt_module != new.manifest.tensorrt_module:
        return f"one process cannot load both {old.manifest.target} and {new.manifest.target}"
    require_installed(resolve(new.manifest.target.partition("-")[0]))
    return None if find_gpu() else "this machine has no GPU"


def _timings(old: Stored, new: Stored, scratch: Path) -> Iterator[tuple[str, float, float]]:
    """Yield (label, old ms, new ms) for the opt shape of each of the old build's profiles.

    Those shapes are taken to be the ones that existing callers use most.
    """
    old_parts, new_parts = BuildView(old.manifest).parts, BuildView(new.manifest).parts
    for before, after in zip(old_parts, new_parts, strict=True):
        opts = [corner(p.dimensions, "opt") for p in before.profiles if p.is_the_recipes] or [{}]
        # A decoder's prefill chunk size is internal to `Engine`, so its range may have shrunk.
        shapes = [s for s in opts if not s or any(holds(p.dimensions, s) for p in after.profiles)]
        plans = old.runnable(before, _options(before)), new.runnable(after, _options(after))
        part = f"{after.name}, " if len(new_parts) > 1 else ""
        for sizes, times in zip(shapes, race(*plans, shapes, scratch), strict=True):
            yield f"{part}at {describe(sizes)}", *times


def _options(manifest: Manifest) -> Builder:
    return Builder.model_validate(manifest.recipe.get("builder", {}) | {"device": 0})


def _gate(status: GateStatus, *details: str) -> Gate:
    return Gate(name="speed", status=status, details=details)
