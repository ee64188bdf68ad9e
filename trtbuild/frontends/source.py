"""What the rest of trtbuild needs of a model, whichever kind it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_graphsurgeon as gs

from trtbuild.data import Arrays
from trtbuild.graph.origins import Origins
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class Export:
    graph: gs.Graph
    origins: Origins
    exporter: str | None = None
    """None for a model that was ONNX already."""


class Source(Protocol):
    inputs: list[TensorSpec]
    warnings: list[str]

    def run(self, inputs: Arrays) -> Arrays:
        """The reference outputs. Raises RunFailed or CannotLoad."""

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        """Named ways to get a graph, the best first. Each may raise ModelError."""
