"""Finds this machine's GPUs through the CUDA driver API."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from trtbuild.errors import MachineError, require
from trtbuild.records.manifest import Gpu


@cache
def driver() -> Any:
    require("runtime", "cuda", "cuda.bindings")
    from cuda.bindings import driver

    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """Raise if a CUDA driver call failed, and otherwise return its value."""
    status, *values = result
    if status != 0:
        raise MachineError(f"a CUDA driver call failed with {status.name}")
    return values[0] if values else None


@cache
def find_gpu(index: int = 0) -> Gpu | None:
    cuda = driver()
    try:
        checked(cuda.cuInit(0))
    except (RuntimeError, MachineError):  # There is no driver library, or no device.
        return None
    if index >= (count := checked(cuda.cuDeviceGetCount())):
        raise MachineError(
            f"there is no GPU {index}; this machine has {count} GPU(s)", key=("builder", "device")
        )
    device = checked(cuda.cuDeviceGet(index))
    major, minor = (attribute_of(index, f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
    version = driver_version()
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


def attribute_of(index: int, name: str) -> int:
    """Return the value of `CU_DEVICE_ATTRIBUTE_<name>` for GPU `index`."""
    cuda = driver()
    which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cuda.cuDeviceGetAttribute(which, checked(cuda.cuDeviceGet(index)))))


def driver_version() -> int:
    """Return the newest CUDA version that the driver supports, such as 12080 for 12.8."""
    return int(checked(driver().cuDriverGetVersion()))


def uuid_of(index: int) -> str:
    cuda = driver()
    return bytes(checked(cuda.cuDeviceGetUuid(checked(cuda.cuDeviceGet(index)))).bytes).hex()


def milliseconds_between(start: Any, end: Any) -> float:
    """Return the time between two CUDA events."""
    elapsed = ctypes.c_float()
    checked((driver().CUresult(_elapsed_time()(ctypes.byref(elapsed), int(start), int(end))),))
    return elapsed.value


@cache
def _elapsed_time() -> Callable[..., int]:
    """Return the CUDA 12.0 version of `cuEventElapsedTime`, which all later drivers keep.

    The wrapper in cuda-bindings 13 is bypassed, since it calls a newer version of the function that
    drivers before CUDA 12.8 do not have.
    """
    address = checked(driver().cuGetProcAddress(b"cuEventElapsedTime", 12000, 0))
    pointer = ctypes.c_void_p
    return ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, pointer)(int(address))
