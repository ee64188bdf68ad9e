"""Measures the wall-clock latency of calls with mixed shapes, as a server would make them."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from trtbuild import progress
from trtbuild.data import Arrays, archive
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.worker.jobs import CallJob
from trtbuild.engine.worker.loading import load_caller, with_plan_dtypes
from trtbuild.records import Record
from trtbuild.records.latency import Traffic


class TrafficJob(CallJob):
    handler = "traffic"
    inputs: Path
    """An archive of input sets. Each call picks one at random."""
    calls: int
    times_kernels: ClassVar[bool] = True


class TrafficResult(Record):
    warm_up_s: tuple[float, ...]
    """The warm-up time of each profile, in seconds."""
    device_memory: int
    traffic: Traffic | None = None


def handle(trt: Any, job: TrafficJob) -> TrafficResult:
    with Device(0) as device:
        free = device.free_memory()
        progress.step("warming up")
        caller = load_caller(trt, job, device)
        warm_up_s = tuple(caller.warm_up())
        groups = [with_plan_dtypes(each, caller.interface) for each in archive.load(job.inputs)[0]]
        traffic = _replay(caller, groups, job.calls) if job.calls else None
        memory = max(free - device.free_memory(), 0)
        caller.plan.keep_kernels()
    return TrafficResult(warm_up_s=warm_up_s, device_memory=memory, traffic=traffic)


def _replay(caller: Caller, groups: Sequence[Arrays], calls: int) -> Traffic:
    progress.step("replaying mixed shapes")
    times = []
    for inputs in random.Random(0).choices(groups, k=calls):
        started = time.perf_counter()
        caller(inputs)
        times.append(1000 * (time.perf_counter() - started))
    return Traffic(
        calls=calls,
        shapes=len(groups),
        median_ms=statistics.median(times),
        p99_ms=sorted(times)[int(0.99 * calls)],
        slowest_ms=max(times),
        per_second=1000 / statistics.fmean(times),
    )
