"""Runs a job in a child process, since TensorRT crashes on some valid graphs."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from typing import IO, Any, TypeVar

from trtbuild import background, errors, progress
from trtbuild.engine.gpu import find_gpu
from trtbuild.engine.locks import timing_lock
from trtbuild.engine.worker.jobs import Job
from trtbuild.errors import ModelError
from trtbuild.records import Record

R = TypeVar("R", bound=Record)
logger = logging.getLogger(__name__)
# The builder spends a third of its time in malloc and free. These settings of glibc's allocator
# keep freed blocks for reuse, and grow the heap in larger steps.
_MALLOC = "glibc.malloc.tcache_count=60000:glibc.malloc.top_pad=67108864"


class WorkerCrashed(ModelError):
    """Raised when the worker process crashes.

    A timeout or an out-of-memory kill does not count as a crash, and raises a plain ModelError.
    """

    def __init__(self, code: int, stderr: IO[bytes]) -> None:
        self.signal = signal.Signals(-code).name if code < 0 else None
        stderr.seek(0)
        last_line = stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = ": ".join([f"ended with status {code}", *last_line])
        super().__init__(f"TensorRT {f'was killed by {self.signal}' if self.signal else ending}")


def run_job(job: Job, answer: type[R], timeout: float | None = None) -> R:
    """Run `job` in a new worker process, and return its result as an instance of `answer`."""
    kind = f"{type(job).__module__}:{type(job).__name__}"
    with (
        timing_lock(job.options.device) if _times_kernels(job) else nullcontext(),
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(
            [sys.executable, "-m", str(__package__), kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=_environment(job),
        ) as child,
        background.interruptible(child.kill),
    ):
        assert child.stdin and child.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            child.kill()

        timer = threading.Timer(timeout or 0, expire)
        try:
            child.stdin.write(job.model_dump_json().encode() + b"\n")
            child.stdin.flush()
            if timeout:
                timer.start()
            if (result := _follow(child.stdout)) is not None:
                return answer.model_validate(result)
            child.wait()
        finally:
            timer.cancel()
            child.kill()
        if expired.is_set():
            raise ModelError(
                f"TensorRT did not finish within {timeout:g} s",
                fix="increase `builder.timeout`, or lower `builder.optimization_level`",
                key=("builder", "timeout"),
            )
        if (crash := WorkerCrashed(child.returncode, stderr)).signal == "SIGKILL":
            raise ModelError(crash.what, fix="if memory ran out, lower the profile's max")
        raise crash


def _times_kernels(job: Job) -> bool:
    return job.times_kernels and find_gpu(job.options.device) is not None


def _follow(events: IO[bytes]) -> Any:
    """Read the worker's events, and pass its progress, logs and errors on to this process.

    Return the job's result, or None if the worker crashed before it sent one.
    """
    for line in events:
        ((kind, content),) = json.loads(line).items()
        if kind == "progress":
            progress.step(*content)
        elif kind == "log":
            logger.info("TensorRT: %s", content)
        elif kind == "error":
            name, what, fix, key = content
            raise getattr(errors, name)(what, fix=fix, key=tuple(key))
        else:
            return content
    return None


def _environment(job: Job) -> dict[str, str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = str(job.options.device)
    if visible is not None:
        device = [*visible.split(",")[job.options.device :], ""][0]
    return os.environ | {
        "CUDA_VISIBLE_DEVICES": device,
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _MALLOC),
        "POLYGRAPHY_USE_TENSORRT_RTX": str(int(job.module == "tensorrt_rtx")),
        "PYTHONSAFEPATH": "1",  # A file in the working folder must not shadow a library.
    }
