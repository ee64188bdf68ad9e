"""A plan on a GPU, ready for the shapes that it has lately been called with."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtbuild.engine.library import log_of, target_of
from trtbuild.engine.runtime.bindings import InputShapes, Interface
from trtbuild.engine.runtime.cuda import Buffer, Device
from trtbuild.engine.runtime.execution import ExecutionContext, PreparedShape
from trtbuild.engine.runtime.kernel_cache import KernelCache
from trtbuild.errors import MachineError, RecipeError

MOST_SHAPES = 256
MOST_OWN_CONTEXTS = 32
_CALLS_BEFORE_OWN_CONTEXT = 3
_Key = tuple[Sequence[int], ...]


class LoadedPlan:
    """Its launches take turns on the GPU, so all its contexts share one block of scratch memory.

    Each profile has one context for all its shapes. On mainline TensorRT a CUDA graph is valid only
    while its context keeps that shape, so there a shape is recorded only on a context of its own.
    Those cost memory, and go to the few shapes that are called most.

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
        self.shapes: dict[_Key, PreparedShape] = {}
        """The most recently used come last."""
        self._records, self._most_shapes = graphs, most_shapes
        self._graphs_need_own_context = graphs and not target_of(trt).has("shared_contexts")
        self._with_own_context: dict[_Key, PreparedShape] = {}
        self._contexts: dict[int, ExecutionContext] = {}
        self._scratch: Buffer | None = None
        self._setting = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if hasattr(trt, "IRuntimeCache"):
            strategy, self._setting = self._setting, engine.create_runtime_config()
            self._setting.set_execution_context_allocation_strategy(strategy)
            self.kernels = KernelCache(self._setting, kernels)
            if eager:
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                self._setting.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER

    @property
    def calls_before_recording(self) -> int:
        """The number of calls of a shape after which the next one is recorded as a CUDA graph."""
        return _CALLS_BEFORE_OWN_CONTEXT if self._graphs_need_own_context else 1

    def at(self, extents: InputShapes, stream: int) -> PreparedShape:
        """Prepare one call at these shapes, in the narrowest profile that holds them."""
        key = tuple(extents.values())
        if (shaped := self.shapes.pop(key, None)) is None:
            shaped = self._on_shared_context(extents, stream)
            if len(self.shapes) >= self._most_shapes:
                self._forget(next(iter(self.shapes)), stream)
        shaped.calls += 1
        if self._deserves_own_context(shaped) and self._make_room(shaped.calls, stream):
            own = PreparedShape(
                self._context(shaped.context.profile, stream), extents, records=True
            )
            own.calls = shaped.calls
            shaped = self._with_own_context[key] = own
        self.shapes[key] = shaped
        return shaped

    def keep_kernels(self) -> None:
        if self.kernels and self.shapes:
            with self.device:
                self.kernels.keep()

    def _on_shared_context(self, extents: InputShapes, stream: int) -> PreparedShape:
        if (profile := self.interface.narrowest(extents)) is None:
            raise RecipeError(self.interface.misfit(extents))
        if profile not in self._contexts:
            self._contexts[profile] = self._context(profile, stream)
        has_one_shape = self.interface.profiles[profile].width == 1
        records = self._records and (has_one_shape or not self._graphs_need_own_context)
        return PreparedShape(self._contexts[profile], extents, records=records)

    def _deserves_own_context(self, shaped: PreparedShape) -> bool:
        """A plan with loops or data-dependent shapes cannot be recorded on any context."""
        return (
            self._graphs_need_own_context
            and not shaped.records
            and shaped.calls >= _CALLS_BEFORE_OWN_CONTEXT
            and shaped.context.can_record
            and all(each.records for each in self._with_own_context.values())
        )

    def _make_room(self, calls: int, stream: int) -> bool:
        """Take a context only from a shape with under half the calls, so that none flaps."""
        owners = self._with_own_context
        if len(owners) < MOST_OWN_CONTEXTS:
            return True
        rarest = min(owners, key=lambda key: owners[key].calls)
        if 2 * owners[rarest].calls >= calls:
            return False
        self._forget(rarest, stream)
        return True

    def _forget(self, key: _Key, stream: int) -> None:
        self.device.wait(stream)  # its graph may still be running
        del self.shapes[key]
        self._with_own_context.pop(key, None)

    def _context(self, profile: int, stream: int) -> ExecutionContext:
        handle = self.engine.create_execution_context(self._setting)
        if handle is None or not handle.set_optimization_profile_async(profile, stream):
            reason = log_of(self.trt).last_error()
            raise MachineError(f"TensorRT cannot prepare profile {profile}: {reason}")
        self._scratch = self._scratch or Buffer(self.device, self.engine.device_memory_size_v2)
        handle.set_device_memory(self._scratch.address, self._scratch.size)
        return ExecutionContext(self.trt, handle, profile, self.interface, self.device)
