"""Computes a GPU's peak arithmetic rate and memory bandwidth from what its driver reports."""

from __future__ import annotations

from functools import partial

from trtbuild.engine.gpu import attribute_of
from trtbuild.records import Record

# These are an SM's dense 16-bit multiply-adds in one clock cycle, by compute capability.
_PER_CYCLE = {(8, 0): 1024, (8, 7): 1024, (9, 0): 2048, (10, 0): 4096, (10, 3): 4096}
_USUAL_PER_CYCLE = 512


class Peaks(Record):
    flops: float
    """The 16-bit operations that the tensor cores can do in a second, at the boost clock."""
    bandwidth: float
    """The bytes that can move to or from memory in a second."""


def peaks_of(index: int) -> Peaks:
    attribute = partial(attribute_of, index)
    capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    cycles = attribute("MULTIPROCESSOR_COUNT") * 1000 * attribute("CLOCK_RATE")
    transfers = 2 * 1000 * attribute("MEMORY_CLOCK_RATE")  # There are two in each cycle.
    return Peaks(
        flops=2 * _PER_CYCLE.get(capability, _USUAL_PER_CYCLE) * cycles,
        bandwidth=transfers * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
    )
