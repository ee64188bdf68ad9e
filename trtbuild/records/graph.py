"""Facts about a model and what was done to its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from trtbuild.recipe.dim_expressions import size_at
from trtbuild.recipe.precision import Precision
from trtbuild.records import Record


def count_of(output: str) -> str:
    """The output that holds the true shape of one that is padded to a fixed length."""
    return f"{output}_shape"


class Table(Record):
    """An axis that the graph indexes with an input's values, such as an embedding's rows."""

    rows: int | str
    """Its size: a number, or the size of another input's axis as that is written."""
    offset: int = 0
    """What the graph adds to each id before the lookup."""
    columns: tuple[int, int, int] | None = None
    """If only a part of the input indexes it: that axis, and the start and the end along it."""
    wraps: bool = True
    """Whether the source counts a negative index from the end, and does not refuse it."""


class TensorSpec(Record):
    """An input or output. A size is a number, a name, arithmetic on names, or None if unknown."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    range: tuple[float, float] | None = None
    values: tuple[int | str, ...] | None = None
    kind: str | None = None
    of: int | str | None = None
    is_guessed: bool = False
    """Whether `kind` is a guess, and not the recipe's word."""
    fed_by: str | None = None
    """For an input that is state: the output that is its value on the next call."""
    initial: Any = None
    """The state's value on the first call, to be broadcast. None means zeros."""
    is_aliased: bool = False
    """Whether the plan writes `fed_by` in place, so that both must be bound to one address."""
    tables: tuple[Table, ...] = ()
    """For an input that holds ids: what they index. TensorRT gives zeros for an id past one."""
    arithmetic: Precision | None = None
    """For an output: the lowest precision that the source and the recipe compute it in, which sets
    its default tolerance, or `exact` for integer arithmetic."""

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {self.dtype}[{sizes}]"

    @property
    def dimensions(self) -> list[str]:
        """Its sizes that are not numbers, as they are written."""
        return [size for size in (*self.shape, *(self.values or ())) if isinstance(size, str)]

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(size_at(size or 0, sizes) for size in self.shape)

    def values_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(size_at(value, sizes) for value in self.values or ())


class Origin(Record):
    """Where in the user's model a node comes from."""

    module: str = ""
    line: str = ""
    needs_fp32: bool = False
    """It is arithmetic on coordinates that trtbuild wrote, and that 16 bits would spoil."""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.module and f"module {self.module}", self.line]))


class PassReport(Record):
    name: str
    skipped: bool = False
    changes: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()
    """What the pass left alone, and why."""
    declined_nodes: dict[str, str] = Field(default_factory=dict)
    """The same reasons, by node name."""
