"""How fast a plan is."""

from __future__ import annotations

from typing import Any

from trtbuild.records import Record

WORTH_KEEPING = 1.02  # a smaller gain is noise


class LayerTime(Record):
    name: str
    modules: tuple[str, ...]
    """The module paths, or else the ONNX nodes, that TensorRT fused into this layer."""
    ms: float


class Timing(Record):
    """One shape. Times are on the GPU, without the copies to and from it."""

    sizes: dict[str, int]
    plan_profile: int
    runs: int
    median_ms: float
    p99_ms: float
    per_second: float
    """Calls, queued back to back."""
    first_run_ms: float
    """From a loaded plan to its first result, on the host's clock."""
    device_memory: int
    """Bytes that the plan, its scratch memory and its inputs and outputs took."""
    layers: tuple[LayerTime, ...] = ()


class Traffic(Record):
    """Calls of mixed shapes through `Engine`, from numpy arrays to numpy arrays."""

    calls: int
    shapes: int
    median_ms: float
    p99_ms: float
    slowest_ms: float
    per_second: float


class Trial(Record):
    """One variant that `--tune` tried."""

    settings: dict[str, Any]
    """By dotted recipe key. Empty for the recipe as it is written."""
    median_ms: float | None = None
    """The geometric mean over the profiles' opt shapes."""
    failure: str | None = None
    chosen: bool = False
