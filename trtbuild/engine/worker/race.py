"""Times two plans alternately, so that GPU load or throttling affects both equally."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from trtbuild import progress
from trtbuild.data import Arrays, archive
from trtbuild.engine.locks import timing_lock
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device, time_each
from trtbuild.engine.worker.jobs import CallJob
from trtbuild.engine.worker.loading import load_caller, with_plan_dtypes
from trtbuild.records import Record

_TURNS, _LAUNCHES = 3, 7


class RaceJob(CallJob):
    handler = "race"
    rival: CallJob
    inputs: Path
    """The path of an archive with one set of inputs for each shape."""


class RaceResult(Record):
    milliseconds: tuple[tuple[float, float], ...]
    """For each set of inputs, the median latency of the plan and of the rival plan."""


def handle(trt: Any, job: RaceJob) -> RaceResult:
    with Device(0) as device:
        callers = [
            load_caller(trt, each, device, specialization="EAGER") for each in (job, job.rival)
        ]
        groups = [
            with_plan_dtypes(each, callers[0].interface) for each in archive.load(job.inputs)[0]
        ]
        for inputs in progress.track("compiling kernels", groups):
            for caller in callers:
                caller(inputs)
        with timing_lock(0):
            times = [
                _time_alternately(callers, inputs) for inputs in progress.track("timing", groups)
            ]
        callers[0].plan.keep_kernels()
    return RaceResult(milliseconds=tuple(times))


def _time_alternately(callers: list[Caller], inputs: Arrays) -> tuple[float, float]:
    launches = [caller.replay(inputs)[1] for caller in callers]
    times: tuple[list[float], list[float]] = [], []
    for _ in range(_TURNS):
        for caller, launch, measured in zip(callers, launches, times, strict=True):
            measured += time_each(caller.device, launch, caller.stream, _LAUNCHES)
    return statistics.median(times[0]), statistics.median(times[1])
