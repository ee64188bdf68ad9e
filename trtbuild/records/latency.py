"""Defines the results of timing a plan."""

from __future__ import annotations

from typing import Any

from trtbuild.records import Record

MIN_SPEEDUP = 1.02
"""The smallest speed-up that counts as a gain. Anything less is measurement noise."""


class LayerTime(Record):
    name: str
    modules: tuple[str, ...]
    """The module paths, or else the ONNX nodes, that TensorRT fused into this layer."""
    ms: float
    least_ms: float = 0
    """The roofline: the least time for its arithmetic and memory traffic. For a copy it is 0."""
    reason: str = ""

    @property
    def lost_ms(self) -> float:
        return max(self.ms - self.least_ms, 0)


class TorchTiming(Record):
    """The latency of the torch model itself, on the inputs on which its plan was timed."""

    dtype: str
    eager_ms: float
    compiled_ms: float | None = None
    compile_error: str | None = None


class Timing(Record):
    """A plan's latency at one shape. Times are GPU times, and exclude host-device copies."""

    sizes: dict[str, int]
    plan_profile: int
    runs: int
    median_ms: float
    p99_ms: float
    per_second: float
    """The throughput in calls per second, with calls queued back to back."""
    first_run_ms: float
    """The wall time from a loaded plan to its first result."""
    device_memory: int
    """The GPU memory in bytes for the plan, its scratch memory, and its inputs and outputs."""
    layers: tuple[LayerTime, ...] = ()
    """The plan's layers, the most time lost first."""
    torch: TorchTiming | None = None


class Traffic(Record):
    """The latency of calls with mixed shapes through `Engine`, with numpy arrays in and out."""

    calls: int
    shapes: int
    median_ms: float
    p99_ms: float
    slowest_ms: float
    per_second: float


class FormRace(Record):
    """The time of one layer and its neighbours, with and without a speed pass's rewrite."""

    name: str
    """The name of the pass."""
    nodes: tuple[str, ...]
    """The layers that have this size. The first one was timed."""
    module: str
    is_default: bool
    """Whether the target gets the rewrite without `--tune`."""
    rewritten_ms: float | None = None
    plain_ms: float | None = None
    failure: str | None = None


class Trial(Record):
    """One variant that `--tune` tried."""

    settings: dict[str, Any]
    """The changed settings, by dotted recipe key. It is empty for the unchanged recipe."""
    median_ms: float | None = None
    """The geometric mean of the median latencies at the profiles' opt shapes."""
    failure: str | None = None
    chosen: bool = False
    forms: tuple[FormRace, ...] = ()
    """The races of single layers, which are made on the unchanged recipe."""
