"""A container's limits count, and not only the host's cores and memory."""

import os

import pytest

from trtbuild import machine

GIB = 1 << 30


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes files of a cgroup, on a host with 16 cores and 64 GiB available."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMINFO", tmp_path / "meminfo")

    def write(files):
        for name, text in {"meminfo": f"MemAvailable:   {64 << 20} kB", **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 16, 64),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 16, 64),
        ({"cpu.max": "250000 100000", "memory.max": 4 * GIB}, 3, 4),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16, 64),
        ({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1, 64),
        ({"memory/memory.limit_in_bytes": 2 * GIB}, 16, 2),
    ],
)
def test_the_limits_of_a_cgroup(container, files, cores, memory):
    container(files)
    assert (machine.cores(), machine.memory()) == (cores, memory * GIB)


@pytest.mark.parametrize(("threads", "cores"), [("2", 2), ("99", 16), ("0", 16), ("4,2", 16)])
def test_omp_num_threads_only_lowers_the_count(container, monkeypatch, threads, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    assert machine.cores() == cores
