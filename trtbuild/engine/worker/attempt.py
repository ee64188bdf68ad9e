"""One try at a plan."""

from __future__ import annotations

from trtbuild.engine.worker.jobs import BuildJob, Built, Complaint
from trtbuild.engine.worker.process import Died, run_job


def attempt(job: BuildJob, timeout: float | None) -> Built:
    """A crash is a complaint like any other. Running out of time or memory stays an error."""
    try:
        return run_job(job, Built, timeout)
    except Died as death:
        crash = Complaint(message=death.what, crash=death.signal or "exit")
        return Built(version="", blockers=(crash,))
