"""Prepares many routes at once, each in a process of its own, and then times one at a time."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any

import torch

from trtbuild.engine.locks import timing_lock
from trtbuild.engine.runtime.cuda import Device

Timer = Callable[[], dict[str, Any]]
Ready = Iterator[Timer]
Route = Callable[[Any, Path], Ready]
"""Takes its subject and a scratch folder."""


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path, help="one line of JSON is added for each figure")
    parser.add_argument("--minutes", type=float, default=120, help="then time what is ready")
    return parser


def race(work: Sequence[tuple[Route, Any]], results: Path, minutes: float) -> list[dict[str, Any]]:
    """The routes that come first get more of the cores. Gives all rows of `results`."""
    context, deadline = multiprocessing.get_context("spawn"), time.time() + 60 * minutes
    barrier, routes = context.Barrier(len(work)), list(dict.fromkeys(route for route, _ in work))
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(name, str(max(1, (os.cpu_count() or 1) // len(work))))
    processes = [
        context.Process(
            target=_run, args=(route, subject, 3 * routes.index(route), results, barrier, deadline)
        )
        for route, subject in work
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    rows = list(map(json.loads, results.read_text().splitlines()))
    if count := sum(row.get("contended", False) for row in rows):
        print(f"{count} figures are unreliable: time ran out while routes were being prepared.\n")
    return rows


def waited(calls: Iterable[Callable[[], object]]) -> list[float]:
    """Milliseconds on the host's clock."""
    times = []
    for call in calls:
        started = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - started))
    return times


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(row), "|")
    print()


def _run(
    route: Route, subject: Any, niceness: int, results: Path, barrier: Any, deadline: float
) -> None:
    """A route that fails leaves a gap in the table, and the others still count."""
    os.nice(niceness)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    started, ready, name = time.time(), [], f"{route.__name__} on {subject}"
    with tempfile.TemporaryDirectory() as folder, Device(0):
        os.environ["TRTBUILD_CACHE_DIR"] = f"{folder}/cache"
        try:
            for each in route(subject, Path(folder)):
                ready.append(each)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(limit=-6)}", file=sys.stderr)
        print(f"{name} is ready after {time.time() - started:.0f} s", file=sys.stderr, flush=True)
        with suppress(BrokenBarrierError):
            barrier.wait(max(deadline - time.time(), 0))
        about = {"model": str(subject), "contended": barrier.broken}
        with timing_lock(0), results.open("a", buffering=1) as file:
            for timed in ready:
                print(json.dumps(about | timed()), file=file)
        with suppress(BrokenBarrierError):
            barrier.wait(300)  # a process that is shutting down disturbs those still timing
