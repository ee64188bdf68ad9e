"""Runs tasks in child processes, for `-j N` and for recipes that run the user's Python.

If a process dies, only its current task fails. Recipes that name one program share a process, so
that the program runs once.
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
from trtbuild.recipe.paths import program_of
from trtbuild.report.outcome import Outcome
from trtbuild.tracking.program import sharing_a_run

Watcher = Callable[[str, str, int, int], None]
"""A progress listener that takes the recipe's name, the activity, and steps done and total."""
_Group = list[tuple[int, RecipeTask]]
"""Tasks that one process performs in turn, each with its index."""


def in_parallel(
    tasks: Sequence[RecipeTask], action: Action, count: int, watch: Watcher, *, verbose: bool
) -> Generator[tuple[int, Outcome]]:
    """Run `action` on the tasks in up to `count` child processes.

    Yield each task's index and outcome as it finishes. Closing the generator stops all remaining
    tasks.
    """
    waiting = _grouped(tasks)[::-1]
    workers: list[_Worker] = []
    try:
        while waiting or any(worker.pending for worker in workers):
            while waiting and len(workers) < count:
                workers.append(_Worker(action, verbose))
                workers[-1].begin(waiting.pop())
            ready = wait([worker.pipe for worker in workers if worker.pending])
            for worker in [each for each in workers if each.pipe in ready]:
                if (finished := worker.receive(watch)) is None:
                    continue
                yield finished
                if worker.pending and not worker.has_died:
                    continue
                if worker.pending:
                    waiting.append(worker.pending)
                # Reusing a worker saves importing torch again, but user code may have altered it.
                is_clean = not tasks[finished[0]].recipe.runs_python
                if waiting and is_clean and worker.process.is_alive():
                    worker.begin(waiting.pop())
                else:
                    worker.stop()
                    workers.remove(worker)
    finally:
        for worker in workers:
            worker.stop()


def _grouped(tasks: Sequence[RecipeTask]) -> list[_Group]:
    """Put the tasks that take their models from one program together, and each other one alone."""
    groups: dict[object, _Group] = {}
    for index, task in enumerate(tasks):
        groups.setdefault(program_of(task.recipe) or index, []).append((index, task))
    return list(groups.values())


class _Worker:
    def __init__(self, action: Action, verbose: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, child_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(child_end, action, verbose))
        self.pending: _Group = []
        self.has_died = False
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The child inherits this.
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        child_end.close()

    def begin(self, group: _Group) -> None:
        self.pending = group
        with suppress(OSError):  # If the process has died, `receive` reports that.
            self.pipe.send([task for _, task in group])

    def receive(self, watch: Watcher) -> tuple[int, Outcome] | None:
        """Read one message from the child process. Return a finished task's index and outcome.

        A progress message is passed to `watch`, and the result is then None.
        """
        index, task = self.pending[0]
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            self.has_died = True
            message = task.pending.failed_by(_crash_error(self.process.exitcode or 0))
        if not isinstance(message, Outcome):
            watch(task.recipe.name, *message)
            return None
        self.pending = self.pending[1:]
        return index, message

    def stop(self) -> None:
        """End this child process. Any TensorRT worker that it started notices, and exits too."""
        self.pipe.close()
        if self.pending:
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
                tasks = pipe.recv()
            except EOFError:
                return
            with sharing_a_run(task.recipe.model.module for task in tasks):
                for task in tasks:
                    pipe.send(task.perform(action, verbose=verbose))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
