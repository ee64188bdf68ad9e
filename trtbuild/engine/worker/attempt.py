"""Tries to build a plan in the worker process, and reports a crash as a builder error."""

from __future__ import annotations

from trtbuild.engine.worker.jobs import BuilderError, BuildJob, BuildResult
from trtbuild.engine.worker.process import WorkerCrashed, run_job


def attempt(job: BuildJob, timeout: float | None) -> BuildResult:
    """Run a build job. A crash is returned as a builder error, but a timeout or OOM kill raises."""
    try:
        return run_job(job, BuildResult, timeout)
    except WorkerCrashed as error:
        crash = BuilderError(message=error.what, crash=error.signal or "exit")
        return BuildResult(version="", blockers=(crash,))
