"""What the child process is asked to do, and what it answers."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar, Literal

from trtbuild.recipe.builder import Builder
from trtbuild.records import Record
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import PlanProfile


class Job(Record):
    handler: ClassVar[str]
    """The module in this package whose `handle(trt, job)` does the work."""
    module: str
    """`tensorrt` or `tensorrt_rtx`."""
    options: Builder
    onnx: Path
    plan: Path


class BuildJob(Job):
    handler = "builder"
    inputs: tuple[TensorSpec, ...]
    profiles: tuple[PlanProfile, ...]
    parse_only: bool = False


class Complaint(Record):
    """One reason why TensorRT made no plan."""

    message: str
    node: str | None = None
    crash: str | None = None
    """If TensorRT's process died: the name of the signal, or `exit`."""


class Built(Record):
    version: str
    blockers: tuple[Complaint, ...] = ()


class RunJob(Job):
    handler = "runner"
    inputs: Path
    """An archive of input sets."""
    outputs: Path


class Run(Record):
    case: int
    profile: int
    runner: Literal["polygraphy", "Engine"] = "polygraphy"


class Ran(Record):
    runs: tuple[Run, ...]
    """In the order of the output sets in the job's archive."""
