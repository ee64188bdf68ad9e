"""What the profiles tell about a graph's shapes, beyond what its symbolic shapes do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph.shapes import Shape, ShapeMismatch, Trace
from trtbuild.profiles.optimization import Sizes, corner
from trtbuild.profiles.points import check_points
from trtbuild.recipe.model import Profile
from trtbuild.records.graph import TensorSpec


class Extents:
    """Traces the graph at the edges of every profile, each on first use.

    A tensor's sizes are taken to grow or shrink steadily with each dimension, so that the edges
    bound them.
    """

    def __init__(
        self, graph: gs.Graph, inputs: Sequence[TensorSpec], profiles: Sequence[Profile]
    ) -> None:
        self.graph, self._inputs = graph, inputs
        self._profiles = profiles or [{}]
        self._traces: dict[tuple[tuple[str, int], ...], Trace | None] = {}

    def traces(self) -> Iterator[Trace]:
        return self._at(self._points())

    def ends(self) -> Iterator[Trace]:
        return self._at(
            corner(profile, end) for profile in self._profiles for end in ("max", "min")
        )

    def vary(self) -> bool:
        return bool(self._dynamic_profiles())

    def pins(self, tensor: gs.Tensor) -> bool:
        """Whether a small tensor has one value throughout some profile whose sizes vary."""
        for profile in self._dynamic_profiles():
            ends = self._at(corner(profile, end) for end in ("min", "max"))
            values = [value for trace in ends if (value := trace.value(tensor)) is not None]
            if values and np.array_equal(values[0], values[-1]):
                return True
        return False

    def largest(self, tensor: gs.Tensor) -> Shape | None:
        """Each size at its largest, or None if one depends on data."""
        found = [trace.shape(tensor) for trace in self.ends()]
        if not found or any(s is None or len(s) != len(found[0] or ()) for s in found):
            return None
        return tuple(map(max, zip(*found, strict=True)))

    def settle(self, tensor: gs.Tensor) -> None:
        """Write into a tensor's shape the rank and sizes that are the same throughout."""
        common: list[int | None] | None = None
        for trace in self.traces():
            shape = trace.shape(tensor)
            if shape is None or (common is not None and len(shape) != len(common)):
                return
            common = [a if a == b else None for a, b in zip(shape, common or shape, strict=True)]
            if tensor.shape and common == [s if isinstance(s, int) else None for s in tensor.shape]:
                return  # nothing is left to learn
        if common is not None:
            pairs = zip(common, tensor.shape or common, strict=True)
            tensor.shape = [known if fixed is None else fixed for fixed, known in pairs]

    def _dynamic_profiles(self) -> list[Profile]:
        return [each for each in self._profiles if corner(each, "min") != corner(each, "max")]

    def _points(self) -> Iterator[Sizes]:
        yield from (point.sizes for point in check_points(self._profiles))
        for profile in self._profiles:
            low, high = corner(profile, "min"), corner(profile, "max")
            for name, span in profile.items():
                yield low | {name: min(span.min + span.step, span.max)}
                yield low | {name: span.max}
                yield high | {name: span.min}

    def _at(self, points: Iterator[Sizes]) -> Iterator[Trace]:
        for sizes in points:
            key = tuple(sorted(sizes.items()))
            if key not in self._traces:
                try:
                    self._traces[key] = Trace.of(self.graph, self._inputs, sizes)
                except ShapeMismatch:  # the model cannot take this shape, so it decides nothing
                    self._traces[key] = None
            if trace := self._traces[key]:
                yield trace
