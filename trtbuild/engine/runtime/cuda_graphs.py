"""Captures a plan's launch as a CUDA graph that stays right while its context runs other shapes.

TensorRT keeps some sizes in the context's host memory, and copies them to the GPU at each launch. A
captured copy records only their address, so a replay would send the sizes of whichever shape the
context ran last. Each such copy is therefore pointed at a snapshot of what it held at the capture.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from trtbuild.engine.gpu import checked
from trtbuild.engine.runtime.cuda import Device, PinnedBuffer
from trtbuild.errors import MachineError

_LARGEST_SNAPSHOT = 1 << 16  # A larger copy is of streamed weights, which never change.


class Snapshots:
    """Keeps copies of host memory, each distinct value once. It must outlive its CUDA graphs."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[bytes, PinnedBuffer] = {}

    def take(self, address: int, size: int) -> int:
        """Return the address of a lasting copy of the `size` bytes that are at `address` now."""
        value = ctypes.string_at(address, size)
        if value not in self._buffers:
            self._buffers[value] = PinnedBuffer(self._device, size)
            ctypes.memmove(self._buffers[value].address, value, size)
        return self._buffers[value].address


class Graph:
    """A CUDA graph, captured from the GPU work that the function `enqueue(stream)` queues."""

    def __init__(
        self, device: Device, enqueue: Callable[[int], bool], snapshots: Snapshots
    ) -> None:
        self._api = api = device.api
        stream = device.new_stream(self)  # CUDA cannot capture on the default stream.
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(api.cuStreamBeginCapture(stream, mode))
        try:
            enqueued = enqueue(stream)
        finally:
            ended = api.cuStreamEndCapture(stream)
        graph = checked(ended)
        device.release_with(self, api.cuGraphDestroy, graph)
        if not enqueued:
            raise MachineError("the plan cannot be captured as a CUDA graph")
        _freeze_host_reads(api, graph, snapshots)
        self._executable = checked(api.cuGraphInstantiate(graph, 0))
        device.release_with(self, api.cuGraphExecDestroy, self._executable)

    def launch(self, stream: int) -> None:
        checked(self._api.cuGraphLaunch(self._executable, stream))


def _freeze_host_reads(api: Any, graph: Any, snapshots: Snapshots) -> None:
    """Make each of the graph's copies from host memory read a snapshot instead."""
    *_, count = api.cuGraphGetNodes(graph)
    for node in checked(api.cuGraphGetNodes(graph, count)):
        kind = checked(api.cuGraphNodeGetType(node))
        if kind == api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_HOST:
            raise _uses_the_host()
        if kind != api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY:
            continue
        copy = checked(api.cuGraphMemcpyNodeGetParams(node))
        if _host_address(api, copy.dstMemoryType, copy.dstHost, copy.dstDevice):
            raise _uses_the_host()
        source = _host_address(api, copy.srcMemoryType, copy.srcHost, copy.srcDevice)
        size = copy.WidthInBytes * copy.Height * copy.Depth
        if source and size == copy.WidthInBytes <= _LARGEST_SNAPSHOT:
            copy.srcHost = snapshots.take(source + copy.srcXInBytes, size)
            copy.srcMemoryType, copy.srcXInBytes = api.CUmemorytype.CU_MEMORYTYPE_HOST, 0
            checked(api.cuGraphMemcpyNodeSetParams(node, copy))


def _host_address(api: Any, kind: Any, host: Any, unified: Any) -> int | None:
    """Return the address of one end of a copy, or None if that end is on the GPU."""
    kinds = api.CUmemorytype
    if kind != kinds.CU_MEMORYTYPE_UNIFIED:
        return int(host) if kind == kinds.CU_MEMORYTYPE_HOST else None
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, found = api.cuPointerGetAttribute(attribute, unified)  # This fails on unpinned memory.
    return int(unified) if status != 0 or found == kinds.CU_MEMORYTYPE_HOST else None


def _uses_the_host() -> MachineError:
    """Return the error for a plan whose launch may write the host memory that it later reads."""
    return MachineError("the plan computes on the host, so a CUDA graph cannot replay it")
