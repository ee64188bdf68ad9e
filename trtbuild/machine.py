"""Tells how many cores and how much memory this process may use, also inside a container."""

from __future__ import annotations

import math
import os
import re
from contextlib import suppress
from pathlib import Path

from trtbuild.tracking import file_reads

_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
_ASSUMED_MEMORY = 8 << 30  # Only Linux has /proc/meminfo.


def cores() -> int:
    """Return the number of threads that may run at once. OMP_NUM_THREADS limits it, as in torch."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        limits.append(int(threads))
    quota = _read(_CGROUP / "cpu.max") or " ".join(
        _read(_CGROUP / "cpu" / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    )
    if found := re.fullmatch(r"(\d+) (\d+)", quota):
        limits.append(math.ceil(int(found[1]) / int(found[2])))
    return min(filter(None, limits), default=1)


def memory() -> int:
    """Return the bytes of memory that are available, or the container's limit if that is less."""
    found = re.search(r"MemAvailable:\s*(\d+) kB", _read(_MEMINFO))
    available = int(found[1]) << 10 if found else _ASSUMED_MEMORY
    limit = _read(_CGROUP / "memory.max") or _read(_CGROUP / "memory" / "memory.limit_in_bytes")
    return min(available, int(limit)) if limit.isdecimal() else available


def _read(path: Path) -> str:
    with file_reads.unrecorded(), suppress(OSError):
        return path.read_text(encoding="utf-8").strip()
    return ""
