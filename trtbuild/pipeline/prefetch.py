"""Prefetches a stage, such as the plan: runs it in the background, while the graph is checked.

A prefetch only fills the cache. The build later asks for the same stages in its usual order, and
finds them there. So a prefetch may fail or be cancelled at any point without changing any result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trtbuild import background, machine
from trtbuild.cache.store import Entry
from trtbuild.records.stages import SOURCE_GRAPH, Exported
from trtbuild.stopwatch import Stage
from trtbuild.tracking import file_reads

_MOST_WEIGHTS = 1 << 30  # With more weights than this, a low peak memory matters more than time.
_COPIES = 3  # A stage holds about this many copies of the weights and the cases.
_OTHER_MEMORY = 2 << 30  # This is for the libraries and the activations.
Job = tuple[str, Stage]
"""The name of a part, and the stage to run for it."""


def has_room_to_overlap(exported: Entry[Exported], stages: int = 2) -> bool:
    """Return whether this machine has the cores and memory to run stages on a graph at once."""
    files = exported.files.values()
    weights = sum(file.bytes for file in files if SOURCE_GRAPH in file.name)
    needed = stages * _COPIES * sum(file.bytes for file in files) + _OTHER_MEMORY
    return weights <= _MOST_WEIGHTS and machine.cores() >= stages and needed <= machine.memory()


class Prefetcher:
    """Runs stages ahead of time in background threads, at most one thread for each job."""

    def __init__(self) -> None:
        self._tasks: dict[Job, background.Task[object]] = {}

    @contextmanager
    def running(self, job: Job, work: Callable[[], object]) -> Iterator[None]:
        """Start `work` in the background, cancelling any earlier task for the same job.

        The work continues after the `with` block ends, unless the block raises.
        """
        self._cancel(job)
        with file_reads.unrecorded():  # The files that it reads are not inputs of this stage.
            self._tasks[job] = background.Task(work)
        try:
            yield
        except BaseException:
            self._cancel(job)
            raise

    def wait_for(self, job: Job) -> None:
        if task := self._tasks.get(job):
            task.wait()

    def wait(self) -> None:
        """Wait for all background work to end, so that the caller has the GPU to itself."""
        for task in self._tasks.values():
            task.wait()

    def close(self) -> None:
        for job in list(self._tasks):
            self._cancel(job)

    def _cancel(self, job: Job) -> None:
        if task := self._tasks.pop(job, None):
            task.cancel()
