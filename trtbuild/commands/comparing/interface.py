"""Checks, for `trtbuild compare`, that a new build accepts every call that the old one did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from trtbuild.errors import listed
from trtbuild.profiles.optimization import Sizes, corner, describe, holds
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.build_comparison import Gate
from trtbuild.records.build_view import BuildView
from trtbuild.records.generation import ENCODER, Generation
from trtbuild.records.graph import TensorSpec
from trtbuild.records.labels import class_names
from trtbuild.records.manifest import Bindings, Manifest, PlanProfile


def gate(old: Manifest, new: Manifest) -> Gate:
    breaks = (*_of_builds(old, new), *_of_classes(old, new))
    return Gate(name="interface", status="failed" if breaks else "passed", details=breaks)


def _of_builds(old: Manifest, new: Manifest) -> Iterator[str]:
    old_parts, new_parts = BuildView(old).named_parts, BuildView(new).named_parts
    if list(old_parts) != list(new_parts) or bool(old.generation) != bool(new.generation):
        yield f"the build was {_layout(old)}, and is now {_layout(new)}"
        return
    yield from _of_bindings(BuildView(old).interface, BuildView(new).interface)
    if old.generation and new.generation:
        yield from _of_caches(old.generation, new.generation)
        if ENCODER in old_parts:
            yield from _of_profiles(old_parts[ENCODER], new_parts[ENCODER])
    elif old_parts:
        for name, part in old_parts.items():
            yield from (f"{name}: {each}" for each in _of_profiles(part, new_parts[name]))
    else:
        yield from _of_profiles(old, new)


def _of_classes(old: Manifest, new: Manifest) -> Iterator[str]:
    """Yield a message if a classifier's or detector's class names differ between two builds.

    Such a change breaks callers, since they turn an output's class index into a name.
    """
    before, after = class_names(old.metadata), class_names(new.metadata)
    if before and not after:
        yield f"the class names ({listed(before)}) are gone from the source's metadata"
    elif before and before != after:
        pairs = enumerate(zip_longest(before, after))
        changed = [f"{n} {_renamed(one, other)}" for n, (one, other) in pairs if one != other]
        yield f"the class names changed: {listed(changed)}"


def _renamed(old: str | None, new: str | None) -> str:
    if old is None:
        return f"`{new}` is new"
    return f"`{old}` is gone" if new is None else f"was `{old}` and is `{new}`"


def _layout(manifest: Manifest) -> str:
    names = BuildView(manifest).named_parts
    parts = f"the parts {listed(names, 8)}" if names else "one plan"
    return f"{parts} with a KV cache" if manifest.generation else parts


def _of_caches(old: Generation, new: Generation) -> Iterator[str]:
    for name in ("capacity", "vocabulary"):
        if getattr(new, name) < getattr(old, name):
            yield f"the {name} fell from {getattr(old, name)} to {getattr(new, name)} tokens"
    if new.batches[0] > old.batches[0] or new.batches[1] < old.batches[1]:
        yield "`batch` was {} to {}, and is now {} to {}".format(*old.batches, *new.batches)


def _of_bindings(old: Bindings, new: Bindings) -> Iterator[str]:
    for side in ("input", "output"):
        before, after = ({s.name: s for s in getattr(each, f"{side}s")} for each in (old, new))
        yield from (f"the {side} `{name}` is gone" for name in before if name not in after)
        # A new output breaks callers too, since TensorRT needs an address for every output.
        yield from (f"the {side} `{name}` is new" for name in after if name not in before)
        if before.keys() == after.keys() and list(before) != list(after):
            yield f"the {side}s were in the order {listed(before, 8)}, and are {listed(after, 8)}"
        for one, other in ((spec, after[name]) for name, spec in before.items() if name in after):
            if one.dtype != other.dtype or _differs_in_shape(one, other):
                yield f"the {side} {one} is now {other}"
            if one.fed_by != other.fed_by:
                yield f"`{one.name}` was fed by {_feeder(one)}, and now by {_feeder(other)}"


def _feeder(spec: TensorSpec) -> str:
    return f"`{spec.fed_by}`" if spec.fed_by else "the caller"


def _differs_in_shape(one: TensorSpec, other: TensorSpec) -> bool:
    """Return whether two tensors differ in rank, or on an axis whose size is fixed in both.

    Dynamic axes are compared in `_of_profiles`.
    """
    return len(one.shape) != len(other.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(one.shape, other.shape, strict=True)
    )


def _of_profiles(old: Manifest, new: Manifest) -> Iterator[str]:
    before, after = old.bindings.inputs, {spec.name: spec for spec in new.bindings.inputs}
    if any(s.name not in after or _differs_in_shape(s, after[s.name]) for s in before):
        return
    pairs, fixed = [(spec, after[spec.name]) for spec in before], [PlanProfile(dimensions={})]
    successors = new.profiles or fixed
    for index, profile in enumerate(old.profiles or fixed):
        # Only `build` appends profiles, so an export is not expected to have them.
        if profile.bucket == "auto" or not (profile.is_the_recipes or new.plans):
            continue
        if index >= len(successors):
            yield f"profile {index} ({describe(profile.dimensions)}) is gone"
            continue
        successor = successors[index].dimensions
        refused = (
            sizes
            for sizes in _boundary_shapes(profile.dimensions)
            if not _accepts(pairs, sizes, successor)
        )
        if (sizes := next(refused, None)) is not None:
            yield f"profile {index} no longer takes {describe(sizes)}; it is {describe(successor)}"


def _boundary_shapes(profile: Profile) -> Iterator[Sizes]:
    """Yield sizes at the edges of the old build's `profile`, to try on the new build's profile.

    They are all dimensions at min, all at max, and each dimension alone at its max and at its
    second smallest size. They reveal a new profile that has a narrower range or a larger `step`
    between sizes, or that forces two dimensions to be equal.
    """
    yield from (low := corner(profile, "min"), corner(profile, "max"))
    for name, span in profile.items():
        yield from (low | {name: size} for size in (span.max, min(span.min + span.step, span.max)))


def _accepts(
    pairs: Sequence[tuple[TensorSpec, TensorSpec]], sizes: Sizes, profile: Profile
) -> bool:
    """Return whether the new build's `profile` accepts the old build's input shapes at `sizes`.

    `sizes` gives a size to each named dimension of the old build. `pairs` holds the old and the new
    spec of each input, whose dimensions may have been renamed.
    """
    sent = [(*old.shape_at(sizes), *old.values_at(sizes)) for old, _ in pairs]
    solved = corner(profile, "opt") | {
        name: size for name, size in sizes.items() if name in profile
    }
    for (_, new), given in zip(pairs, sent, strict=True):
        named = zip((*new.shape, *(new.values or ())), given, strict=False)
        solved |= {name: size for name, size in named if isinstance(name, str) and name in profile}
    taken = [(*new.shape_at(solved), *new.values_at(solved)) for _, new in pairs]
    return holds(profile, solved) and taken == sent
