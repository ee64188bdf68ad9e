"""Runs work in a second thread, and stops it when its result is no longer wanted.

Threads pay off here, since onnxruntime releases the GIL and TensorRT runs in a child process.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Generic, TypeVar

from trtbuild import progress, stopwatch

T = TypeVar("T")
_POLL_S = 0.1  # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.


class Cancelled(BaseException):
    """Unwinds a cancelled task. Like KeyboardInterrupt, it passes through `except Exception`."""


class _Control:
    """The state that a task's thread shares with the thread that started it."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.steps: queue.SimpleQueue[tuple[str, int, int] | None] = queue.SimpleQueue()
        """The progress that has not been reported yet. None wakes the reader at the end."""
        self.interrupts: list[Callable[[], object]] = []

    def hear(self, activity: str, done: int, total: int) -> None:
        self.raise_if_cancelled()
        self.steps.put((activity, done, total))

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Cancelled


_control: ContextVar[_Control | None] = ContextVar("control", default=None)


class Task(Generic[T]):
    """Calls `work` in a new thread, which inherits the caller's context variables.

    Leaving the task's `with` block cancels it. Its progress is held back until someone waits for
    it, so a listener hears one activity at a time, and always in the listener's own thread.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self._control = _Control()
        self._future: futures.Future[T] = futures.Future()
        threading.Thread(target=copy_context().run, args=[self._run, work], daemon=True).start()

    def __enter__(self) -> Task[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def wait(self) -> None:
        """Wait until the work has returned or raised, and report its progress meanwhile.

        If another task is waiting, cancelling that task ends its wait.
        """
        waiter = _control.get()
        with stopwatch.stage(None):
            while not (self._future.done() and self._control.steps.empty()):
                if waiter:
                    waiter.raise_if_cancelled()
                with suppress(queue.Empty):
                    if step := self._control.steps.get(timeout=_POLL_S):
                        progress.step(*step)

    def result(self) -> T:
        """Wait for the work, and return its result or raise its error."""
        self.wait()
        return self._future.result()

    def cancel(self) -> None:
        """Cancel the work, and wait until it has stopped.

        It stops at its next progress report, or at once if it is inside an `interruptible` block.
        """
        self._control.is_cancelled = True
        for interrupt in list(self._control.interrupts):
            interrupt()
        futures.wait([self._future])

    def _run(self, work: Callable[[], T]) -> None:
        _control.set(self._control)
        stopwatch.detach()
        try:
            with progress.listening(self._control.hear):
                self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)
        self._control.steps.put(None)


@contextmanager
def interruptible(interrupt: Callable[[], object]) -> Iterator[None]:
    """Make a blocking call cancellable: cancelling the task inside this block calls `interrupt`.

    `interrupt` must unblock the call, for example by killing the child process that it waits for.
    """
    if (control := _control.get()) is None:
        yield
        return
    control.interrupts.append(interrupt)
    try:
        control.raise_if_cancelled()
        yield
    finally:
        control.interrupts.remove(interrupt)
        control.raise_if_cancelled()  # This replaces any error that the interrupt caused.
