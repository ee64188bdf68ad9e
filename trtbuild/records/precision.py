"""Defines the report on which precision each layer got, and why."""

from __future__ import annotations

from pydantic import Field

from trtbuild.records import Record


class NodePrecision(Record):
    node: str
    op: str
    module: str
    precision: str


class KeptNode(NodePrecision):
    """A node that is kept in a higher precision than the recipe requested."""

    reason: str


class LayerPrecision(NodePrecision):
    """The precision of one convolution, matmul or attention layer."""

    compute_share: float
    sensitivity: float | None = None
    """The fraction of the tolerance used if only this layer is lowered. None with no search."""


class SlowerLayers(Record):
    """Layers that stay in fp16 for speed, with their profiled time in 8 bits and in fp16."""

    modules: str
    """Their module path with `*` for each block's number, or else their op."""
    nodes: tuple[str, ...]
    quantized_ms: float
    fp16_ms: float


class Calibrated(Record):
    """Summarizes the calibration of a quantized graph."""

    runs: int = 0
    """How many samples or batches were measured."""
    method: str | None = None
    tensors: int = 0
    """The number of tensors that need a calibrated range."""
    imported: int | None = None
    """The number of tensors whose range came from `calibration.cache`."""
    smoothed: int = 0
    compensated: int = 0
    """The number of weight tensors that were rounded with error compensation, as in GPTQ."""


class PrecisionReport(Record):
    requested: str
    compute_share: dict[str, float]
    """The fraction of the compute in each precision, at the first profile's opt shape."""
    layers: tuple[LayerPrecision, ...] = ()
    kept: tuple[KeptNode, ...] = ()
    clamped_masks: tuple[str, ...] = ()
    calibration: Calibrated = Calibrated()
    trials: int = 0
    """How many graphs the accuracy search tried."""
    keep: dict[str, str] = Field(default_factory=dict)
    """The `keep` block that reproduces the accuracy search's result without searching."""
    warnings: tuple[str, ...] = ()
