"""Defines static-shape replacements for tensors whose length depends on data.

`Padded` is such a tensor, padded to its maximum length. `Counted` is an integer computed from its
unpadded length.
"""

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
    """A tensor padded to a fixed size along `axis`, whose first `count` entries are real."""

    tensor: gs.Tensor
    axis: int
    count: gs.Tensor
    """The number of real entries, as an int64 vector of length 1."""

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def capacity(self) -> int:
        return self.tensor.shape[self.axis]

    def with_tensor(self, tensor: gs.Tensor, axis: int | None = None) -> Padded:
        return replace(self, tensor=tensor, axis=self.axis if axis is None else axis)

    def is_real(self, op: Formula) -> gs.Tensor:
        """Return a mask that is false for the padding, shaped to broadcast over the tensor."""
        return op.along(op.Less(np.arange(self.capacity), self.count), self.axis, self.rank)

    def masked(self, op: Formula, fill: Any) -> gs.Tensor:
        """Return the tensor with `fill` in its padding."""
        is_real = self.is_real(op)
        if not walk.is_dtype(self.tensor, bool):
            return op.Where(is_real, self.tensor, fill)
        kept = op.And(self.tensor, is_real)
        if isinstance(fill, gs.Tensor):
            return op.Or(kept, op.And(fill, op.Not(is_real)))
        return op.Or(kept, op.Not(is_real)) if fill else kept

    def sizes(self, op: Formula) -> list[gs.Tensor]:
        return [self.count if a == self.axis else op.size(self.tensor, a) for a in range(self.rank)]


@dataclass(frozen=True)
class Counted:
    """An integer tensor computed from data-dependent lengths, such as the number of boxes kept.

    `empty` is its value when all those lengths are 0, and `full` when all are at their maximum.
    """

    tensor: gs.Tensor
    empty: Array
    full: Array

    @property
    def varying_index(self) -> int | None:
        positions = np.flatnonzero(self.empty != self.full)
        if len(positions) > 1:
            raise Decline("a tensor has more than one axis whose length depends on data")
        return int(positions[0]) if len(positions) else None

    def at(self, op: Formula, position: int) -> gs.Tensor:
        return op.Gather(op.reshape(self.tensor, -1), [position])


Value: TypeAlias = Padded | Counted | gs.Tensor


@dataclass(frozen=True)
class PaddedCall:
    """A node that is being rewritten to have static shapes, along with its rewritten inputs.

    Each of `operands` is a `Padded` (a tensor padded to its maximum length), a `Counted` (an
    integer computed from an unpadded length) or an ordinary tensor.
    """

    node: gs.Node
    op: Formula
    context: Context
    operands: list[Any]

    def tensor(self, index: int) -> Any:
        value = self.operands[index] if index < len(self.operands) else None
        if isinstance(value, gs.Variable) and value.shape is not None:
            self.context.shape(value)  # This fills in the sizes that the profiles make static.
        return value.tensor if isinstance(value, Padded | Counted) else value

    @property
    def tensors(self) -> list[Any]:
        return [self.tensor(index) for index in range(len(self.operands))]

    def clone(self, **others: Any) -> list[gs.Tensor]:
        """Add a copy of `self.node` that reads the padded inputs, and return its outputs.

        A keyword `at<N>` overrides input N: `clone(at1=x)` passes `x` as input 1.
        """
        operands = [others.get(f"at{index}", each) for index, each in enumerate(self.tensors)]
        return self.op.clone(self.node, *operands)

    def max_values(self, index: int) -> list[int]:
        """Return the largest values of the node's input `index`, such as a shape or a TopK's K."""
        value = self.operands[index]
        values = value.full if isinstance(value, Counted) else walk.constant(value)
        if values is None:
            raise self.unsupported()
        return values.ravel().tolist()

    def max_shape(self, index: int) -> tuple[int, ...]:
        """Return the largest shape that the input at `index` can have."""
        return self.context.largest(self.tensor(index))

    def unsupported(self) -> Decline:
        described = origins.describe(self.node, self.context.origins)
        return Decline(
            f"{described} has an input whose length depends on data, "
            "and cannot be rewritten to use a padded input instead"
        )


PaddedRule: TypeAlias = Callable[[PaddedCall], Value | list[Value] | None]


def compacted(op: Formula, chosen: gs.Tensor) -> Padded:
    """Compute `nonzero(chosen)` for a bool vector, padded to the vector's length.

    The indices of the true entries come first, and those of the false entries are the padding.
    """
    positions = np.arange(chosen.shape[0], dtype=np.int32)
    so_far = op.CumSum(op.cast(chosen, np.int32), np.int32(0))
    count = op.slice(so_far, 0, len(positions) - 1)
    targets = op.Where(chosen, op.Sub(so_far, 1), op.Add(op.Sub(count, so_far), positions))
    order = op.ScatterElements(np.zeros_like(positions), targets, positions)
    return Padded(op.cast(order, np.int64), 0, op.cast(count, np.int64))
