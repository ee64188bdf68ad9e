"""Validates a recipe's `builder` section, and applies it to a TensorRT builder config.

An option that the target does not support is an error. It is never silently ignored.
"""

from __future__ import annotations

from typing import Any

from trtbuild.engine.library import target_of
from trtbuild.errors import Key, MachineError, ModelError, RecipeError
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.manifest import Gpu
from trtbuild.targets.table import GPU_PRECISIONS
from trtbuild.targets.target import Target

_FLAGS = {
    "sparsity": "SPARSE_WEIGHTS",
    "version_compatible": "VERSION_COMPATIBLE",
    "refit": "REFIT",
    "strip_weights": "STRIP_PLAN",
    "weight_streaming": "WEIGHT_STREAMING",
}
_NOT_ON_RTX = {
    "plugins": "TensorRT-RTX does not support plugins",
    "timing_cache": "it does not time kernels during a build",
    "version_compatible": "it has no lean runtime to embed in a plan",
    "dla": "it runs on GPUs only",
    "hardware_compatibility": "its plans are portable already; see `compute_capabilities`",
}


def check_supported(options: Builder, target: Target) -> None:
    """Raise if the target TensorRT release does not support one of the `builder` options.

    This check needs no GPU. `check_options` adds the checks that depend on the machine.
    """
    given = options.model_dump(exclude_defaults=True)
    unsupported = (
        _NOT_ON_RTX if target.flavor == "rtx" else {"compute_capabilities": "it is for `rtx`"}
    )
    if name := next((name for name in unsupported if name in given), None):
        other = "tensorrt" if target.flavor == "rtx" else "rtx"
        raise RecipeError(
            f"{target} has no `builder.{name}`: {unsupported[name]}",
            fix=f"remove the key, or write `target: {other}`",
            key=("builder", name),
        )
    if options.refit and target.has("refit_drops_bias"):
        raise RecipeError(
            f"with `builder.refit`, {target} can drop a layer's bias and give wrong results",
            fix="use another TensorRT release, or remove the key; `strip_weights` alone is safe",
            key=("builder", "refit"),
        )


def check_options(options: Builder, target: Target, gpu: Gpu | None) -> None:
    """Raise if this machine cannot build a plan with these options."""
    check_supported(options, target)
    if options.dla and not target.has("strongly_typed_dla"):
        raise ModelError(
            f"{target} cannot build a strongly typed network for a DLA, and trtbuild builds only "
            "strongly typed networks",
            fix="run `trtbuild export`; if this TensorRT release supports a DLA, it prints a "
            "trtexec command that builds the plan",
            key=("builder", "dla"),
        )
    if gpu is not None:
        return
    if not target.has("cpu_builds"):
        raise MachineError(
            f"{target} builds only on a GPU, and this machine has none",
            fix="run `trtbuild export` here, or write `target: rtx`, which builds on a CPU",
            key=("target",),
        )
    needs_gpu = {
        "refit": options.refit,
        "strip_weights": options.strip_weights,
        "device": options.device > 0,
        "compute_capabilities": "current" in options.compute_capabilities,
    }
    if name := next((name for name, needs in needs_gpu.items() if needs), None):
        raise MachineError(
            f"`builder.{name}` needs a GPU, and this machine has none", key=("builder", name)
        )


def lacking(gpu: Gpu | None, precision: str) -> str | None:
    """Return why the GPU does not support a precision, or None if it does."""
    if gpu is None or (row := GPU_PRECISIONS.get(precision)) is None:
        return None
    if tuple(map(int, gpu.compute_capability.split("."))) >= row.capability:
        return None
    return (
        f"{precision} needs compute capability {'.'.join(map(str, row.capability))} ({row.gpus}), "
        f"and {gpu.name} has {gpu.compute_capability}"
    )


def check_precisions(recipe: Recipe, gpu: Gpu | None) -> None:
    """Raise if this GPU does not support a precision that the recipe uses.

    The check is skipped for a plan that is built only for other GPUs.
    """
    options = recipe.builder
    wanted = options.compute_capabilities
    if gpu is None or (wanted and not {"current", gpu.compute_capability} & set(wanted)):
        return
    asked: dict[Key, str] = {("precision",): recipe.precision}
    asked |= {("keep", pattern): precision for pattern, precision in recipe.keep.items()}
    for key, precision in asked.items():
        if reason := lacking(gpu, precision):
            raise MachineError(
                reason, fix="use fp16, or run `trtbuild export` and build on another GPU", key=key
            )


def configure(trt: Any, builder: Any, config: Any, options: Builder) -> None:
    """Apply the recipe's `builder` options to a TensorRT builder config."""

    def member(enum: Any, name: str, option: str) -> Any:
        if name not in enum.__members__:
            raise ModelError(
                f"{trt.__name__} {trt.__version__} has no {enum.__name__}.{name}, "
                f"which `builder.{option}` needs",
                fix=f"the available values are: {', '.join(enum.__members__)}",
                key=("builder", option),
            )
        return enum.__members__[name]

    for option, flag in _FLAGS.items():
        if getattr(options, option):
            config.set_flag(member(trt.BuilderFlag, flag, option))
    if options.strip_weights and target_of(trt).flavor == "rtx":
        config.set_flag(trt.BuilderFlag.REFIT)  # TensorRT-RTX strips only refittable plans.
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.layer_details:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.aux_streams is not None:
        config.max_aux_streams = options.aux_streams
    if (level := options.hardware_compatibility) != "none":
        config.hardware_compatibility_level = member(
            trt.HardwareCompatibilityLevel, level.upper(), "hardware_compatibility"
        )
    if options.compute_capabilities:
        config.num_compute_capabilities = len(options.compute_capabilities)
    for index, capability in enumerate(options.compute_capabilities):
        name = "CURRENT" if capability == "current" else f"SM{capability.replace('.', '')}"
        chosen = member(trt.ComputeCapability, name, "compute_capabilities")
        if not config.set_compute_capability(chosen, index):
            raise RecipeError(
                f"TensorRT rejects compute capability `{capability}` in "
                "`builder.compute_capabilities`",
                key=("builder", "compute_capabilities", index),
            )
    if options.dla:
        if options.dla.core >= builder.num_DLA_cores:
            raise MachineError(
                f"there is no DLA core {options.dla.core}; "
                f"TensorRT finds {builder.num_DLA_cores} DLA core(s) on this machine",
                key=("builder", "dla"),
            )
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, options.dla.core
        # Without GPU fallback, DIRECT_IO is needed, since reformatting I/O tensors runs on the GPU.
        falls_back = options.dla.gpu_fallback
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK if falls_back else trt.BuilderFlag.DIRECT_IO)
