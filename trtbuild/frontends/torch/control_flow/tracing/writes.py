"""Tracks the tensors from outside a loop that it changes in place, as `out[:, t] = y` does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from trtbuild.frontends.torch.control_flow.tracing.carried import Carried
from trtbuild.frontends.torch.control_flow.tracing.indexing import RowAccess
from trtbuild.frontends.torch.control_flow.tracing.tracer import Region, Tracer


@dataclass(eq=False)
class _Filled:
    """Describes a tensor of which each trip writes one row, so it can be a Loop's scan output."""

    tensor: Any
    initial: Any
    axis: int
    is_backward: bool
    row: Any = None


class Writes:
    """Holds the tensors that one loop changes in place."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._whole: dict[int, tuple[Any, Carried]] = {}
        self._filled: dict[int, _Filled] = {}

    @property
    def carried(self) -> list[Carried]:
        return [each for _, each in self._whole.values()]

    @property
    def rows(self) -> list[Any]:
        return [each.row for each in self._filled.values()]

    def start(self, region: Region, index: Any, count: Any) -> None:
        """Prepare the tensors for a trip, once each of `carried` has its `start`."""
        for tensor, each in self._whole.values():
            self._tracer.overwrite(tensor, each.start)
        for key, filled in self._filled.items():
            position = -index + (count - 1) if filled.is_backward else index
            filled.row = filled.initial[(*[slice(None)] * filled.axis, position)].clone()
            access = RowAccess(filled.axis, self._tracer.indexer.formula(position))
            region.rows[key] = access, filled.row

    def fit(self, region: Region, index: Any, count: Any) -> bool:
        """Return whether a trip made only the known writes. If not, record the new ones.

        `count` is the number of trips if every one of them is sure to run, and else None.
        """
        accesses = {key: self._row_access(region, key, index, count) for key in region.accesses}
        for tensor, carried in self._whole.values():
            carried.end = tensor.clone()
        new = {k: v for k, v in region.written.items() if k not in self._whole}
        for key in [each for each in self._filled if not accesses.get(each)]:
            filled = self._filled.pop(key)
            new[key] = filled.tensor, filled.initial
            accesses[key] = None
        for key, (tensor, before) in new.items():
            if access := accesses.get(key):
                self._filled[key] = _Filled(tensor, before, *access)
            else:
                self._whole[key] = tensor, Carried(before)
        return not new

    def undo(self) -> None:
        for tensor, carried in self._whole.values():
            self._tracer.overwrite(tensor, carried.initial)
        for each in self._filled.values():
            self._tracer.overwrite(each.tensor, each.initial)

    def finish(self, stacks: list[Any]) -> None:
        """Write the loop's results into the tensors. `stacks` has each of `rows` over all trips."""
        for tensor, carried in self._whole.values():
            self._tracer.overwrite(tensor, carried.result)
        for each, rows in zip(self._filled.values(), stacks, strict=True):
            ordered = rows.flip(0) if each.is_backward else rows
            each.tensor.copy_(ordered.movedim(0, each.axis))

    def _row_access(self, region: Region, key: int, index: Any, count: Any) -> Any:
        """Return (axis, is_backward) if the trips go through all rows of a tensor, one each."""
        known = self._filled[key].tensor if key in self._filled else None
        if count is None or (tensor := region.written.get(key, [known])[0]) is None:
            return None
        indexer, sizes = self._tracer.indexer, self._tracer.sizes
        counter, last = indexer.formula(index), indexer.formula(count - 1)
        for access in region.accesses[key]:
            is_backward = (access.position + counter - last).expand() == 0
            is_in_order = is_backward or access.position == counter
            if is_in_order and sizes.are_equal(tensor.shape[access.axis], count):
                return access.axis, is_backward
        return None
