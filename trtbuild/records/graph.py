"""Describes a graph's inputs and outputs, where its nodes come from, and what passes changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from trtbuild.recipe.dim_expressions import size_at
from trtbuild.recipe.precision import Precision
from trtbuild.records import Record


def shape_output_name(output: str) -> str:
    """Return the name of the extra output that holds the true shape of a padded output."""
    return f"{output}_shape"


class Table(Record):
    """A lookup table that the graph indexes with an input's values, such as an embedding."""

    rows: int | str
    """The axis's size: a number, or the name or expression of another input's dimension."""
    offset: int = 0
    """What the graph adds to each id before the lookup."""
    columns: tuple[int, int, int] | None = None
    """The axis, start and end of the slice of the input that holds the ids. None means all."""
    wraps: bool = True
    """Whether the source model accepts a negative index, counting from the end."""


class TensorSpec(Record):
    """Describes an input or output of a graph: its name, dtype, shape and valid values.

    Each size in `shape` is a number, a dimension name, an expression of names, or None if unknown.
    """

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    range: tuple[float, float] | None = None
    values: tuple[int | str, ...] | None = None
    kind: str | None = None
    of: int | str | None = None
    is_guessed: bool = False
    """Whether trtbuild guessed `kind`, because the recipe does not state it."""
    fed_by: str | None = None
    """For a state input, the output that becomes its value in the next call."""
    initial: Any = None
    """The state's value on the first call, to be broadcast. None means zeros."""
    is_aliased: bool = False
    """Whether the plan writes `fed_by` in place, so that both must be bound to one address."""
    tables: tuple[Table, ...] = ()
    """The tables that this input's ids index. TensorRT returns zeros for an id out of range."""
    arithmetic: Precision | None = None
    """The lowest precision in which an output is computed, or `exact` for integer arithmetic. This
    sets the output's default tolerance.
    """

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {self.dtype}[{sizes}]"

    @property
    def dimensions(self) -> list[str]:
        """Return the symbolic entries of `shape` and `values`, such as `batch` or `2 * length`."""
        return [size for size in (*self.shape, *(self.values or ())) if isinstance(size, str)]

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(size_at(size or 0, sizes) for size in self.shape)

    def values_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(size_at(value, sizes) for value in self.values or ())


class Origin(Record):
    """The module and the source line in the user's model that a node comes from."""

    module: str = ""
    line: str = ""
    needs_fp32: bool = False
    """Whether the node is coordinate arithmetic that trtbuild added, which needs fp32."""
    keeps_range: bool = False
    """Whether the node is a plugin whose results were seen to be about as large as its operands."""
    is_converted: bool = False
    """Whether the node is an If or a Loop that trtbuild made from Python's control flow."""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.module and f"module {self.module}", self.line]))


class ConvertedFlow(Record):
    """A Python branch or loop of the model that became a part of the graph."""

    function: str
    line: str
    keyword: str
    """The Python statement, such as `if` or `for`."""
    op: str
    """The ONNX op that it became: `Where`, `If` or `Loop`."""
    on_data: bool
    """Whether the values in the inputs decide it, rather than their sizes alone."""
    sides: tuple[bool, ...] = ()
    """The values that a branch's condition has in the test cases."""
    trips: tuple[int, ...] = ()
    """The numbers of trips that a loop makes in the test cases."""


class PassReport(Record):
    name: str
    skipped: bool = False
    changes: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()
    """The rewrites that the pass decided against, each with the reason."""
    declined_nodes: dict[str, str] = Field(default_factory=dict)
    """The reasons in `declined`, by node name."""
