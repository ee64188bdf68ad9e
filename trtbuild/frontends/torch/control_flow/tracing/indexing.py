"""Reads and writes a tensor at an index that is itself traced, such as a loop's counter.

torch would turn such an index into a Python number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from trtbuild.frontends.torch.control_flow.sites import Site, Unconvertible
from trtbuild.frontends.torch.control_flow.tracing import values
from trtbuild.frontends.torch.control_flow.tracing.sizes import DynamicSizes, expression

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "rsub": lambda a, b: b - a,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "clone": lambda a: a,
}
_ONLY_ITEM = object()
"""Takes the place of a traced integer in `Key.rest`."""
_FIX = "slice the same number of items each time, or use the whole axis with a mask"


def is_index(value: Any) -> bool:
    """Return whether a value is a tensor that stands for one integer."""
    return torch.is_tensor(value) and not value.dim() and value.dtype in (torch.int32, torch.int64)


@dataclass(frozen=True)
class Key:
    """Holds an index expression, split into its traced parts and the rest."""

    positions: dict[int, Any]
    """For each axis with a traced index, the position or the vector of positions that it takes."""
    rest: tuple[Any, ...]
    """The key to apply to the tensor after `positions` have been gathered from it."""
    whole: tuple[Any, ...] = ()
    """A key that has only the traced parts."""

    @property
    def after_gathering(self) -> tuple[Any, ...]:
        return tuple(item for item in self.rest if item is not _ONLY_ITEM)


@dataclass(frozen=True)
class RowAccess:
    """Says that an index expression takes one position on an axis."""

    axis: int
    position: Any
    """The position, as a formula of loop counters."""


class Indexer:
    """Follows the arithmetic on loop counters, to know the length and the bounds of a slice."""

    def __init__(self, sizes: DynamicSizes) -> None:
        self._sizes = sizes
        self._formulas: dict[int, tuple[Any, Any]] = {}
        self._counts: dict[Any, Any] = {}

    def add_counter(self, index: Any, count: Any) -> None:
        """Note that the tensor `index` runs from 0 to below the size `count`."""
        self._counts[self.formula(index)] = expression(count)

    def follow(self, name: str, operands: Any, result: Any) -> None:
        """Note how a call computed an integer from others."""
        name = name.strip("_").removeprefix("r" if name in ("__radd__", "__rmul__") else "")
        are_integers = all(map(_is_integer, operands))
        if name in _ARITHMETIC and is_index(result) and are_integers:
            self._formulas[id(result)] = (
                result,
                _ARITHMETIC[name](*map(self.formula, operands)).expand(),
            )

    def formula(self, index: Any) -> Any:
        if not torch.is_tensor(index):
            return expression(index)
        return self._formulas.setdefault(id(index), (index, sympy.Dummy(integer=True)))[1]

    def signs(self, one: Any, other: Any) -> set[int]:
        """Return the signs that `one - other` may have, as far as the loops' bounds tell."""
        are_integers = _is_integer(one) and _is_integer(other)
        if not are_integers or not (is_index(one) or is_index(other)):
            return {-1, 0, 1}
        ends = self._extremes(sympy.expand(self.formula(one) - self.formula(other)))

        def may_be(compare: Any) -> bool:
            return not ends or any(self._sizes.can_hold(runs & compare(v, 0)) for v, runs in ends)

        zero = may_be(sympy.Le) and may_be(sympy.Ge)
        return {s for s, may in {-1: may_be(sympy.Lt), 0: zero, 1: may_be(sympy.Gt)}.items() if may}

    def split(self, tensor: Any, key: Any) -> Key | None:
        """Return the traced parts of `tensor[key]`, or None if it has none."""
        items = list(key) if isinstance(key, tuple) else [key]
        positions, whole = {}, [slice(None)] * tensor.dim()
        for place, axis in _axes(items, tensor.dim()):
            item, size = items[place], tensor.shape[axis]
            if is_index(item):
                positions[axis], items[place] = self._from_start(item, size), _ONLY_ITEM
            elif isinstance(item, slice) and any(map(is_index, (item.start, item.stop))):
                positions[axis], items[place] = (
                    self._slice(item, size),
                    slice(None, None, item.step),
                )
            if axis in positions:
                whole[axis] = slice(item.start, item.stop) if isinstance(item, slice) else item
        return Key(positions, tuple(items), tuple(whole)) if positions else None

    def row_accesses(self, tensor: Any, key: Any) -> dict[RowAccess, tuple[Any, ...]]:
        """Return each single traced position in `tensor[key]`, with the key for that row."""
        items = list(key) if isinstance(key, tuple) else [key]
        return {
            RowAccess(axis, self.formula(items[place])): (*items[:place], *items[place + 1 :])
            for place, axis in _axes(items, tensor.dim())
            if is_index(items[place])
        }

    def gather(self, tensor: Any, key: Key) -> Any:
        """Apply the traced parts of a key."""
        for axis, positions in sorted(key.positions.items(), reverse=True):
            before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
            if self._sizes.can_hold(tensor.shape[axis] == 0):
                # TensorRT rejects a Gather from an empty axis, even in a loop that has no trips.
                tensor = torch.cat([tensor, tensor.new_zeros([*before, 1, *after])], axis)
            shape = [*before, *positions.shape, *after]
            tensor = torch.onnx.ops.symbolic(
                "Gather", [tensor, positions], {"axis": axis}, dtype=tensor.dtype, shape=shape
            )
        return tensor

    def write(self, tensor: Any, key: Key, value: Any) -> None:
        if not key.positions:
            tensor[tuple(0 if item is _ONLY_ITEM else item for item in key.rest)] = value
            return
        (axis, positions), *others = key.positions.items()
        part = tensor.index_select(axis, positions.reshape(-1))
        self.write(part, Key(dict(others), key.rest), value)
        if positions.dim():
            tensor.index_copy_(axis, positions, part)
        else:  # This moves as much memory as a scatter, and TensorRT can fuse it.
            is_written = torch.arange(tensor.shape[axis]) == positions
            trailing = [1] * (tensor.dim() - axis - 1)
            tensor.copy_(values.select(is_written.view(-1, *trailing), part, tensor))

    def _from_start(self, index: Any, size: Any) -> Any:
        ends = self._extremes(self.formula(index))
        if ends and not any(self._sizes.can_hold(runs & (each < 0)) for each, runs in ends):
            return index.long()
        return torch.where(index < 0, index + size, index).long()

    def _slice(self, item: slice, size: Any) -> Any:
        start, stop = 0 if item.start is None else item.start, item.stop
        length = sympy.expand(self.formula(size if stop is None else stop) - self.formula(start))
        site = Site.of_caller("slice")
        if not length.is_Integer:
            cause = "the length of this slice depends on data or changes from trip to trip"
            raise Unconvertible(site, f"{cause}, but the shapes in a plan cannot", _FIX)
        ends = self._extremes(self.formula(start))
        if not ends and length > 1:
            cause = "this slice starts at a computed index, so it may be cut short by the axis' end"
            raise Unconvertible(site, cause, "take the items with `x[start + torch.arange(n)]`")
        for first, runs in ends:
            is_cut = (first < 0) | (first + length > expression(size))
            if (shape := self._sizes.example(runs & is_cut)) is not None:
                raise Unconvertible(
                    site,
                    f"on some trip this slice is cut short by the end of the axis, at {shape}, but "
                    "the tensors in a loop must keep their shapes",
                    f"give the dimension a `step` of {length} in the profile, or pad the tensor",
                )
        return values.as_tensor(start).long() + torch.arange(max(int(length), 0))

    def _extremes(self, formula: Any) -> list[tuple[Any, Any]]:
        """Return an index's values on the first and last trips, or [] if they are not known.

        Each comes with the condition under which the loops run at all.
        """
        ends = [(formula, sympy.true)]
        for counter in [each for each in formula.free_symbols if isinstance(each, sympy.Dummy)]:
            if counter not in self._counts or formula.diff(counter).has(sympy.Dummy):
                return []
            count = self._counts[counter]
            trips = (0, count - 1)
            ends = [(f.subs(counter, t), runs & (count > 0)) for f, runs in ends for t in trips]
        return ends


def _is_integer(value: Any) -> bool:
    return is_index(value) or type(value) in (int, torch.SymInt)


def _axes(items: list[Any], rank: int) -> Iterator[tuple[int, int]]:
    """Yield the place of each item of a key that indexes an axis, together with that axis."""

    def width(item: Any) -> int:
        if torch.is_tensor(item) and item.dtype == torch.bool:
            return int(item.dim())
        return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1

    axis = 0
    for place, item in enumerate(items):
        if width(item):
            yield place, axis
        axis += rank - sum(map(width, items)) if item is Ellipsis else width(item)
