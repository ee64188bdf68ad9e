"""Guesses a recipe's named dimensions and its profile from the shapes that calls were seen with."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from trtbuild.errors import listed
from trtbuild.recipe.schema.model import Profile, Span

CallShapes = tuple[tuple[int, ...], ...]
"""The shape of each input in one call."""
_FEWEST_FOR_A_FORMULA = 3  # Two sizes are too often in a ratio by chance.
_SMALLEST_IMAGE = 5  # A shorter axis is likely to hold coordinates or channels.


@dataclass
class Dimensions:
    """One guess at a recipe's input shapes, such as `[batch, 3]`, and at its profile."""

    shapes: dict[str, list[int | str]]
    profile: Profile = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list, compare=False)
    """What was assumed about the inputs' axes, in words."""


class _Axis(NamedTuple):
    input: str
    number: int
    role: str
    """The usual name of an axis at this position, or "" if it has none."""
    sizes: tuple[int, ...]
    """Its size in each distinct call, the commonest call first."""

    def __str__(self) -> str:
        return f"axis {self.number} of `{self.input}`"


def guesses(dtypes: Mapping[str, str], seen: Counter[CallShapes]) -> list[Dimensions]:
    """Return guesses at the dimensions of the calls that were seen, the most permissive first.

    Later guesses give more axes the same name, and then accept only evenly spaced sizes. They are
    for models that fail at the shapes which an earlier guess allows.
    """
    calls = [shapes for shapes, _ in seen.most_common()]
    axes = [
        _Axis(name, index, _role(shape, index, dtype), tuple(c[at][index] for c in calls))
        for at, ((name, dtype), shape) in enumerate(zip(dtypes.items(), calls[0], strict=True))
        for index in range(len(shape))
    ]
    ranks = dict(zip(dtypes, map(len, calls[0]), strict=True))
    found: list[Dimensions] = []
    for ties_all, has_steps in ((False, False), (True, False), (True, True)):
        if (each := _described(ranks, axes, ties_all=ties_all, has_steps=has_steps)) not in found:
            found.append(each)
    return found


def _described(
    ranks: Mapping[str, int], axes: list[_Axis], *, ties_all: bool, has_steps: bool
) -> Dimensions:
    result = Dimensions({name: [0] * rank for name, rank in ranks.items()})
    named: dict[str, _Axis] = {}
    tied: dict[str, list[_Axis]] = {}
    varying = [axis for axis in axes if len(set(axis.sizes)) > 1]
    # The smaller axis gets the name, so that a formula needs no division.
    for axis in sorted(varying, key=lambda each: min(each.sizes)):
        if size := next(_formulas(axis, named, ties_all=ties_all), None):
            tied.setdefault(size, []).append(axis)
        else:
            named[size := _new_name(axis, named)] = axis
        result.shapes[axis.input][axis.number] = size
    result.guesses += [f"`{size}` is also the size of {listed(e)}" for size, e in tied.items()]
    fixed = [axis for axis in axes if axis not in varying]
    for axis in sorted(fixed, key=lambda each: ranks[each.input] == 1):
        # A fixed axis gets a name too, if it is of a kind that users tend to make dynamic.
        is_typical = ranks[axis.input] > 1 and axis.input == _first_batched(ranks)
        first = named.setdefault(axis.role, axis) if axis.role and is_typical else None
        first = first or named.get(axis.role)
        is_named = first is not None and first.sizes == axis.sizes
        result.shapes[axis.input][axis.number] = axis.role if is_named else axis.sizes[0]
    for name, axis in sorted(named.items(), key=lambda each: axes.index(each[1])):
        step = _step(axis.sizes) if has_steps and name != "batch" else 1
        result.profile[name] = Span(
            min=min(axis.sizes), opt=axis.sizes[0], max=max(axis.sizes), step=step
        )
    if stepped := [f"`{name}`" for name, span in result.profile.items() if span.step > 1]:
        result.guesses.append(f"{listed(stepped)} must keep to a step, since other sizes fail")
    return result


def _first_batched(ranks: Mapping[str, int]) -> str | None:
    return next((name for name, rank in ranks.items() if rank > 1), None)


def _role(shape: tuple[int, ...], index: int, dtype: str) -> str:
    rank = len(shape)
    if index == 0:
        return "batch"
    if rank >= 4 and index >= rank - 2 and min(shape[-2:]) >= _SMALLEST_IMAGE:
        return ("height", "width")[index - rank]
    return "length" if rank == 2 and "float" not in dtype else ""


def _formulas(axis: _Axis, named: Mapping[str, _Axis], *, ties_all: bool) -> Iterator[str]:
    """Yield the ways to write an axis's size with the names so far, the most likely one first."""
    others = {n: each for n, each in named.items() if ties_all or each.input != axis.input}
    ordered = sorted(others.items(), key=lambda each: each[1].role != axis.role)
    yield from (name for name, other in ordered if other.sizes == axis.sizes)
    if ties_all or len(set(axis.sizes)) >= _FEWEST_FOR_A_FORMULA:
        for name, other in ordered:
            factor = max(axis.sizes) // max(other.sizes)
            if axis.sizes == tuple(factor * size for size in other.sizes):
                yield f"{factor} * {name}"
        for name, other in ordered:
            offset = axis.sizes[0] - other.sizes[0]
            if axis.sizes == tuple(size + offset for size in other.sizes):
                yield f"{name} + {offset}"


def _new_name(axis: _Axis, named: Mapping[str, _Axis]) -> str:
    base = axis.role or "length"
    names = (f"{base}_{number}" if number > 1 else base for number in count(1))
    return next(name for name in names if name not in named)


def _step(sizes: tuple[int, ...]) -> int:
    """Return the common factor of `sizes`, such as 32 for 64 and 96, or else of their gaps."""
    common = math.gcd(*sizes) if len(set(sizes)) > 1 else 1
    return common if common > 1 else math.gcd(*(size - sizes[0] for size in sizes)) or 1
