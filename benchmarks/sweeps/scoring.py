"""Scores each subject of a sweep in a process of its own."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import trtbuild
from benchmarks.sweeps.judging import Recovered, Skipped, Wrong, warm_up
from trtbuild.engine.gpu import find_gpu
from trtbuild.engine.library import load_tensorrt
from trtbuild.engine.worker import attempt, builder
from trtbuild.errors import InternalError
from trtbuild.targets.target import resolve

_SECONDS_A_SUBJECT = 300
_DIED = "the process died"
_PRELOADED = [
    "benchmarks.sweeps.judging",
    "torch.onnx._internal.exporter._compat",
    "transformers.modeling_utils",
    "trtbuild.pipeline.build",
]


class Row(NamedTuple):
    name: str
    status: str
    seconds: str
    detail: str


def _run_here(job: Any, answer: type, timeout: float | None = None) -> Any:
    return builder.handle(load_tensorrt(job.module), job)


def sweep_of(library: str) -> Any:
    return importlib.import_module(f"{__package__}.of_{library}")


def _score(library: str, name: str, isolated: bool, folder: Path, pipe: Any) -> None:
    if not isolated:  # starting TensorRT's own process would take longer than most subjects
        attempt.run_job = _run_here
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.environ["TRTBUILD_CACHE_DIR"] = str(folder / "cache")
    try:
        pipe.send(("ok", sweep_of(library).examine(name, folder)))
    except (Recovered, Skipped, Wrong) as verdict:
        pipe.send((type(verdict).__name__.lower(), str(verdict)))
    except Exception as error:
        if isinstance(error, InternalError) or not isinstance(error, trtbuild.TrtbuildError):
            pipe.send(("traceback", traceback.format_exc(limit=-4)))
        else:
            status = "wrong" if error.key == ("passes",) else "refused"  # our rewrite is at fault
            pipe.send((status, f"{error.what} FIX: {error.fix}"))


def _warm_context(library: str) -> Any:
    """Return a way to start processes that have the slow imports behind them."""
    if find_gpu():  # CUDA does not survive a fork, so they come from a process that never uses it.
        os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}
        multiprocessing.set_forkserver_preload(_PRELOADED)
        return multiprocessing.get_context("forkserver")
    sweep_of(library)
    warm_up()
    load_tensorrt(resolve("auto").module)
    return multiprocessing.get_context("fork")


def scored(library: str, names: list[str], jobs: int) -> Iterator[Row]:
    """Score each subject in a separate process, since it may crash, hang, or patch its library."""
    waiting, running, crashed, context = names[::-1], {}, set(), _warm_context(library)
    while waiting or running:
        while waiting and len(running) < jobs:
            name, folder = waiting.pop(), tempfile.TemporaryDirectory()
            ours, theirs = multiprocessing.Pipe(duplex=False)
            arguments = library, name, name in crashed, Path(folder.name), theirs
            child = context.Process(target=_score, args=arguments)
            child.start()
            theirs.close()
            running[ours] = name, child, folder, time.monotonic()
        ready = wait(list(running), timeout=5)
        for pipe, (name, child, folder, started) in list(running.items()):
            seconds = time.monotonic() - started
            if pipe not in ready and seconds < _SECONDS_A_SUBJECT:
                continue
            try:
                status, detail = pipe.recv() if pipe in ready else ("hang", "")
            except EOFError:
                status, detail = "traceback", _DIED
            child.kill()
            child.join()
            folder.cleanup()
            del running[pipe]
            if detail == _DIED and name not in crashed:
                crashed.add(name)
                waiting.append(name)
            else:
                for place in (sysconfig.get_path("purelib"), folder.name):
                    detail = detail.replace(f"{place}/", "")
                yield Row(name, status, f"{seconds:.0f}", " ".join(detail.split()))
