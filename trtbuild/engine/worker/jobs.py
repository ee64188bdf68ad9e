"""What the child process is asked to do, and what it answers."""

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
    """`tensorrt` or `tensorrt_rtx`."""
    options: Builder
    onnx: Path
    plan: Path

    @property
    def times_kernels(self) -> bool:
        """Whether the job measures time on the GPU, and so must hold the timing lock throughout."""
        return False


class BuildJob(Job):
    handler = "builder"
    inputs: tuple[TensorSpec, ...]
    profiles: tuple[PlanProfile, ...]
    parse_only: bool = False

    @property
    def times_kernels(self) -> bool:
        return self.module == "tensorrt"  # TensorRT-RTX picks its kernels without timing them.


class Complaint(Record):
    """One reason why TensorRT made no plan."""

    message: str
    node: str | None = None
    crash: str | None = None
    """If TensorRT's process died: the name of the signal, or `exit`."""


class Built(Record):
    version: str
    blockers: tuple[Complaint, ...] = ()


class CallJob(Job):
    """One that calls the plan as `Engine` does."""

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
    """The input sets that are calls in a row, each with the state that the one before left."""
    inputs: Path
    """An archive of input sets."""
    outputs: Path


class Runner(str, Enum):
    """What ran a plan during the engine check. The manifest stores these values."""

    POLYGRAPHY = "polygraphy"
    ENGINE = "Engine"
    ENGINE_WITH_STATE = "Engine with state"
    ENGINE_WITH_CACHE = "Engine with a cache"


class Run(Record):
    case: int
    profile: int
    runner: Runner = Runner.POLYGRAPHY


class Ran(Record):
    runs: tuple[Run, ...]
    """In the order of the output sets in the job's archive."""
