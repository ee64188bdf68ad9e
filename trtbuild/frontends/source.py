"""Defines the interface through which the pipeline uses a model, whether ONNX or torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

import onnx_graphsurgeon as gs

from trtbuild.data import Array, Arrays
from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import ModelError
from trtbuild.graph.origins import Origins
from trtbuild.profiles.points import Point
from trtbuild.records.graph import TensorSpec

PythonOp = Callable[[Sequence[Array]], list[Array]]
"""Computes the outputs of a plugin node from its inputs."""


@dataclass(frozen=True)
class ControlFlow:
    """Describes a Python branch or loop that an export has converted."""

    key: Hashable
    """Identifies the branch or loop in a `Visit`."""
    function: str
    line: str
    keyword: str
    op: str
    """The ONNX op that it became: Where, If or Loop."""
    on_data: bool
    """Whether the values in the inputs decide it, and not only their sizes."""

    @property
    def is_loop(self) -> bool:
        return self.keyword in ("for", "while")


@dataclass
class Visit:
    """Records which way the converted branches and loops went in one run of the model."""

    sides: set[tuple[Hashable, bool]] = field(default_factory=set)
    trips: dict[Hashable, list[int]] = field(default_factory=dict)
    """The number of trips of a loop, for each time that it ran."""
    gaps: dict[tuple[Hashable, bool], float] = field(default_factory=dict)
    """For each (condition, outcome), how far the run was from that outcome, or 0 if it had it."""
    constants: set[float] = field(default_factory=set)
    """The numbers that tensors were compared with."""


@dataclass(frozen=True)
class Export:
    """Holds an exported ONNX graph, with the module and source line of each node."""

    graph: gs.Graph
    origins: Origins
    exporter: str | None = None
    """The name of the torch exporter, or None if the source is an ONNX file."""
    branches: Sequence[Point] = ()
    """Extra shapes to check, at which the model takes another path than it did when traced."""
    warnings: Sequence[str] = ()
    python_ops: Mapping[str, PythonOp] = field(default_factory=dict)
    """The model's own op that each plugin node stands for, by the node's name."""
    unwrapped: Export | None = None
    """The export of the model alone, if the recipe adds `preprocess` or `postprocess`."""
    control_flow: Sequence[ControlFlow] = ()


class NotNeeded(ModelError):
    """Raised by an export attempt that does not apply to this model, so that it is skipped."""


class ExportBlocked(ModelError):
    """Raised when specific lines of the model's code cannot be exported."""

    def __init__(self, what: str, blockers: Sequence[Blocker]) -> None:
        super().__init__(what)
        self.blockers = blockers


class Source(Protocol):
    """Represents a model that can be run for reference outputs, and exported to ONNX."""

    inputs: list[TensorSpec]
    metadata: dict[str, str]

    @property
    def warnings(self) -> list[str]: ...

    def run(self, inputs: Arrays) -> Arrays:
        """Run the original model, and return the outputs that later stages are compared with.

        Raises RunFailed if it fails on these inputs, or CannotLoad if it cannot be run at all.
        """

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        """Yield each way to export this model to ONNX as (name, function), the preferred one first.

        Calling a function runs that export, and raises ModelError if it fails.
        """


@runtime_checkable
class CodeSource(Protocol):
    """Lists the extra methods that a torch model provides beyond `Source`, and ONNX files lack.

    Most of them inspect the model's Python code, for example to explain a failed export.
    """

    note: str
    """A remark for the report on whether the reference ran on the CPU or the GPU."""

    def reference(self, inputs: Arrays) -> Arrays:
        """Return the same outputs as `run`, computed on a GPU if that is possible."""

    def fingerprint(self, examples: Sequence[Arrays]) -> str:
        """Return a hash of the model's code, its weights, and its behavior on these inputs."""

    def refuse_hidden_state(self, samples: Sequence[Arrays]) -> None:
        """Raise ModelError if the model's outputs depend on earlier calls.

        `samples` are two inputs of the same shape.
        """

    def blockers(self, example: Arrays, resized: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        """Return the lines of the model that a trace cannot capture.

        Each item of `resized` is a dimension's name, and `example` with that dimension changed.
        """

    def visit(self, inputs: Arrays) -> Visit:
        """Run the model, and return which way the control flow of its latest export goes."""

    def first_mismatch(self, export: Export, inputs: Arrays) -> Blocker | None:
        """Return the first intermediate tensor of the model that the exported graph gets wrong."""
