"""Prepares many routes at once, each in a process of its own, and then times one at a time."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from trtbuild.engine.locks import timing_lock
from trtbuild.engine.runtime.cuda import Device

Timer = Callable[[], dict[str, Any]]
Ready = Iterator[Timer]
Route = Callable[[Any, Path], Ready]
"""Prepares one way to run a subject, given a scratch folder, and yields its timers."""


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path, help="one line of JSON is added for each figure")
    parser.add_argument("--minutes", type=float, default=120, help="then stop what is not ready")
    return parser


def race(work: Sequence[tuple[Route, Any]], results: Path, minutes: float) -> list[dict[str, Any]]:
    """Prepare and time the routes, and return all rows of `results`.

    The routes that come first get more of the cores. One that is not ready after `minutes` is
    stopped, so that no figure is taken while anything else runs.
    """
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + 60 * minutes
    routes = list(dict.fromkeys(route for route, _ in work))
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(name, str(max(1, (os.cpu_count() or 1) // len(work))))
    with ExitStack() as stack:
        started = []
        for route, subject in work:
            ours, theirs = context.Pipe()
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            arguments = route, subject, 3 * routes.index(route), folder, theirs
            (process := context.Process(target=_run, args=arguments)).start()
            theirs.close()
            stack.callback(_stop, process)
            started.append((f"{route.__name__} on {subject}", process, ours))
        ready = []
        for name, process, pipe in started:
            if pipe.poll(max(deadline - time.monotonic(), 0)):
                ready.append((name, pipe))
            else:
                _stop(process)
                print(f"{name} was late, and was stopped", file=sys.stderr)
        with results.open("a", buffering=1) as file:
            for name, pipe in ready:
                try:
                    pipe.recv()
                    pipe.send("time")
                    file.writelines(f"{json.dumps(row)}\n" for row in pipe.recv())
                except EOFError:
                    print(f"{name} died", file=sys.stderr)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    return list(map(json.loads, results.read_text().splitlines()))


def waited(calls: Iterable[Callable[[], object]]) -> list[float]:
    """Return each call's wall-clock milliseconds, including the wait for the GPU."""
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


def _stop(process: Any) -> None:
    """Kill a route's process, and the compilers and builders that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _run(route: Route, subject: Any, niceness: int, folder: Path, pipe: Any) -> None:
    """Prepare a route, and time it when asked. If it fails, it only leaves a gap in the table."""
    os.setpgrp()
    os.nice(niceness)
    os.environ["TRTBUILD_CACHE_DIR"] = str(folder / "cache")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    started, ready, name = time.time(), [], f"{route.__name__} on {subject}"
    with Device(0):
        try:
            for each in route(subject, folder):
                ready.append(each)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(limit=-6)}", file=sys.stderr)
        print(f"{name} is ready after {time.time() - started:.0f} s", file=sys.stderr, flush=True)
        pipe.send("ready")
        pipe.recv()
        with timing_lock(0):
            pipe.send([{"model": str(subject)} | timed() for timed in ready])
        pipe.poll(None)  # A process that is shutting down would disturb those still being timed.
