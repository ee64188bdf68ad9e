"""Tasks in child processes, for `-j N` and for recipes that run their own Python.

A process that dies costs its own task only.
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
"""A progress listener that is told the recipe's name first."""


def in_parallel(
    tasks: Sequence[RecipeTask], action: Action, count: int, watch: Watcher, *, verbose: bool
) -> Generator[tuple[int, Outcome]]:
    """Each outcome with its task's index, as they finish. Close the iterator to stop the rest."""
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
                # Reuse keeps torch loaded, but a recipe's own code may have changed anything.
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
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, action, verbose))
        self.task: RecipeTask | None = None
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited, for while it starts
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()

    def begin(self, index: int, task: RecipeTask) -> None:
        self.index, self.task = index, task
        with suppress(OSError):  # it has died, which `receive` reports
            self.pipe.send(task)

    def receive(self, watch: Watcher) -> Outcome | None:
        assert self.task
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            message = self.task.pending.failed_by(_death(self.process.exitcode or 0))
        if not isinstance(message, Outcome):
            watch(self.task.recipe.name, *message)
            return None
        self.task = None
        return message

    def stop(self) -> None:
        """TensorRT's process watches its parent, and goes with it."""
        self.pipe.close()
        if self.task:
            self.process.kill()
        self.process.join()


def _death(code: int) -> ModelError:
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    return ModelError(f"its process {how}", fix="if memory ran out, lower -j")


def _serve(pipe: Any, action: Action, verbose: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(2, 1)  # standard output is for the parent's results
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
