"""A plan on a GPU, with an execution context for each profile that has been used."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtbuild.engine.library import log_of
from trtbuild.engine.runtime.bindings import InputShapes, Interface
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.execution import Executor
from trtbuild.engine.runtime.kernel_cache import KernelCache
from trtbuild.errors import MachineError, RecipeError


class LoadedPlan:
    """TensorRT-RTX runs a new shape on generic kernels while it compiles faster ones, unless it
    is `eager`. Its own CUDA graphs go unused: they are recorded anew whenever an address changes.
    """

    def __init__(
        self,
        trt: Any,
        engine: Any,
        device: Device,
        *,
        graphs: bool,
        eager: bool = False,
        kernels: Path | None = None,
    ) -> None:
        self.trt, self.engine, self.device = trt, engine, device
        self.interface = Interface(trt, engine)
        self.kernels: KernelCache | None = None
        self._executors: dict[int, Executor] = {}
        self._latest: tuple[InputShapes, Executor] | None = None
        self._records = graphs
        self._setting = trt.ExecutionContextAllocationStrategy.ON_PROFILE_CHANGE
        if hasattr(trt, "IRuntimeCache"):
            strategy, self._setting = self._setting, engine.create_runtime_config()
            self._setting.set_execution_context_allocation_strategy(strategy)
            self.kernels = KernelCache(self._setting, kernels) if kernels else None
            if eager:
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                self._setting.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER

    def executor_for(self, extents: InputShapes, stream: int) -> Executor:
        """The executor of the narrowest profile that holds these shapes."""
        if self._latest is None or self._latest[0] != extents:
            if (profile := self.interface.narrowest(extents)) is None:
                raise RecipeError(self.interface.misfit(extents))
            if profile not in self._executors:
                self._executors[profile] = self._executor(profile, stream)
            self._latest = extents, self._executors[profile]
        return self._latest[1]

    def save_kernels(self) -> None:
        if self.kernels and self._executors:
            with self.device:
                self.kernels.save()

    def _executor(self, profile: int, stream: int) -> Executor:
        context = self.engine.create_execution_context(self._setting)
        if context is None or not context.set_optimization_profile_async(profile, stream):
            reason = log_of(self.trt).last_error()
            raise MachineError(f"TensorRT cannot prepare profile {profile}: {reason}")
        return Executor(self.trt, context, self.interface, self.device, records=self._records)
