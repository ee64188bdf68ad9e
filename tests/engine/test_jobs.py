"""Most jobs need a GPU, so nothing else in CI would notice a job whose handler is missing."""

import importlib
import pkgutil

from trtbuild.engine import worker
from trtbuild.engine.worker.jobs import Job


def subclasses(kind):
    for each in kind.__subclasses__():
        yield each
        yield from subclasses(each)


def test_every_job_names_the_module_that_handles_it():
    modules = {
        each.name: importlib.import_module(f"{worker.__name__}.{each.name}")
        for each in pkgutil.iter_modules(worker.__path__)
    }
    jobs = [each for each in subclasses(Job) if hasattr(each, "handler")]
    assert len(jobs) >= 7
    for job in jobs:
        assert modules[job.handler].handle.__annotations__["job"] == job.__name__
