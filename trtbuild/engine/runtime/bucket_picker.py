"""Decides how to pad a call's inputs up to a bucket.

A bucket is an optimization profile with one fixed shape, for which TensorRT has faster kernels. For
example, a sequence of 100 tokens may be padded to a bucket of 128.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from trtbuild.engine.runtime.bindings import Shape
from trtbuild.records.buckets import Padding
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest, PlanProfile

_MAX_WARM_UP_SHAPES = 64


@dataclass(frozen=True)
class Fit:
    """Says how far to pad one call's inputs, and how to slice the padding off its outputs."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    """The padded shape of each input that needs padding."""
    cuts: dict[str, tuple[slice, ...]] = field(default_factory=dict)
    """The index that removes the padding, for each output that has some."""


@dataclass(frozen=True)
class BucketPicker:
    inputs: Sequence[TensorSpec] = ()
    profiles: Sequence[PlanProfile] = ()
    rule: Padding = field(default_factory=Padding)

    @classmethod
    def of(cls, manifest: Manifest) -> BucketPicker:
        return cls(manifest.bindings.inputs, manifest.profiles, manifest.padding or Padding())

    def fit(self, shapes: Mapping[str, Sequence[int]]) -> Fit:
        """Return how to pad inputs of these shapes up to a bucket (a fixed-shape profile).

        The result is an empty `Fit` if no bucket applies, or if the shapes already match a bucket.
        """
        if not self.rule.dimensions:
            return Fit()
        sizes = {
            name: size
            for spec in self.inputs
            for name, size in zip(spec.shape, shapes[spec.name], strict=False)
            if name in self.rule.dimensions and isinstance(name, str)
        }
        for profile in (each for each in self.profiles if each.pads_from is not None):
            bucket = {name: span.max for name, span in profile.dimensions.items()}
            lowest = bucket | (profile.pads_from or {})
            if all(lowest[name] <= size <= bucket[name] for name, size in sizes.items()) and all(
                spec.shape_at(bucket | sizes) == tuple(shapes[spec.name]) for spec in self.inputs
            ):
                return self._fit(bucket, sizes)
        return Fit()

    def unpadded_shapes(self) -> Iterator[dict[str, Shape]]:
        """Yield input shapes to warm up: those that run as they are, without padding to a bucket.

        The shapes come from the recipe's profiles. A profile that allows more than
        `_MAX_WARM_UP_SHAPES` shapes is skipped.
        """
        for spans in (each.dimensions for each in self.profiles if each.is_the_recipes):
            ranges = [range(span.min, span.max + 1, span.step) for span in spans.values()]
            if math.prod(map(len, ranges)) > _MAX_WARM_UP_SHAPES:
                continue
            for each in product(*ranges):
                sizes = dict(zip(spans, each, strict=True))
                shapes = {spec.name: spec.shape_at(sizes) for spec in self.inputs}
                if not self.fit(shapes).shapes:
                    yield shapes | {s.name: s.values_at(sizes) for s in self.inputs if s.values}

    def _fit(self, bucket: dict[str, int], sizes: dict[str, int]) -> Fit:
        grown = {name: size for name, size in sizes.items() if size < bucket[name]}
        shapes = {s.name: s.shape_at(bucket) for s in self.inputs if grown.keys() & set(s.shape)}
        cuts = {
            name: tuple(slice(grown.get(axis or "")) for axis in axes)
            for name, axes in self.rule.output_axes.items()
            if grown.keys() & set(axes)
        }
        return Fit(shapes, cuts)
