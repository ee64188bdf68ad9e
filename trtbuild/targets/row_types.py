"""The kinds of row in `table.py`. This needs neither ONNX nor TensorRT."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Flavor = Literal["rtx", "tensorrt"]
Version = tuple[int, ...]


@dataclass(frozen=True)
class Releases:
    """Mainline from `since` up to but not including `before`, and perhaps TensorRT-RTX."""

    since: Version | None = (8, 6)
    """None means no mainline release."""
    before: Version | None = None
    rtx: bool = False

    def include(self, flavor: Flavor, version: Version) -> bool:
        if flavor == "rtx":
            return self.rtx
        is_earlier = self.before is None or version < self.before
        return self.since is not None and version >= self.since and is_earlier


@dataclass(frozen=True)
class Feature:
    what: str
    releases: Releases
    source: str


@dataclass(frozen=True)
class GpuPrecision:
    capability: Version
    """The lowest compute capability that has it."""
    gpus: str
    source: str


@dataclass(frozen=True)
class Operand:
    dtype: str
    shape: Sequence[object] | None
    values: Any
    """An array, or None where the graph computes it."""


@dataclass(frozen=True)
class NodeFacts:
    """What a row may ask about a node."""

    op: str
    attrs: Mapping[str, Any]
    inputs: Sequence[Operand | None]
    """None stands for an optional input whose name is empty."""
    outputs: int

    def input(self, index: int) -> Operand | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def lacks(self, *indices: int) -> bool:
        return any(self.input(index) is None for index in indices)

    def computes(self, *indices: int) -> bool:
        return any(each and each.values is None for each in map(self.input, indices))

    def dtype(self, index: int) -> str:
        return each.dtype if (each := self.input(index)) else ""

    def shape(self, index: int) -> Sequence[object]:
        """Empty where the rank is unknown."""
        return (each.shape or ()) if (each := self.input(index)) else ()

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    def values(self, index: int) -> list[Any]:
        """Empty unless the input is a constant."""
        each = self.input(index)
        return [] if each is None or each.values is None else each.values.ravel().tolist()


@dataclass(frozen=True)
class Form:
    """A way of writing an op that some parsers refuse or misread."""

    ops: str
    """Separated by spaces."""
    when: str
    releases: Releases
    source: str
    test: Callable[[NodeFacts], object] = lambda node: True
    dtypes: tuple[str, ...] = ()
    """Those of the first input with which it happens. Empty means any."""
    wrong: str = ""
    """What the parser makes of it with no complaint. Empty means that it is refused."""
    mended_by: str = ""
    """The pass that rewrites it."""
    in_fp32: bool = False
    """The node is right in fp32, so it is kept there."""
    fix: str = ""
    """What a user can do where it remains."""

    def matches(self, node: NodeFacts) -> bool:
        is_typed = not self.dtypes or node.dtype(0) in self.dtypes
        return node.op in self.ops.split() and is_typed and bool(self.test(node))
