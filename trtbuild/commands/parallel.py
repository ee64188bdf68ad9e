"""Runs tasks in child processes, for `-j N` and for recipes that run the user's Python.

If a process dies, only its current task fails.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from trtbuild import progress
from trtbuild.commands.tasks import Action, RecipeTask
from trtbuild.errors import ModelError
from trtbuild.report.outcome import Outcome

Watcher = Callable[[str, str, int, int], None]
"""A progress listener that takes the recipe's name, the activity, and steps done and total."""


def in_parallel(
    tasks: Sequence[RecipeTask], action: Action, count: int, watch: Watcher, *, verbose: bool
) -> Generator[tuple[int, Outcome]]:
    """Run `action` on the tasks in up to `count` child processes.

    Yield each task's index and outcome as it finishes. Closing the generator stops all remaining
    tasks.
    """
    waiting = list(enumerate(tasks))[::-1]
    workers: list[_Worker] = []
    try:
        while waiting or any(worker.task for worker in workers):
            while waiting and len(workers) < count:
                workers.append(_Worker(action, verbose))
                workers[-1].begin(*waiting.pop())
            ready = wait([worker.pipe for worker in workers if worker.task])
            for worker in [each for each in workers if each.pipe in ready]:
                if (outcome := worker.receive(watch)) is None:
                    continue
                yield worker.index, outcome
                # Reusing a worker saves importing torch again, but user code may have altered it.
                is_clean = not tasks[worker.index].recipe.runs_python
                if waiting and is_clean and worker.process.is_alive():
                    worker.begin(*waiting.pop())
                else:
                    worker.stop()
                    workers.remove(worker)
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, action: Action, verbose: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(child_end, action, verbose))
        self.task: RecipeTask | None = None
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The child inherits this.
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        child_end.close()

    def begin(self, index: int, task: RecipeTask) -> None:
        self.index, self.task = index, task
        with suppress(OSError):  # If the process has died, `receive` reports that.
            self.pipe.send(task)

    def receive(self, watch: Watcher) -> Outcome | None:
        """Read one message from the child process. Return the task's outcome if it has finished.

        A progress message is passed to `watch`, and the result is then None.
        """
        assert self.task
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            message = self.task.pending.failed_by(_crash_error(self.process.exitcode or 0))
        if not isinstance(message, Outcome):
            watch(self.task.recipe.name, *message)
            return None
        self.task = None
        return message

    def stop(self) -> None:
        """End this child process. Any TensorRT worker that it started notices, and exits too."""
        self.pipe.close()
        if self.task:
            self.process.kill()
        self.process.join()


def _crash_error(code: int) -> ModelError:
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    return ModelError(
        f"the recipe's process {how}",
        fix="if memory ran out, run fewer recipes at once with a lower -j",
    )


def _serve(pipe: Any, action: Action, verbose: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(2, 1)  # Standard output is reserved for the parent's results.
    with progress.listening(lambda *step: pipe.send(step)):
        while True:
            try:
                task = pipe.recv()
            except EOFError:
                return
            pipe.send(task.perform(action, verbose=verbose))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
