"""Defines the jobs that the worker process accepts, and the results that it returns."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from trtbuild.recipe.schema.builder import Builder
from trtbuild.records import Record
from trtbuild.records.buckets import Padding
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import PlanProfile
from trtbuild.records.stages import Runnable

C = TypeVar("C", bound="CallJob")


class Job(Record):
    handler: ClassVar[str]
    """The module in this package whose `handle(trt, job)` does the work."""
    module: str
    """The TensorRT package to import: `tensorrt` or `tensorrt_rtx`."""
    options: Builder
    onnx: Path
    plan: Path

    @property
    def times_kernels(self) -> bool:
        """Whether the job times GPU kernels, and so must lock out other such jobs on that GPU."""
        return False


class BuildJob(Job):
    handler = "builder"
    inputs: tuple[TensorSpec, ...]
    profiles: tuple[PlanProfile, ...]
    parse_only: bool = False

    @property
    def times_kernels(self) -> bool:
        return self.module == "tensorrt"  # TensorRT-RTX picks its kernels without timing them.


class BuilderError(Record):
    """An error from TensorRT's parser or builder, or a crash of the worker process."""

    message: str
    node: str | None = None
    crash: str | None = None
    """The name of the signal that killed the worker, or `exit`. None if it did not crash."""


class BuildResult(Record):
    version: str
    blockers: tuple[BuilderError, ...] = ()


class CallJob(Job):
    """The base class of jobs that load a plan and call it the way `Engine` does."""

    specs: tuple[TensorSpec, ...] = ()
    profiles: tuple[PlanProfile, ...] = ()
    padding: Padding | None = None
    kernels: Path | None = None

    @classmethod
    def on(cls: type[C], plan: Runnable, **fields: Any) -> C:
        return cls(
            module=plan.module,
            options=plan.options,
            onnx=plan.files["onnx"],
            plan=plan.files["plan"],
            specs=plan.bindings.inputs,
            profiles=plan.profiles,
            padding=plan.padding,
            kernels=plan.kernels,
            **fields,
        )


class RunJob(CallJob):
    handler = "runner"
    steps: tuple[int, ...] = ()
    """The indices of the input sets to run in sequence, carrying the state between them."""
    inputs: Path
    """The path of an archive with one set of inputs for each test case."""
    outputs: Path


class Runner(str, Enum):
    """The ways in which a plan is run when its accuracy is checked on the GPU.

    The values are written to manifests, so they must not change.
    """

    POLYGRAPHY = "polygraphy"
    ENGINE = "Engine"
    ENGINE_AFTER_SMALLER = "Engine after a smaller call"
    ENGINE_WITH_STATE = "Engine with state"
    ENGINE_WITH_CACHE = "Engine with a cache"
    SPECIALIZED = "Engine with specialized kernels"


class Run(Record):
    case: int
    profile: int
    runner: Runner = Runner.POLYGRAPHY


class RunResult(Record):
    runs: tuple[Run, ...]
    """One entry for each set of outputs in the job's output archive, in the same order."""
    crash: str | None = None
    """CUDA's error if a kernel crashed. `runs` then has only that run, and there is no archive."""
