"""Works out from input shapes whether each dimension is a whole number of steps above its min.

The graph and `Engine` both use this arithmetic, so that they reject the same inputs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trtbuild.errors import RecipeError
from trtbuild.recipe.dim_expressions import names_in, size_at
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class DimensionSource:
    """Describes how to recover a dimension's step count from one size of one input.

    The size equals `base`, plus `stride` for each step of `dimension`, plus `others[name]` for each
    step of a dimension that was recovered earlier.
    """

    dimension: str
    spec: TensorSpec
    index: int
    """The index of the axis or, for a shape tensor, of the element."""
    base: int
    stride: int
    others: Mapping[str, int]

    @property
    def text(self) -> str:
        """Return the size as the recipe writes it, such as `past + new`."""
        return str(_sizes_of(self.spec)[self.index])


def dimension_sources(inputs: Sequence[TensorSpec], profile: Profile) -> list[DimensionSource]:
    """Return how to recover each dimension from the input shapes, in the order to apply them."""
    linear = [
        (spec, index, strides)
        for spec in inputs
        for index, size in enumerate(_sizes_of(spec))
        if isinstance(size, str) and (strides := _strides(size, profile))
    ]
    # Prefer a size that is just a dimension's name to one that is a formula.
    linear.sort(key=lambda each: _sizes_of(each[0])[each[1]] not in profile)
    lowest = {name: span.min for name, span in profile.items()}
    found: dict[str, DimensionSource] = {}
    for _ in profile:
        for spec, index, strides in linear:
            unknown = [name for name in strides if name not in found]
            if len(unknown) > 1:  # A dimension of fixed size adds no steps.
                unknown = [name for name in unknown if profile[name].min < profile[name].max]
            if len(unknown) == 1:
                (name,) = unknown
                base = size_at(_sizes_of(spec)[index] or 0, lowest)
                others = {other: each for other, each in strides.items() if other in found}
                found[name] = DimensionSource(name, spec, index, base, strides[name], others)
    return list(found.values())


def has_gaps(profile: Profile, found: Sequence[DimensionSource]) -> bool:
    """Return whether a step excludes sizes between min and max, which TensorRT would accept."""
    return any(r.stride > 1 and profile[r.dimension].min < profile[r.dimension].max for r in found)


def require_readable(inputs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> None:
    """Raise an error for a `step` on a dimension that cannot be recovered from the input shapes."""
    texts = {text for spec in inputs for text in spec.dimensions}
    for index, profile in enumerate(profiles):
        determined = {each.dimension for each in dimension_sources(inputs, profile)}
        for name, span in profile.items():
            formulas = sorted(text for text in texts if name in names_in(text, profile))
            if span.step > 1 and span.min < span.max and formulas and name not in determined:
                raise RecipeError(
                    f"`{name}` has a step, but the plan sees only `{formulas[0]}`, so it could "
                    "not refuse a size off that step",
                    fix=f"write one name in place of `{formulas[0]}`, and give that name the range",
                    key=("profiles", index, name),
                )


def _sizes_of(spec: TensorSpec) -> Sequence[int | str | None]:
    return spec.shape if spec.values is None else spec.values


def _strides(size: str, profile: Profile) -> dict[str, int] | None:
    """Return what one step of each dimension adds to a size, or None if that is not constant."""
    names = names_in(size, profile)
    if not profile.keys() >= set(names):
        return None

    def at(steps: Mapping[str, int]) -> int:
        sizes = {n: profile[n].min + steps.get(n, 0) * profile[n].step for n in names}
        return size_at(size, sizes)

    strides = {name: at({name: 1}) - at({}) for name in names}
    is_linear = all(
        at(steps) == at({}) + sum(strides[name] * count for name, count in steps.items())
        for steps in _probes(names, profile)
    )
    return strides if is_linear and min(strides.values()) > 0 else None


def _probes(names: Sequence[str], profile: Profile) -> Iterator[dict[str, int]]:
    most = {name: (profile[name].max - profile[name].min) // profile[name].step for name in names}
    for count in (1, 2, 3, max(most.values())):
        steps = {name: min(count, most[name]) for name in names}
        yield steps
        yield from ({name: steps[name]} for name in names)
