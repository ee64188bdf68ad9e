"""Validates and solves sizes that are formulas of named dimensions, such as `past + new`."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping

from trtbuild.errors import Key, RecipeError
from trtbuild.recipe.dim_expressions import exact_size, names_in
from trtbuild.recipe.schema.model import Profile

_MOST_NAMES = 6
_LARGEST_STEP = 4096


def check_formula(formula: str, profile: Profile, key: Key) -> None:
    """Raise an error unless a size formula, such as `past + new`, is valid across the profile.

    It must give a whole number that is not negative, and must never shrink as a dimension grows.
    """
    spans = {name: profile[name] for name in names_in(formula, profile)}
    if len(spans) > _MOST_NAMES:
        raise RecipeError(f"`{formula}` uses more than {_MOST_NAMES} dimension names", key=key)
    choices = [sorted({s.min, min(s.min + s.step, s.max), s.opt, s.max}) for s in spans.values()]
    for sizes in (dict(zip(spans, each, strict=True)) for each in itertools.product(*choices)):
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        if (value := _value(formula, sizes)) < 0 or not value.is_integer():
            raise RecipeError(
                f"`{formula}` is {value:g} at {where}, which is not a valid size",
                fix=_fix_for_fraction(formula, sizes) if value > 0 else "raise the profile's min",
                key=key,
            )
        shrinking = (
            n for n, span in spans.items() if _value(formula, sizes | {n: span.max}) < value
        )
        if name := next(shrinking, None):
            raise RecipeError(
                f"`{formula}` shrinks as `{name}` grows, but sizes must grow from min to max",
                fix="avoid subtracting a dimension: write `new` and `past + new`, not "
                "`total - past` and `total`",
                key=key,
            )


def solve_sizes(
    found: Iterable[tuple[int | str | None, int]], ranged: Collection[str]
) -> dict[str, int]:
    """Work out the size of each named dimension from (formula, observed size) pairs.

    For example, ("past", 3) and ("past + new", 5) give past=3 and new=2. A dimension that cannot be
    determined is left out. `ranged` holds the dimension names that the profiles define.
    """
    pending = [(size, value) for size, value in found if isinstance(size, str)]
    sizes: dict[str, int] = {}
    # Plain names go first. A formula gets a second try, since a later one may give what it lacks.
    pending.sort(key=lambda pair: names_in(pair[0], ranged) != [pair[0]])
    for size, value in (*pending, *pending):
        if len(unknown := [name for name in names_in(size, ranged) if name not in sizes]) == 1:
            sizes |= _smallest(size, unknown[0], value, sizes)
    return sizes


def _smallest(size: str, name: str, value: int, known: Mapping[str, int]) -> dict[str, int]:
    if size == name:
        return {name: value}

    def is_enough(candidate: int) -> bool:
        return _value(size, {**known, name: candidate}) >= value

    return {name: bisect_left(range(1 << 31), True, key=is_enough)}


def _value(formula: str, sizes: Mapping[str, int]) -> float:
    try:
        return round(float(exact_size(formula, sizes)), 6)
    except (ZeroDivisionError, OverflowError):
        return float("nan")


def _fix_for_fraction(formula: str, sizes: Mapping[str, int]) -> str:
    for step in range(2, _LARGEST_STEP):
        if all(_value(formula, dict.fromkeys(sizes, n * step)).is_integer() for n in (1, 2, 3)):
            names = " and ".join(f"`{name}`" for name in sizes)
            return f"give {names} a `step: {step}`, and sizes that are multiples of it"
    return "choose sizes that divide, or write `//` to round down"
