"""What stands for a tensor whose length, or whose value as a size, depends on data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import origins, walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import Context, Decline


@dataclass(frozen=True)
class Padded:
    """Along `axis`, which has a fixed size, only the first `count` places are real."""

    tensor: gs.Tensor
    axis: int
    count: gs.Tensor
    """An int64 vector of length 1."""

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def room(self) -> int:
        return self.tensor.shape[self.axis]

    def holding(self, tensor: gs.Tensor, axis: int | None = None) -> Padded:
        return replace(self, tensor=tensor, axis=self.axis if axis is None else axis)

    def is_real(self, op: Formula) -> gs.Tensor:
        """Ready to broadcast."""
        return op.along(op.Less(np.arange(self.room), self.count), self.axis, self.rank)

    def masked(self, op: Formula, fill: Any) -> gs.Tensor:
        if walk.is_dtype(self.tensor, bool):
            return op.And(self.tensor, self.is_real(op))
        return op.Where(self.is_real(op), self.tensor, fill)

    def sizes(self, op: Formula) -> list[gs.Tensor]:
        return [self.count if a == self.axis else op.size(self.tensor, a) for a in range(self.rank)]


@dataclass(frozen=True)
class Counted:
    """Integers that are computed from counts, with their values at the least and at the most."""

    tensor: gs.Tensor
    empty: Array
    full: Array

    @property
    def varying_place(self) -> int | None:
        places = np.flatnonzero(self.empty != self.full)
        if len(places) > 1:
            raise Decline("two sizes of one tensor depend on data")
        return int(places[0]) if len(places) else None

    def at(self, op: Formula, place: int) -> gs.Tensor:
        return op.Gather(op.reshape(self.tensor, -1), [place])


Value: TypeAlias = Padded | Counted | gs.Tensor


@dataclass(frozen=True)
class PaddedCall:
    """One node, with what stands for each of its inputs."""

    node: gs.Node
    op: Formula
    context: Context
    operands: list[Any]

    def tensor(self, index: int) -> Any:
        value = self.operands[index] if index < len(self.operands) else None
        if isinstance(value, gs.Variable) and value.shape is not None:
            self.context.shape(value)  # which puts in the sizes that the profiles fix
        return value.tensor if isinstance(value, Padded | Counted) else value

    @property
    def tensors(self) -> list[Any]:
        return [self.tensor(index) for index in range(len(self.operands))]

    def again(self, **others: Any) -> list[gs.Tensor]:
        """The same op, with any operand replaced by its place, as in `at1=indices`."""
        operands = [others.get(f"at{index}", each) for index, each in enumerate(self.tensors)]
        return self.op.again(self.node, *operands)

    def most(self, index: int) -> list[int]:
        """The values of an operand that is a size, at their largest."""
        value = self.operands[index]
        values = value.full if isinstance(value, Counted) else walk.constant(value)
        if values is None:
            raise self.unsupported()
        return values.ravel().tolist()

    def room_of(self, index: int) -> tuple[int, ...]:
        """The largest shape of an operand."""
        return self.context.largest(self.tensor(index))

    def unsupported(self) -> Decline:
        described = origins.describe(self.node, self.context.origins)
        return Decline(f"this form of {described} cannot take a list whose length depends on data")


PaddedRule: TypeAlias = Callable[[PaddedCall], Value | list[Value] | None]


def compacted(op: Formula, chosen: gs.Tensor) -> Padded:
    """The indices of a fixed vector's true places. The others follow, so that none repeats."""
    places = np.arange(chosen.shape[0], dtype=np.int32)
    so_far = op.CumSum(op.cast(chosen, np.int32), np.int32(0))
    count = op.slice(so_far, 0, len(places) - 1)
    targets = op.Where(chosen, op.Sub(so_far, 1), op.Add(op.Sub(count, so_far), places))
    order = op.ScatterElements(np.zeros_like(places), targets, places)
    return Padded(op.cast(order, np.int64), 0, op.cast(count, np.int64))
