"""Defines the row types of the tables in `table.py`. It imports neither ONNX nor TensorRT."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Flavor = Literal["rtx", "tensorrt"]
Version = tuple[int, ...]


@dataclass(frozen=True)
class Releases:
    """A set of TensorRT releases.

    It holds the mainline releases with `since <= version < before`, and all TensorRT-RTX releases
    if `rtx` is true.
    """

    since: Version | None = (8, 6)
    """The first mainline (non-RTX) release, or None if no mainline release is included."""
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
    """The lowest CUDA compute capability that supports the precision."""
    gpus: str
    source: str


@dataclass(frozen=True)
class Operand:
    dtype: str
    shape: Sequence[object] | None
    values: Any
    """The array of a constant input, or None if the input is computed at run time."""


@dataclass(frozen=True)
class NodeFacts:
    """An ONNX node's op type, attributes and inputs, as plain data that needs no ONNX import.

    `Form.matches` reads it to decide whether TensorRT's parser has a known problem with the node.
    """

    op: str
    attrs: Mapping[str, Any]
    inputs: Sequence[Operand | None]
    """The node's inputs, with None for an omitted optional input."""
    outputs: int

    def input(self, index: int) -> Operand | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def lacks(self, *indices: int) -> bool:
        """Return whether any of these inputs is omitted."""
        return any(self.input(index) is None for index in indices)

    def computes(self, *indices: int) -> bool:
        """Return whether any of these inputs is computed at run time, and so is no constant."""
        return any(each and each.values is None for each in map(self.input, indices))

    def dtype(self, index: int) -> str:
        return each.dtype if (each := self.input(index)) else ""

    def shape(self, index: int) -> Sequence[object]:
        """Return the shape of an input, or () if its rank is unknown."""
        return (each.shape or ()) if (each := self.input(index)) else ()

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    def values(self, index: int) -> list[Any]:
        """Return the values of a constant input as a flat list, or [] for any other input."""
        each = self.input(index)
        return [] if each is None or each.values is None else each.values.ravel().tolist()


@dataclass(frozen=True)
class Form:
    """A variant of an ONNX op that some TensorRT parsers reject or silently misread."""

    ops: str
    """The op types that this row applies to, separated by spaces."""
    when: str
    releases: Releases
    source: str
    test: Callable[[NodeFacts], object] = lambda node: True
    dtypes: tuple[str, ...] = ()
    """The dtypes of the first input that trigger the problem. Empty means every dtype."""
    wrong: str = ""
    """What the parser silently gets wrong. Empty means that the parser rejects the node."""
    fixed_by: str = ""
    """The name of the pass that rewrites this variant into a supported one."""
    in_fp32: bool = False
    """True if the node works in fp32, so the workaround is to keep it in fp32."""
    fix: str = ""
    """The advice to show the user if no pass could rewrite the node."""

    def matches(self, node: NodeFacts) -> bool:
        is_typed = not self.dtypes or node.dtype(0) in self.dtypes
        return node.op in self.ops.split() and is_typed and bool(self.test(node))
