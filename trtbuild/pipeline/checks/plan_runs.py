"""Runs a plan on the GPU in the worker process, and returns its outputs for an accuracy check."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from trtbuild.accuracy.cpu.session import RunFailed
from trtbuild.data import Arrays, archive
from trtbuild.engine.worker.jobs import Run, RunJob, Runner, RunResult
from trtbuild.engine.worker.process import run_job


def run_on_the_gpu(
    job: RunJob, inputs: Sequence[Arrays], timeout: float | None = None
) -> tuple[list[Run], Iterable[Arrays]]:
    """Run a plan on each set of inputs, possibly several times. Return the runs and their outputs.

    Of many calls in a row to a stateful model, only the last is returned. If a kernel crashes, only
    that run is returned, and reading its outputs raises RunFailed.
    """
    archive.save(job.inputs, inputs)
    result = run_job(job, RunResult, timeout)
    if result.crash:
        return list(result.runs), _failing(f"a kernel crashed with {result.crash}")
    runs, outputs = result.runs, archive.load(job.outputs)[0]
    kept = [
        index
        for index, run in enumerate(runs)
        if run.runner is not Runner.ENGINE_WITH_STATE or runs[index + 1 : index + 2] != (run,)
    ]
    return [runs[index] for index in kept], [outputs[index] for index in kept]


def _failing(reason: str) -> Iterator[Arrays]:
    yield from ()
    raise RunFailed(reason)
