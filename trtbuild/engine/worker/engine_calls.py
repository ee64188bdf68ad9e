"""Runs a sequence of calls through `Engine`, to check a build with several plans end to end."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from trtbuild import progress
from trtbuild.data import archive
from trtbuild.engine.runtime.engine import Engine
from trtbuild.engine.worker.jobs import Job
from trtbuild.records import Record


class CallsJob(Job):
    """A worker job that runs saved inputs through `Engine` in order, and saves the outputs.

    The inherited `plan` field holds the path of the build's manifest, and not of a plan.
    """

    handler = "engine_calls"
    inputs: Path
    """An archive of input sets, each tagged with whether it continues the previous call."""
    outputs: Path
    cache: Path
    """The build's cache folder, which has the kernels compiled while each plan was checked."""


class CallsResult(Record):
    pass


def handle(trt: Any, job: CallsJob) -> CallsResult:
    os.environ["TRTBUILD_CACHE_DIR"] = str(job.cache)
    options = job.options
    model = Engine(job.plan, plugins=options.plugins, trusted=options.version_compatible)
    calls, results = list(zip(*archive.load(job.inputs), strict=True)), []
    for inputs, continues in progress.track("calling the plans as `Engine` does", calls):
        if not continues:
            model.reset()
        results.append(model(inputs))
    archive.save(job.outputs, results)
    return CallsResult()
