"""Manages the execution contexts of a loaded plan, and caches its recently used shapes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from trtbuild.engine.library import log_of, target_of
from trtbuild.engine.runtime.bindings import InputShapes, Interface
from trtbuild.engine.runtime.cuda import Buffer, Device
from trtbuild.engine.runtime.execution import ExecutionContext, PreparedShape
from trtbuild.engine.runtime.kernel_cache import KernelCache
from trtbuild.engine.runtime.scratch import ScratchPool
from trtbuild.errors import MachineError, RecipeError

MAX_SHAPES = 256
MAX_DEDICATED_CONTEXTS = 32
_CALLS_BEFORE_DEDICATING = 3
_Key = tuple[Sequence[int], ...]
Specialization = Literal["LAZY", "EAGER", "NONE"]
"""When TensorRT-RTX compiles kernels for a new shape: in the background, at once, or never."""


class LoadedPlan:
    """A deserialized plan with its execution contexts, which share one block of scratch memory.

    Each optimization profile has one context for all its shapes. On standard TensorRT (not RTX), a
    CUDA graph is valid only while its context keeps the same input shapes, so each captured shape
    needs a context dedicated to it. Those cost memory, so only the most frequent shapes get one.

    TensorRT-RTX runs a new shape on generic kernels while it compiles faster ones, unless
    `specialization` says otherwise. Its built-in CUDA graphs are not used, since it captures them
    again whenever a tensor's address changes.
    """

    def __init__(
        self,
        trt: Any,
        engine: Any,
        device: Device,
        *,
        graphs: bool,
        specialization: Specialization = "LAZY",
        kernels: Sequence[Path] = (),
        max_shapes: int = MAX_SHAPES,
        scratch: ScratchPool | None = None,
    ) -> None:
        self.trt, self.engine, self.device = trt, engine, device
        self.interface = Interface(trt, engine)
        self.kernels: KernelCache | None = None
        self.shapes: dict[_Key, PreparedShape] = {}
        """An LRU cache of prepared shapes, with the most recently used last."""
        self._records, self._max_shapes = graphs, max_shapes
        self._graphs_need_dedicated = graphs and not target_of(trt).has("shared_contexts")
        self._dedicated: dict[_Key, PreparedShape] = {}
        self._contexts: dict[int, ExecutionContext] = {}
        self.scratch = scratch or ScratchPool()
        self._setting = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if hasattr(trt, "IRuntimeCache"):
            strategy, self._setting = self._setting, engine.create_runtime_config()
            self._setting.set_execution_context_allocation_strategy(strategy)
            self.kernels = KernelCache(self._setting, kernels)
            chosen = getattr(trt.DynamicShapesKernelSpecializationStrategy, specialization)
            self._setting.dynamic_shapes_kernel_specialization_strategy = chosen

    @property
    def calls_before_recording(self) -> int:
        """How many calls with the same input shapes run before a CUDA graph is captured."""
        return _CALLS_BEFORE_DEDICATING if self._graphs_need_dedicated else 1

    def at(self, extents: InputShapes, stream: int) -> PreparedShape:
        """Prepare a call at these input shapes, in the narrowest profile that covers them."""
        key = tuple(extents.values())
        if (prepared := self.shapes.pop(key, None)) is None:
            prepared = self._on_shared_context(extents, stream)
            if len(self.shapes) >= self._max_shapes:
                self._evict(next(iter(self.shapes)), stream)
        prepared.calls += 1
        if self._should_dedicate(prepared) and self._make_room(prepared.calls, stream):
            dedicated = PreparedShape(
                self._context(prepared.context.profile, stream), extents, records=True
            )
            dedicated.calls = prepared.calls
            prepared = self._dedicated[key] = dedicated
        self.shapes[key] = prepared
        return prepared

    def move_to(self, scratch: Buffer) -> None:
        """Switch to `scratch`, and drop the CUDA graphs, since they hard-code the old address."""
        self.device.wait_for_all()
        for context in (*self._contexts.values(), *(p.context for p in self._dedicated.values())):
            context.handle.set_device_memory(scratch.address, scratch.size)
        for prepared in self.shapes.values():
            prepared.graphs.clear()

    def keep_kernels(self) -> None:
        if self.kernels and self.shapes:
            with self.device:
                self.kernels.keep()

    def _on_shared_context(self, extents: InputShapes, stream: int) -> PreparedShape:
        if (profile := self.interface.narrowest(extents)) is None:
            raise RecipeError(self.interface.describe_mismatch(extents))
        if profile not in self._contexts:
            self._contexts[profile] = self._context(profile, stream)
        has_one_shape = self.interface.profiles[profile].width == 1
        records = self._records and (has_one_shape or not self._graphs_need_dedicated)
        return PreparedShape(self._contexts[profile], extents, records=records)

    def _should_dedicate(self, prepared: PreparedShape) -> bool:
        """Return whether these input shapes should now get an execution context of their own.

        That is so if they are used often, and a CUDA graph cannot be captured on the shared
        context.
        """
        return (
            self._graphs_need_dedicated
            and not prepared.records
            and prepared.calls >= _CALLS_BEFORE_DEDICATING
            and prepared.context.can_record
            and all(each.records for each in self._dedicated.values())
        )

    def _make_room(self, calls: int, stream: int) -> bool:
        """Return whether a set of input shapes can have an execution context of its own.

        `calls` is how often that set has been used. At the limit on contexts, the least used set
        loses its context, but only if it had fewer than half as many calls, which prevents
        thrashing.
        """
        owners = self._dedicated
        if len(owners) < MAX_DEDICATED_CONTEXTS:
            return True
        rarest = min(owners, key=lambda key: owners[key].calls)
        if 2 * owners[rarest].calls >= calls:
            return False
        self._evict(rarest, stream)
        return True

    def _evict(self, key: _Key, stream: int) -> None:
        self.device.wait(stream)  # The shape's CUDA graph may still be running.
        del self.shapes[key]
        self._dedicated.pop(key, None)

    def _context(self, profile: int, stream: int) -> ExecutionContext:
        handle = self.engine.create_execution_context(self._setting)
        if handle is None or not handle.set_optimization_profile_async(profile, stream):
            reason = log_of(self.trt).last_error()
            raise MachineError(
                f"TensorRT cannot create an execution context for profile {profile}: {reason}"
            )
        scratch = self.scratch.block_for(self, self.device, self.engine.device_memory_size_v2)
        handle.set_device_memory(scratch.address, scratch.size)
        return ExecutionContext(self.trt, handle, profile, self.interface, self.device)
