"""Tells whether a recipe's profiles cover a call's shapes, and if not, which line to add."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtbuild.errors import RecipeError, listed
from trtbuild.profiles.arithmetic import solve_sizes
from trtbuild.profiles.optimization import Sizes, describe, holds
from trtbuild.recipe.dim_expressions import exact_size, names_in
from trtbuild.recipe.schema.model import Profile, Span
from trtbuild.recipe.yaml.draft import inline

Declared = Mapping[str, Sequence[int | str | None]]
"""Maps each input's name to its shape as a recipe writes it, such as `[batch, 3]`."""
Shapes = Mapping[str, Sequence[int]]


def sizes_of(declared: Declared, profiles: Sequence[Profile], shapes: Shapes) -> Sizes:
    """Return the size of each named dimension in a call, or raise RecipeError if none fit."""
    ranged = {name for profile in profiles for name in profile}
    pairs = [pair for n in declared for pair in zip(declared[n], shapes[n], strict=False)]
    sizes = solve_sizes(pairs, ranged)
    for name, wanted in declared.items():
        expected = {  # An axis cannot be checked if the call does not determine its dimensions.
            axis: exact_size(size or 0, sizes)
            for axis, size in enumerate(wanted)
            if sizes.keys() >= set(names_in(size, ranged))
        }
        found = shapes[name]
        if len(wanted) != len(found) or any(found[i] != size for i, size in expected.items()):
            raise _wrong_shape(name, wanted, found, expected, sizes)
    if profiles and not any(holds(profile, sizes) for profile in profiles):
        raise _outside(profiles, sizes)
    return sizes


def profile_entry(span: Span) -> int | list[int] | dict[str, int]:
    """Return the shortest way to write a dimension's range in a recipe."""
    if span.min == span.max:
        return span.min
    return span.model_dump() if span.step > 1 else [span.min, span.opt, span.max]


def _wrong_shape(
    name: str,
    wanted: Sequence[int | str | None],
    found: Sequence[int],
    expected: Mapping[int, float],
    sizes: Sizes,
) -> RecipeError:
    """Return the error for an input's shape. `expected` has the sizes of `wanted`, by axis."""
    used = {each: sizes[each] for size in wanted for each in names_in(size, sizes) if each in sizes}
    where = f", where {describe(used)}" if used else ""
    fix = "another number of axes needs another recipe"
    if len(wanted) == len(found):
        stem = name.rpartition(".")[2]
        free = {axis: f"{stem}_{axis}" for axis, size in expected.items() if size != found[axis]}
        shape = [free.get(axis, size) for axis, size in enumerate(wanted)]
        ends = {new: (int(expected[i]), found[i]) for i, new in free.items()}
        ranges = (f"`{new}: {[min(two), two[0], max(two)]}`" for new, two in ends.items())
        fix = (
            f"give `{name}` the `shape: {inline(shape)}`, and add {listed(ranges)} to each profile"
        )
    return RecipeError(
        f"`{name}` has the shape {list(found)}, but the plan takes {inline(list(wanted))}{where}",
        fix=fix,
    )


def _outside(profiles: Sequence[Profile], sizes: Sizes) -> RecipeError:
    nearest = max(profiles, key=lambda p: sum(p[n].holds(sizes[n]) for n in p if n in sizes))
    wider = {name: _widened(span, sizes.get(name, span.opt)) for name, span in nearest.items()}
    line = inline({name: profile_entry(span) for name, span in wider.items()})
    return RecipeError(
        f"no profile covers {describe(sizes)}",
        fix=f"add `- {line}` under the recipe's `profiles`",
    )


def _widened(span: Span, size: int) -> Span:
    if span.holds(size):
        return span
    if span.min == span.max or (size - span.min) % span.step:
        # Nothing shows that the model takes the sizes in between.
        return Span(min=size, opt=size, max=size)
    return span.model_copy(update={"min": min(span.min, size), "max": max(span.max, size)})
