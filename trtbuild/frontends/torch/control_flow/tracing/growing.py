"""Follows a tensor that a loop makes longer on each trip, as `out = torch.cat([out, y], 1)` does.

The tensors in a Loop keep their shapes. So each trip gives only its new piece, and the pieces are
joined after the loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from trtbuild.frontends.torch.control_flow.sites import Unconvertible
from trtbuild.frontends.torch.control_flow.tracing import values
from trtbuild.frontends.torch.control_flow.tracing.sequences import Join, Rows


class GrowingTensor:
    """Stands for the tensor during a trip. All that the trip can do with it is to add pieces."""

    def __init__(self, error: Unconvertible, join: Join | None = None) -> None:
        """`join` is the `torch.cat` that made it, or None for the tensor at the start of a trip."""
        self.error, self.join = error, join

    def _refuse(self, *args: Any) -> NoReturn:
        raise self.error

    __getattr__ = __getitem__ = __len__ = __neg__ = __matmul__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        operands = values.leaves(values.snapshot([args, kwargs]))
        error = next(each.error for each in operands if isinstance(each, GrowingTensor))
        if (join := Join.of_call(function, args, kwargs)) is None:
            raise error
        return GrowingTensor(error, join)


@dataclass(eq=False)
class Concatenated:
    """Describes a tensor to which each trip adds a piece of one shape."""

    before: Any
    dtype: torch.dtype
    error: Unconvertible
    """What to raise if a trip uses the tensor in any other way."""
    growing: GrowingTensor | None = None
    row: Any = None
    """The piece that a trip adds."""
    axis: int = 0
    at_front: bool = False
    result: Any = None

    def start(self) -> None:
        self.growing = GrowingTensor(self.error)

    def follows(self, end: Any) -> bool:
        """If a trip made `end` by adding tensors at one side, record them and return True."""
        if not isinstance(end, GrowingTensor) or end.join is None:
            return False
        pieces = list(end.join.pieces)
        self.axis, self.at_front = end.join.axis, pieces[-1] is self.growing
        is_kept = pieces.pop(-1 if self.at_front else 0) is self.growing
        if not (is_kept and pieces and all(map(torch.is_tensor, pieces))):
            return False
        self.row = torch.cat(pieces, self.axis).to(self.dtype)
        return True

    def finish(self, stacked: Any) -> None:
        """Set the result from the pieces of all trips, which have an axis for the trips."""
        new = Rows(stacked.flip(0) if self.at_front else stacked)
        # A tensor such as `torch.empty(0)` may start a concatenation of any rank.
        old = [self.before] if self.before.dim() == self.row.dim() else []
        pieces = [new, *old] if self.at_front else [*old, new]
        self.result = Join(pieces, self.axis).result()

    def give_up(self, error: Unconvertible) -> None:
        self.result = values.Unusable(self.error)
