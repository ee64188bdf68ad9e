"""Describes how `Engine` pads calls: up to buckets (fixed-shape profiles), or to a size grid."""

from __future__ import annotations

from pydantic import Field

from trtbuild.records import Record

FEW_SHAPES = 64
"""A profile with at most this many shapes is warmed up whole, and needs no size grid."""


class SizeGrid(Record):
    """The sizes that calls in one dynamic profile are padded up to, so that few shapes remain."""

    profile: int
    sizes: dict[str, tuple[int, ...]]
    most_added: int
    """A call is not padded if that adds more than this to the product of its dimensions' sizes."""


class Padding(Record):
    """Describes how to pad inputs without changing the result."""

    dimensions: tuple[str, ...] = ()
    """The dimensions that may be padded. Padding goes at the end of each."""
    fills: dict[str, float] = Field(default_factory=dict)
    """The value to pad with, by input name."""
    output_axes: dict[str, tuple[str | None, ...]] = Field(default_factory=dict)
    """For each axis of each output, the dimension whose original size it is cut to, or None."""
    refused: dict[str, str] = Field(default_factory=dict)
    """The dimensions that cannot be padded, each with the reason."""
    needs_first_token: tuple[str, ...] = ()
    """The dimensions that may be padded only if no mask of the call hides a first token."""
    largest: dict[str, int] = Field(default_factory=dict)
    """The largest size up to which each dimension's padding was checked."""
    grids: tuple[SizeGrid, ...] = ()


class Bucket(Record):
    sizes: dict[str, int]
    pads_from: dict[str, int]
    """The smallest sizes that are padded up to this bucket."""
    is_auto: bool = False


class Footprint(Record):
    """A plan's file size, GPU memory and warm-up time. The last two need a GPU to measure."""

    plan_bytes: int
    device_memory: int | None = None
    warm_up_s: float | None = None


class BucketCost(Record):
    with_buckets: Footprint
    without_buckets: Footprint
