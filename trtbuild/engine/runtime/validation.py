"""Rejects inputs that TensorRT would accept but compute wrongly. It has no GPU code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from trtbuild.data import Array
from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.profiles import steps
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import Table, TensorSpec
from trtbuild.records.manifest import PlanProfile


class InputValidator:
    """Checks a call's input sizes, and that its ids are within their embedding tables.

    A profile can give a dimension a `step`, so that only sizes such as 32, 64 and 96 are valid.
    TensorRT itself checks only the min and the max.
    """

    def __init__(self, inputs: Sequence[TensorSpec], profiles: Sequence[PlanProfile]) -> None:
        self._inputs = inputs
        from_recipe = [each.dimensions for each in profiles if each.is_the_recipes]
        self._profiles = [
            (profile, steps.dimension_sources(inputs, profile)) for profile in from_recipe
        ]
        self._has_gaps = any(steps.has_gaps(*each) for each in self._profiles)
        self._with_tables = [spec for spec in inputs if spec.tables]
        self._require_on_step = lru_cache(4096)(self._require_on_step_uncached)

    def __call__(self, arrays: Mapping[str, Any]) -> None:
        """Raise if one of a call's input arrays has an invalid size or an out-of-range id.

        Ids that are on the GPU are not checked, since reading them would force a synchronization.
        """
        if self._has_gaps:
            self.require_on_step({spec.name: _sizes(spec, arrays) for spec in self._inputs})
        for spec in self._with_tables:
            if isinstance(ids := arrays[spec.name], np.ndarray) and ids.ndim == len(spec.shape):
                for table in spec.tables:
                    _require_in_table(spec.name, ids, table, self._rows(table, arrays))

    def require_on_step(self, sizes: Mapping[str, Sequence[int]]) -> None:
        """Raise if an input size falls between the sizes that its profile's `step` allows.

        `sizes` maps each input's name to its shape or, for a shape tensor, to its values.
        """
        if self._has_gaps:
            self._require_on_step(*(tuple(sizes[spec.name]) for spec in self._inputs))

    def _require_on_step_uncached(self, *given: tuple[int, ...]) -> None:
        """Do the work of `require_on_step`, given the sizes of each input in order.

        Sizes outside the range of every profile pass here, since a later check has a clearer error.
        """
        sizes = {spec.name: each for spec, each in zip(self._inputs, given, strict=True)}
        if any(len(sizes[s.name]) != len(s.values or s.shape) for s in self._inputs):
            return
        errors = []
        for profile, readings in self._profiles:
            is_in_range, error = _fit(profile, readings, sizes)
            if is_in_range and error is None:
                return
            if is_in_range and error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _rows(self, table: Table, arrays: Mapping[str, Any]) -> int | None:
        if isinstance(table.rows, int):
            return table.rows
        for spec in self._inputs:
            for size, given in zip(spec.shape, arrays[spec.name].shape, strict=False):
                if size == table.rows:
                    return int(given)
        return None


def require_names(given: Collection[str], known: Collection[str], needed: Collection[str]) -> None:
    """Raise if a call has an unknown input, or is missing a required one."""
    if unknown := [name for name in given if name not in known]:
        raise RecipeError(f"the plan has no input `{unknown[0]}`", fix=suggest(unknown[0], known))
    if missing := [name for name in needed if name not in given]:
        raise RecipeError(f"this call is missing the input {listed(missing)}")


def _sizes(spec: TensorSpec, arrays: Mapping[str, Any]) -> Sequence[int]:
    array = arrays[spec.name]
    return array.shape if spec.values is None else np.ravel(array.tolist()).tolist()


def _fit(
    profile: Profile, readings: Sequence[steps.DimensionSource], sizes: Mapping[str, Sequence[int]]
) -> tuple[bool, RecipeError | None]:
    """Return whether the input sizes are within a profile's min and max, and an error or None.

    The error is for a size that is in range, but that the dimension's `step` does not allow.
    `readings` says which input axis each dimension of the profile is read from.
    """
    counts: dict[str, int] = {}
    error = None
    for each in readings:
        size, span = sizes[each.spec.name][each.index], profile[each.dimension]
        rest = size - each.base - sum(counts[n] * stride for n, stride in each.others.items())
        if not 0 <= rest <= (span.max - span.min) // span.step * each.stride:
            return False, None
        counts[each.dimension], excess = divmod(rest, each.stride)
        if excess and error is None:
            below = size - excess
            error = RecipeError(
                f"`{each.text}` of input `{each.spec.name}` is {size}, but the plan takes it only "
                f"in steps of {each.stride}",
                fix=f"make it {below} or {below + each.stride}, or build with another `step`",
            )
    return True, error


def _require_in_table(name: str, ids: Array, table: Table, rows: int | None) -> None:
    where = ""
    if table.columns:
        axis, start, stop = table.columns
        ids = ids[(*[slice(None)] * axis, slice(start, stop))]
        where = f" at index {start} of axis {axis}" if ids.shape[axis] == 1 else ""
    if rows is None or not ids.size:
        return
    lowest, highest = (-rows if table.wraps else 0) - table.offset, rows - 1 - table.offset
    for value in (ids.max().item(), ids.min().item()):
        if not lowest - 1 < value < highest + 1:  # Float ids are truncated to integers.
            raise RecipeError(
                f"`{name}` holds the id {value}{where}, but its table has {rows} rows, "
                f"so the valid ids are {-table.offset} to {highest}",
                fix="check that the tokenizer or the id mapping belongs to this model",
            )
