"""Runs builds on torch tensors: their plans on the GPU, or their ONNX graphs on the CPU."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch

from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import RunFailed, Session
from trtbuild.engine.gpu import find_gpu
from trtbuild.engine.runtime.engine import Engine
from trtbuild.engine.runtime.scratch import ScratchPool
from trtbuild.errors import MachineError, ModelError
from trtbuild.frontends.torch.loading.widening import widened
from trtbuild.graph.io import files
from trtbuild.records.manifest import Manifest

Tensors = Mapping[str, Any]
Runner = Callable[[Tensors], dict[str, Any]]


class Backend(Protocol):
    label: str
    """Says where calls run, for the table that `trtbuild run` ends with."""

    def add(self, path: Path, manifest: Manifest) -> Runner:
        """Return a function that runs the build at `path`. It is loaded on the first call."""


class Emulator:
    """Runs NAME.onnx on the CPU, rounding as the plan would."""

    label = "emulated plan"

    def __init__(self) -> None:
        self._sessions: dict[Path, Session] = {}

    def add(self, path: Path, manifest: Manifest) -> Runner:
        return partial(self._run, path.with_name(manifest.files["onnx"].name))

    def _run(self, graph: Path, tensors: Tensors) -> dict[str, Any]:
        if graph not in self._sessions:
            self._sessions[graph] = Session(emulated(files.load(graph)))
        try:
            outputs = self._sessions[graph]({n: widened(t).numpy() for n, t in tensors.items()})
        except RunFailed as error:
            raise ModelError(f"{graph} fails on this call: {error}") from error
        return {name: torch.from_numpy(values) for name, values in outputs.items()}


class Gpus:
    """Runs plans one at a time on torch's current stream, so that they can share scratch memory."""

    label = "plan"

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools = defaultdict[int, ScratchPool](ScratchPool)
        self._last_streams: dict[int, Any] = {}

    def add(self, path: Path, manifest: Manifest) -> Runner:
        device = manifest.recipe["builder"]["device"]
        return partial(self._run, cache(partial(self._load, path, device)), device)

    def _run(self, engine: Callable[[], Engine], device: int, tensors: Tensors) -> dict[str, Any]:
        with self._lock:
            loaded, stream = engine(), torch.cuda.current_stream(device)
            if (last := self._last_streams.setdefault(device, stream)) != stream:
                stream.wait_stream(last)
                self._last_streams[device] = stream
            # A blocking copy, as of a timestep on the CPU, would wait for the GPU's earlier work.
            return loaded({n: each.cuda(device, non_blocking=True) for n, each in tensors.items()})

    def _load(self, path: Path, device: int) -> Engine:
        if find_gpu(device) is None or not torch.cuda.is_available():
            raise MachineError(
                "running a plan needs a GPU that torch can use, and this machine has none",
                fix="to run the ONNX graphs on the CPU in place of the plans, pass `--emulate`, or "
                "in Python `emulate=True`",
            )
        return Engine(path, device=device, scratch=self._pools[device])


_GPUS = Gpus()


def backend(*, emulate: bool) -> Backend:
    """Return the backend to run builds with. All plans of a process share one set of GPUs."""
    return Emulator() if emulate else _GPUS
