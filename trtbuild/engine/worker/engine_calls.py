"""Makes a series of calls through `Engine`, as a user of a build with parts does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtbuild import progress
from trtbuild.data import archive
from trtbuild.engine.runtime.engine import Engine
from trtbuild.engine.worker.jobs import Job
from trtbuild.records import Record


class CallsJob(Job):
    """Its `plan` is the build's manifest."""

    handler = "engine_calls"
    inputs: Path
    """An archive of input sets, described by whether each goes on from the one before."""
    outputs: Path


class Called(Record):
    pass


def handle(trt: Any, job: CallsJob) -> Called:
    options = job.options
    model = Engine(job.plan, plugins=options.plugins, trusted=options.version_compatible)
    calls, results = list(zip(*archive.load(job.inputs), strict=True)), []
    for inputs, continues in progress.track("calling the plans as `Engine` does", calls):
        if not continues:
            model.reset()
        results.append(model(inputs))
    archive.save(job.outputs, results)
    return Called()
