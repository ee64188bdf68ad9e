"""Limits the search for layers to keep in higher precision, by number of trials and by time."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from trtbuild import progress

T = TypeVar("T")


@dataclass
class Budget:
    """Runs and counts trials, until `verify.max_trials` or `verify.max_seconds` is used up."""

    most_trials: int
    deadline: float
    """The `time.monotonic()` value at which the search stops."""
    trials: int = 0
    shortage: str | None = None
    """The key under `verify` whose limit has made the search skip a trial that it needed."""

    @property
    def trials_left(self) -> int:
        return self.most_trials - self.trials if time.monotonic() < self.deadline else 0

    @property
    def nearest_limit(self) -> str:
        return "max_trials" if time.monotonic() < self.deadline else "max_seconds"

    def trial(self, measure: Callable[[], T], otherwise: T) -> T:
        """Return `measure()` and count one trial, or return `otherwise` if none is left."""
        if not self.trials_left:
            self.shortage = self.nearest_limit
            return otherwise
        progress.step(
            "searching for the layers to keep in higher precision", self.trials, self.most_trials
        )
        self.trials += 1
        with progress.listening(lambda *_: None):  # A trial's passes would hide the search's step.
            return measure()

    @contextmanager
    def part(self, fraction: float) -> Iterator[Budget]:
        """Yield a smaller budget with this fraction of the remaining trials and time.

        The trials that it uses are charged to this budget.
        """
        now = time.monotonic()
        most_trials = self.trials + int(fraction * self.trials_left)
        deadline = now + fraction * (self.deadline - now)
        yield (part := replace(self, most_trials=most_trials, deadline=deadline))
        self.trials, self.shortage = part.trials, part.shortage
