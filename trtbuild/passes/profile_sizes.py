"""Tells a pass what the optimization profiles imply about the shapes of a graph's tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.sizes.shapes import Shape, ShapeMismatch, Trace
from trtbuild.graph.sizes.sweep import Sweep
from trtbuild.profiles.optimization import Sizes, corner
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec


class ProfileSizes:
    """Infers a graph's tensor shapes over its optimization profiles, and caches them.

    `sweeps` covers every input shape of each profile, so use it to prove that a rewrite is valid.
    `at_min_and_max` covers only the extremes, so use it only to estimate costs.
    """

    def __init__(
        self, graph: gs.Graph, inputs: Sequence[TensorSpec], profiles: Sequence[Profile]
    ) -> None:
        self.graph, self._inputs = graph, inputs
        self._profiles = profiles or [{}]
        self._traces: dict[tuple[tuple[str, int], ...], Trace | None] = {}

    @cached_property
    def sweeps(self) -> list[Sweep]:
        return [Sweep.over(self.graph, self._inputs, profile) for profile in self._profiles]

    def at_min_and_max(self) -> Iterator[Trace]:
        """Yield the graph's shapes at the max and the min of every profile."""
        return self._at(
            corner(profile, end) for profile in self._profiles for end in ("max", "min")
        )

    def at_opt(self) -> Iterator[Trace]:
        return self._at(corner(profile, "opt") for profile in self._profiles)

    def are_dynamic(self) -> bool:
        """Return whether any profile allows more than one input shape."""
        return bool(self._dynamic_profiles())

    def looks_constant(self, tensor: gs.Tensor) -> bool:
        """Return whether a tensor has the same value at the min and max shapes of a profile.

        One dynamic profile is enough. Values are known only for small tensors, such as shapes.
        """
        for profile in self._dynamic_profiles():
            ends = self._at(corner(profile, end) for end in ("min", "max"))
            values = [value for trace in ends if (value := trace.value(tensor)) is not None]
            if values and np.array_equal(values[0], values[-1]):
                return True
        return False

    def largest(self, tensor: gs.Tensor) -> Shape | None:
        """Return a tensor's largest size on each axis, or None if a size depends on data."""
        found = [trace.shape(tensor) for trace in self.at_min_and_max()]
        if not found or any(s is None or len(s) != len(found[0] or ()) for s in found):
            return None
        return tuple(map(max, zip(*found, strict=True)))

    def constant(self, tensor: gs.Tensor) -> Array | None:
        """Return the value of a small tensor if it is the same at every shape of every profile."""
        first, *others = (sweep.value(tensor) for sweep in self.sweeps)
        if first is None or any(each is None for each in others):
            return None
        return first if all(np.array_equal(first, np.asarray(each)) for each in others) else None

    def fill_in_static_sizes(self, tensor: gs.Tensor) -> None:
        """Write into `tensor.shape` the rank and sizes that are constant across the profiles."""
        found: list[Any] = [sweep.sizes(tensor) for sweep in self.sweeps]
        if None in found or len(set(map(len, found))) > 1:
            return
        known = tensor.shape or [None] * len(found[0])
        tensor.shape = [
            sizes[0] if walk.is_static(sizes) and len(set(sizes)) == 1 else size
            for size, *sizes in zip(known, *found, strict=True)
        ]

    def _dynamic_profiles(self) -> list[Profile]:
        return [each for each in self._profiles if corner(each, "min") != corner(each, "max")]

    def _at(self, points: Iterator[Sizes]) -> Iterator[Trace]:
        for sizes in points:
            key = tuple(sorted(sizes.items()))
            if key not in self._traces:
                try:
                    self._traces[key] = Trace.of(self.graph, self._inputs, sizes)
                except ShapeMismatch:  # The model cannot run at this shape, so skip it.
                    self._traces[key] = None
            if trace := self._traces[key]:
                yield trace
