"""What lowering the precision did."""

from __future__ import annotations

from pydantic import Field

from trtbuild.records import Record


class NodePrecision(Record):
    node: str
    op: str
    module: str
    precision: str


class KeptNode(NodePrecision):
    """A node that stays above the requested precision."""

    reason: str


class LayerPrecision(NodePrecision):
    """A convolution, a product or an attention."""

    compute_share: float
    sensitivity: float | None = None
    """The share of the allowed error that lowering it alone uses. None with no search."""


class Calibrated(Record):
    runs: int = 0
    """How many samples or batches were measured."""
    method: str | None = None
    tensors: int = 0
    """How many need a range, to be quantized."""
    imported: int | None = None
    """How many of those had one in `calibration.cache`."""
    smoothed: int = 0
    compensated: int = 0
    """How many weights were rounded by the error of their layer's result."""


class PrecisionReport(Record):
    requested: str
    compute_share: dict[str, float]
    """The share of the arithmetic done at each precision, at the first profile's opt shape."""
    layers: tuple[LayerPrecision, ...] = ()
    kept: tuple[KeptNode, ...] = ()
    clamped_masks: tuple[str, ...] = ()
    calibration: Calibrated = Calibrated()
    trials: int = 0
    """How many graphs the accuracy search tried."""
    keep: dict[str, str] = Field(default_factory=dict)
    """After a search, the `keep` block that gives the same graph without one."""
    warnings: tuple[str, ...] = ()
