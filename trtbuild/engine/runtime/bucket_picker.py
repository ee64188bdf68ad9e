"""Decides how to pad a call's inputs, up to a bucket or else up to the size grid.

A bucket is an optimization profile with one fixed shape, for which TensorRT has faster kernels. For
example, a sequence of 100 tokens may be padded to a bucket of 128. The size grid has no profiles of
its own: it only leaves few enough shapes for each to keep a CUDA graph.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from trtbuild.data.generated import MASKS, as_mask
from trtbuild.engine.runtime.bindings import InputShapes, Shape
from trtbuild.profiles.optimization import Sizes, corner, count_shapes, holds
from trtbuild.records.buckets import FEW_SHAPES, Padding
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest, PlanProfile


@dataclass(frozen=True)
class Fit:
    """Says how far to pad one call's inputs, and how to slice the padding off its outputs."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    """The padded shape of each input that needs padding."""
    cuts: dict[str, tuple[slice, ...]] = field(default_factory=dict)
    """The index that removes the padding, for each output that has some."""
    is_optional: bool = False
    """Whether the call would be faster unpadded, once its own shape has a CUDA graph."""
    first_tokens: dict[str, float] = field(default_factory=dict)
    """The value that each of these masks must have in its first column, for padding to be right."""

    def suits(self, values: Mapping[str, Any]) -> bool:
        """Return whether padding leaves a call's result unchanged. This may wait for the GPU."""
        return all((values[n][..., :1] == first).all() for n, first in self.first_tokens.items())


@dataclass(frozen=True)
class BucketPicker:
    inputs: Sequence[TensorSpec] = ()
    profiles: Sequence[PlanProfile] = ()
    rule: Padding = field(default_factory=Padding)

    @classmethod
    def of(cls, manifest: Manifest) -> BucketPicker:
        return cls(manifest.bindings.inputs, manifest.profiles, manifest.padding or Padding())

    def fit(self, shapes: InputShapes) -> Fit:
        """Return how to pad inputs of these shapes. The `Fit` is empty if they need no padding."""
        if not self.rule.dimensions:
            return Fit()
        sizes = {
            name: size
            for spec in self.inputs
            for name, size in zip(spec.shape, shapes[spec.name], strict=False)
            if isinstance(name, str)
        }
        padded = {name: size for name, size in sizes.items() if name in self.rule.dimensions}
        for is_optional, targets in ((False, self._buckets(padded)), (True, self._on_grids(sizes))):
            for target in targets:
                if all(s.shape_at(target | padded) == tuple(shapes[s.name]) for s in self.inputs):
                    return self._fit(target, padded, is_optional=is_optional)
        return Fit()

    def unpadded_shapes(self) -> Iterator[dict[str, Shape]]:
        """Yield the input shapes to warm up: those of the size grid, or of a profile with few.

        Shapes that are padded up to a bucket are left out, since they never run.
        """
        grids = {grid.profile: grid.sizes for grid in self.rule.grids}
        for index, profile in enumerate(self.profiles):
            spans = profile.dimensions
            if not profile.is_the_recipes or (
                index not in grids and count_shapes(spans) > FEW_SHAPES
            ):
                continue
            ranges = {name: span.sizes for name, span in spans.items()} | grids.get(index, {})
            for each in product(*ranges.values()):
                sizes = dict(zip(ranges, each, strict=True))
                shapes = {spec.name: spec.shape_at(sizes) for spec in self.inputs}
                if not self.fit(shapes).shapes:
                    yield shapes | {s.name: s.values_at(sizes) for s in self.inputs if s.values}

    def _buckets(self, sizes: Sizes) -> Iterator[Sizes]:
        """Yield the sizes of each bucket that takes a call with these padded dimensions."""
        for profile in (each for each in self.profiles if each.pads_from is not None):
            bucket = corner(profile.dimensions, "max")
            lowest = bucket | (profile.pads_from or {})
            if all(lowest[name] <= size <= bucket[name] for name, size in sizes.items()):
                yield bucket

    def _on_grids(self, sizes: Sizes) -> Iterator[Sizes]:
        """Yield the next shape on each size grid, unless that wastes more time than it saves."""
        for grid in self.rule.grids:
            spans = self.profiles[grid.profile].dimensions
            own = {name: sizes.get(name, span.opt) for name, span in spans.items()}
            if holds(spans, own) and all(0 < own[n] <= each[-1] for n, each in grid.sizes.items()):
                above = own | {n: each[bisect_left(each, own[n])] for n, each in grid.sizes.items()}
                if math.prod(above.values()) - math.prod(own.values()) <= grid.most_added:
                    yield above

    def _fit(self, target: Sizes, sizes: Sizes, *, is_optional: bool) -> Fit:
        grown = {name: size for name, size in sizes.items() if size < target[name]}
        if not grown:
            return Fit()
        shapes = {s.name: s.shape_at(target) for s in self.inputs if grown.keys() & set(s.shape)}
        cuts = {
            name: tuple(slice(grown.get(axis or "")) for axis in axes)
            for name, axes in self.rule.output_axes.items()
            if grown.keys() & set(axes)
        }
        first_tokens = {
            spec.name: float(as_mask(spec, np.array(True)))
            for spec in self.inputs
            if spec.kind in MASKS and spec.shape and grown.keys() & set(self.rule.needs_first_token)
        }
        return Fit(shapes, cuts, is_optional, first_tokens)
