"""Runs one of the programs, and measures its speed and its GPU memory."""

from __future__ import annotations

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

_ROUND = "round: "


@dataclass(frozen=True)
class Run:
    result: np.ndarray
    seconds: float
    """The time of the program's fastest round."""
    peak_megabytes: float
    """The peak GPU memory of the process, as the driver counts it."""
    warm_megabytes: float
    """The peak GPU memory after the first round."""

    def against(self, other: Run) -> str:
        return (
            f"{other.seconds / self.seconds:.2f} times as fast "
            f"({1000 * self.seconds:.1f} ms, {1000 * other.seconds:.1f} ms), "
            f"peak GPU memory {self.peak_megabytes:.0f} MB and {other.peak_megabytes:.0f} MB, "
            f"once warm {self.warm_megabytes:.0f} MB and {other.warm_megabytes:.0f} MB"
        )


def ran(words: list[str], folder: Path) -> Run:
    """Run Python with these arguments. The program prints the time of each round."""
    command, rounds = [sys.executable, *words], []
    with (
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        watching = pool.submit(_gpu_memory, process, rounds)
        for line in process.stdout:
            print(line, end="", file=sys.stderr, flush=True)
            if line.startswith(_ROUND):
                rounds.append(float(line.split()[1]))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(np.load(folder / "result.npy"), min(rounds), *watching.result())


def _gpu_memory(process: subprocess.Popen[str], rounds: list[float]) -> tuple[float, float]:
    """Return the most megabytes that a process held: in all, and once `rounds` has an entry."""
    if not torch.cuda.is_available():
        return 0, 0
    import pynvml

    pynvml.nvmlInit()
    gpu, peak, warm = pynvml.nvmlDeviceGetHandleByIndex(0), 0.0, 0.0
    while process.poll() is None:
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        now = sum(each.usedGpuMemory or 0 for each in users if each.pid == process.pid) / 1e6
        peak, warm = max(peak, now), max(warm, now) if rounds else 0
        time.sleep(0.02)
    return peak, warm
