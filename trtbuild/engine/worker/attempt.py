"""Tries to build a plan in the worker process, and reports a crash as a builder error."""

from __future__ import annotations

from trtbuild.engine.worker.jobs import BuilderError, BuildJob, BuildResult
from trtbuild.engine.worker.process import WorkerCrashed, run_job


def attempt(job: BuildJob, timeout: float | None) -> BuildResult:
    """Build a plan in a worker process, and return the result with any errors from TensorRT.

    If the worker crashes, the crash is returned as one of those errors. A timeout or an
    out-of-memory kill raises instead.
    """
    try:
        return run_job(job, BuildResult, timeout)
    except WorkerCrashed as error:
        crash = BuilderError(message=error.what, crash=error.signal or "exit")
        return BuildResult(version="", blockers=(crash,))
