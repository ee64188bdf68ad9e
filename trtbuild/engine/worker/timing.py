"""Times a plan with CUDA events."""

from __future__ import annotations

import json
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from trtbuild import progress
from trtbuild.data import Arrays, archive
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device, time_each
from trtbuild.engine.runtime.loaded_plan import LoadedPlan
from trtbuild.engine.worker.jobs import CallJob
from trtbuild.engine.worker.loading import bucket_picker_of, load_engine, with_plan_dtypes
from trtbuild.records import Record
from trtbuild.records.latency import Timing

WARM_UP_S, MEASURED_S = 0.2, 1.0
_RUNS = range(20, 10_001)
_PROFILED_RUNS = 20
_NO_KERNELS = ("NoOp", "shape_call", "signal", "wait")


class TimingJob(CallJob):
    handler = "timing"
    inputs: Path
    """An archive of input sets, each tagged with its dimension sizes."""
    layers: bool = False
    times_kernels: ClassVar[bool] = True


class ProfiledLayer(Record):
    name: str
    nodes: tuple[str, ...]
    """The ONNX nodes that TensorRT says it fused into this layer."""
    dtype: str
    """TensorRT's name for the dtype of the layer's first input, such as `Half`."""
    ms: float


class TimingResult(Record):
    timings: tuple[Timing, ...]
    layers: tuple[tuple[ProfiledLayer, ...], ...]
    """The plan's layers for each set of inputs, if the job asks for them."""


def handle(trt: Any, job: TimingJob) -> TimingResult:
    groups, sizes = archive.load(job.inputs)
    cases = list(zip(groups, sizes, strict=True))
    with Device(0) as device:
        timings = [_time(trt, job, device, *case) for case in progress.track("timing", cases)]
        layers = []
        if job.layers:
            engine = load_engine(trt, job)
            layers = [_layers(trt, engine, job, device, inputs) for inputs in groups]
    return TimingResult(timings=tuple(timings), layers=tuple(layers))


def measure(
    device: Device, work: Callable[[], object], stream: int, seconds: float = MEASURED_S
) -> list[float]:
    """Warm up, then call `work` for about `seconds`, and return each call's milliseconds."""
    deadline = time.perf_counter() + WARM_UP_S
    while True:
        estimate = statistics.median(time_each(device, work, stream, 5))
        if time.perf_counter() > deadline:
            break
    count = min(max(round(1000 * seconds / max(estimate, 1e-3)), _RUNS[0]), _RUNS[-1])
    return time_each(device, work, stream, count)


def _time(trt: Any, job: TimingJob, device: Device, inputs: Arrays, sizes: Any) -> Timing:
    """Measure a plan's latency on one set of inputs.

    The plan is loaded afresh, so that its GPU memory and its first run can be measured too.
    """
    free = device.free_memory()
    engine = load_engine(trt, job)
    plan = LoadedPlan(trt, engine, device, graphs=True, specialization="EAGER")
    caller = Caller(plan, bucket_picker_of(job))
    inputs = with_plan_dtypes(inputs, caller.interface)
    started = time.perf_counter()
    caller(inputs)
    first_run = time.perf_counter() - started
    prepared, launch = caller.replay(inputs)
    times = measure(device, launch, caller.stream)
    return Timing(
        sizes=sizes,
        plan_profile=prepared.context.profile,
        runs=len(times),
        median_ms=statistics.median(times),
        p99_ms=statistics.quantiles(times, n=100, method="inclusive")[-1],
        per_second=1000 / statistics.fmean(times),
        first_run_ms=1000 * first_run,
        device_memory=max(free - device.free_memory(), 0),
    )


def _layers(
    trt: Any, engine: Any, job: TimingJob, device: Device, inputs: Arrays
) -> tuple[ProfiledLayer, ...]:
    """Time each TensorRT layer, with CUDA graphs off since the profiler cannot see inside them."""
    runs: list[defaultdict[str, float]] = []

    class Profiler(trt.IProfiler):
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            runs[-1][layer_name] += ms  # A layer in a loop is reported for each trip.

    plan = LoadedPlan(trt, engine, device, graphs=False, specialization="EAGER")
    caller = Caller(plan, bucket_picker_of(job))
    prepared, launch = caller.replay(with_plan_dtypes(inputs, caller.interface))
    prepared.context.handle.profiler = Profiler()
    for _ in range(_PROFILED_RUNS):
        runs.append(defaultdict(float))
        launch()
        device.wait(caller.stream)
    inspector = engine.create_engine_inspector()
    inspector.execution_context = prepared.context.handle
    described = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    details = {each["Name"]: each for each in described["Layers"] if isinstance(each, dict)}
    times = {name: statistics.median(run[name] for run in runs) for name in list(runs[0])}
    return tuple(
        _profiled(name, details.get(name, {}), ms)
        for name, ms in times.items()
        if ms and details.get(name, {}).get("LayerType") not in _NO_KERNELS
    )


def _profiled(name: str, details: dict[str, Any], ms: float) -> ProfiledLayer:
    first: dict[str, str] = next(iter(details.get("Inputs", [])), {})
    return ProfiledLayer(
        name=name,
        nodes=tuple(re.findall(r"\[ONNX Layer: (.*?)\]", details.get("Metadata", ""))),
        dtype=first.get("Datatype") or first.get("Format/Datatype", ""),
        ms=ms,
    )
