"""Checks input shapes against a profile's `step`, which allows only sizes `min + n * step`.

TensorRT knows only min and max. So the ONNX graph and the runtime's `Engine` enforce the step
themselves, and both use this arithmetic so that they reject the same inputs.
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
    """Describes how to work out a named dimension from the size of one axis of one input.

    A dimension's valid sizes are `min + n * step`. The axis has the size `base + n * stride`, plus
    `others[name]` times the `n` of each other dimension, which must be worked out first.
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
        """Return the size of the input's axis as the recipe writes it, such as `past + new`."""
        return str(_sizes_of(self.spec)[self.index])


def dimension_sources(inputs: Sequence[TensorSpec], profile: Profile) -> list[DimensionSource]:
    """Return, for each named dimension, the input axis from which its size can be worked out.

    The order matters: to get `new` from an axis of size `past + new`, `past` must be known first.
    """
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
    """Return whether some axis may take only every n-th size between its min and its max.

    TensorRT would accept the sizes in between, so trtbuild has to reject them itself.
    """
    return any(r.stride > 1 and profile[r.dimension].min < profile[r.dimension].max for r in found)


def require_readable(inputs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> None:
    """Raise an error if a dimension's `step` could not be enforced at run time.

    A `step` allows only the sizes `min + n * step`. To enforce it, the dimension's size must follow
    from the input shapes, which it does not if it appears only in a formula such as `h * w`.
    """
    texts = {text for spec in inputs for text in spec.dimensions}
    for index, profile in enumerate(profiles):
        determined = {each.dimension for each in dimension_sources(inputs, profile)}
        for name, span in profile.items():
            formulas = sorted(text for text in texts if name in names_in(text, profile))
            if span.step > 1 and span.min < span.max and formulas and name not in determined:
                raise RecipeError(
                    f"`{name}` has a step, but the plan sees only `{formulas[0]}`, so it cannot "
                    f"work out `{name}` and enforce the step",
                    fix=f"replace `{formulas[0]}` with a single dimension name, and give that "
                    "name its own range in `profiles`",
                    key=("profiles", index, name),
                )


def _sizes_of(spec: TensorSpec) -> Sequence[int | str | None]:
    return spec.shape if spec.values is None else spec.values


def _strides(size: str, profile: Profile) -> dict[str, int] | None:
    """Return how much the formula `size` grows when each dimension grows by its profile `step`.

    Returns None unless the formula is linear and increasing in each dimension.
    """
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
