"""Exact profiles for the sizes that calls are padded up to."""

from __future__ import annotations

from pydantic import Field

from trtbuild.records import Record


class Padding(Record):
    """How a call grows to a bucket with no change to its result, as the build has checked."""

    dimensions: tuple[str, ...] = ()
    """Those along which a call may be padded, at their end."""
    fills: dict[str, float] = Field(default_factory=dict)
    """By input, the value of its padding."""
    output_axes: dict[str, tuple[str | None, ...]] = Field(default_factory=dict)
    """By output, the dimension that each axis is cut back to, or None."""
    refused: dict[str, str] = Field(default_factory=dict)
    """By dimension, why padding it would change the result."""


class Bucket(Record):
    sizes: dict[str, int]
    pads_from: dict[str, int]
    """The smallest sizes that are padded up to it."""
    is_auto: bool = False


class Footprint(Record):
    """What a plan takes. Only a GPU can tell the last two."""

    plan_bytes: int
    device_memory: int | None = None
    warm_up_s: float | None = None


class BucketCost(Record):
    with_buckets: Footprint
    without_buckets: Footprint
