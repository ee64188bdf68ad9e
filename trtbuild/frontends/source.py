"""What the rest of trtbuild needs of a model, whichever kind it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import onnx_graphsurgeon as gs

from trtbuild.data import Arrays
from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import ModelError
from trtbuild.graph.origins import Origins
from trtbuild.profiles.points import Point
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class Export:
    graph: gs.Graph
    origins: Origins
    exporter: str | None = None
    """None for a model that was ONNX already."""
    branches: Sequence[Point] = ()
    """Shapes at which the model does not do just what it did while it was traced."""
    warnings: Sequence[str] = ()
    unwrapped: Export | None = None
    """The model's own, where the recipe adds steps before or after it."""


class ExportBlocked(ModelError):
    """An export that is refused for what particular lines of the model do."""

    def __init__(self, what: str, blockers: Sequence[Blocker]) -> None:
        super().__init__(what)
        self.blockers = blockers


class Source(Protocol):
    inputs: list[TensorSpec]
    metadata: dict[str, str]

    @property
    def warnings(self) -> list[str]: ...

    def run(self, inputs: Arrays) -> Arrays:
        """The reference outputs. Raises RunFailed or CannotLoad."""

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        """Named ways to get a graph, the best first. Each may raise ModelError."""


@runtime_checkable
class Traced(Protocol):
    """A source that is code, and so can tell why its export went wrong."""

    note: str
    """Where the reference was computed, if there was a choice."""

    def reference(self, inputs: Arrays) -> Arrays:
        """What `run` gives, from a GPU where there is one."""

    def fingerprint(self, examples: Sequence[Arrays]) -> str:
        """A hash of its code, its weights, and what it does with these inputs."""

    def refuse_hidden_state(self, samples: Sequence[Arrays]) -> None:
        """Raises ModelError if a result depends on earlier calls. Takes two samples of a shape."""

    def blockers(self, example: Arrays, moved: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        """What no trace can capture. Each of `moved` differs in the dimension that it names."""

    def first_mismatch(self, export: Export, inputs: Arrays) -> Blocker | None:
        """The first tensor of the model that the graph does not hold."""
