"""Tries to build a plan in the worker process, and reports a crash as a builder error."""

from __future__ import annotations

from trtbuild.engine.worker.jobs import BuildJob, Built, Complaint
from trtbuild.engine.worker.process import Died, run_job


def attempt(job: BuildJob, timeout: float | None) -> Built:
    """Run a build job. A crash is returned as a builder error, but a timeout or OOM kill raises."""
    try:
        return run_job(job, Built, timeout)
    except Died as error:
        crash = Complaint(message=error.what, crash=error.signal or "exit")
        return Built(version="", blockers=(crash,))
