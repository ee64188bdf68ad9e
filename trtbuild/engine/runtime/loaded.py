"""A plan on a GPU, ready for the shapes that it has lately been called with."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtbuild.engine.library import log_of, target_of
from trtbuild.engine.runtime.bindings import InputShapes, Interface
from trtbuild.engine.runtime.cuda import Buffer, Device
from trtbuild.engine.runtime.execution import Context, Shaped
from trtbuild.engine.runtime.kernel_cache import KernelCache
from trtbuild.errors import MachineError, RecipeError

MOST_SHAPES = 256


class LoadedPlan:
    """Its launches take turns on the GPU, so all its contexts share one block of scratch memory.

    TensorRT-RTX runs a new shape on generic kernels while it compiles faster ones, unless it is
    `eager`. Its own CUDA graphs go unused: they are recorded anew whenever an address changes.
    """

    def __init__(
        self,
        trt: Any,
        engine: Any,
        device: Device,
        *,
        graphs: bool,
        eager: bool = False,
        kernels: Sequence[Path] = (),
        most_shapes: int = MOST_SHAPES,
    ) -> None:
        self.trt, self.engine, self.device = trt, engine, device
        self.interface = Interface(trt, engine)
        self.kernels: KernelCache | None = None
        self.shapes: dict[tuple[Sequence[int], ...], Shaped] = {}
        """The most recently used come last."""
        self._records, self._most_shapes = graphs, most_shapes
        self._shares_contexts = not graphs or target_of(trt).has("shared_contexts")
        self._contexts: dict[int, Context] = {}
        self._scratch: Buffer | None = None
        self._setting = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if hasattr(trt, "IRuntimeCache"):
            strategy, self._setting = self._setting, engine.create_runtime_config()
            self._setting.set_execution_context_allocation_strategy(strategy)
            self.kernels = KernelCache(self._setting, kernels)
            if eager:
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                self._setting.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER

    def at(self, extents: InputShapes, stream: int) -> Shaped:
        """In the narrowest profile that holds these shapes."""
        key = tuple(extents.values())
        if (shaped := self.shapes.pop(key, None)) is None:
            if (profile := self.interface.narrowest(extents)) is None:
                raise RecipeError(self.interface.misfit(extents))
            if profile not in self._contexts or not self._shares_contexts:
                self._contexts[profile] = self._context(profile, stream)
            shaped = Shaped(self._contexts[profile], extents, records=self._records)
            if len(self.shapes) >= self._most_shapes:
                self.device.wait(stream)  # the oldest may still be running
                del self.shapes[next(iter(self.shapes))]
        self.shapes[key] = shaped
        return shaped

    def keep_kernels(self) -> None:
        if self.kernels and self.shapes:
            with self.device:
                self.kernels.keep()

    def _context(self, profile: int, stream: int) -> Context:
        handle = self.engine.create_execution_context(self._setting)
        if handle is None or not handle.set_optimization_profile_async(profile, stream):
            reason = log_of(self.trt).last_error()
            raise MachineError(f"TensorRT cannot prepare profile {profile}: {reason}")
        self._scratch = self._scratch or Buffer(self.device, self.engine.device_memory_size_v2)
        handle.set_device_memory(self._scratch.address, self._scratch.size)
        return Context(self.trt, handle, self.interface, self.device)
