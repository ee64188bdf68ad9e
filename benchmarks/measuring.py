"""Measures the CPU time and memory of a command, with its child processes. Linux only."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TRTBUILD = [sys.executable, "-m", "trtbuild"]


@dataclass(frozen=True)
class Cost:
    succeeded: bool
    seconds: float
    """The CPU time."""
    megabytes: float
    """The peak memory of all the command's processes together."""

    def __str__(self) -> str:
        failure = "" if self.succeeded else ", FAILED"
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB{failure}"

    def over(self, other: Cost) -> str:
        time, memory = self.seconds / other.seconds, self.megabytes / other.megabytes
        return f"time {time:.2f}, memory {memory:.2f}"


def cost_of(command: list[Any], folder: Path) -> Cost:
    """Run and measure a command in `folder`, which also holds its `log.txt` and its `cache`."""
    environment = os.environ | {"TRTBUILD_CACHE_DIR": str(folder / "cache")}
    with (folder / "log.txt").open("w") as log:
        words = list(map(str, command))
        process = subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)
    peak = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        found = list(_memory(process.pid))
        peak = max([peak, sum(now for now, _ in found), *(most for _, most in found)])
        time.sleep(0.05)
    _, status, usage = ended
    return Cost(status == 0, usage.ru_utime + usage.ru_stime, peak * 1024 / 1e6)


def _memory(pid: int) -> Iterator[tuple[int, int]]:
    """Yield the current and peak resident memory in KiB, of a process and of each descendant."""
    with suppress(OSError, KeyError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        fields = {key: value for key, value, *_ in (f"{line} -".split() for line in lines)}
        yield int(fields["VmRSS:"]), int(fields["VmHWM:"])
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield from _memory(int(child))
