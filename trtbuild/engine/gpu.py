"""Whether this machine has a GPU, and which."""

from __future__ import annotations

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from trtbuild.errors import MachineError, first_line, require
from trtbuild.records.manifest import Gpu


@cache
def driver() -> Any:
    require("runtime", "cuda", "cuda.bindings")
    from cuda.bindings import driver

    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a CUDA driver call, which returns its status first."""
    status, *values = result
    if status != 0:
        raise MachineError(f"CUDA reports {status.name}")
    return values[0] if values else None


@cache
def find_gpu(index: int = 0) -> Gpu | None:
    cuda = driver()
    try:
        checked(cuda.cuInit(0))
    except (RuntimeError, MachineError):  # no driver library, or no device
        return None
    if index >= (count := checked(cuda.cuDeviceGetCount())):
        raise MachineError(
            f"there is no GPU {index}; this machine has {count}", key=("builder", "device")
        )
    device = checked(cuda.cuDeviceGet(index))
    major, minor = (
        checked(cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, name), device))
        for name in (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{p}" for p in ("MAJOR", "MINOR"))
    )
    version = checked(cuda.cuDriverGetVersion())
    return Gpu(
        name=checked(cuda.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip(),
        compute_capability=f"{major}.{minor}",
        memory=checked(cuda.cuDeviceTotalMem(device)),
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
    )


def require_gpu(index: int, purpose: str, fix: str | None = None) -> Gpu:
    if gpu := find_gpu(index):
        return gpu
    raise MachineError(f"{purpose} needs an NVIDIA GPU, and this machine has none", fix=fix)


def milliseconds_between(start: Any, end: Any) -> float:
    """The time between two CUDA events."""
    try:
        return checked(driver().cuEventElapsedTime(start, end))
    except RuntimeError as error:  # cuda-bindings 13 calls a function that came with CUDA 12.8
        raise MachineError(
            f"cuda-bindings is too new to time anything on this driver: {first_line(error)}",
            fix="take CUDA 12's: pip install 'trtbuild[runtime-cu12]'",
        ) from error


def timing_lock(index: int) -> FileLock:
    """Held by whichever process is timing something on that GPU."""
    cuda = driver()
    uuid = bytes(checked(cuda.cuDeviceGetUuid(checked(cuda.cuDeviceGet(index)))).bytes).hex()
    return FileLock(Path(tempfile.gettempdir(), f"trtbuild-gpu-{uuid}.lock"), mode=0o666)
