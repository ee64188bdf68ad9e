"""What lowering the precision did."""

from __future__ import annotations

from trtbuild.records import Record


class KeptNode(Record):
    """A node that stays above the requested precision."""

    node: str
    op: str
    module: str
    precision: str
    reason: str


class PrecisionReport(Record):
    requested: str
    compute_share: dict[str, float]
    """The share of the arithmetic done at each precision, at the first profile's opt shape."""
    kept: tuple[KeptNode, ...] = ()
    clamped_masks: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
