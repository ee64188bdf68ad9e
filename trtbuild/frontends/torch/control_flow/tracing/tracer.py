"""Watches the torch calls of one trace, and knows under which conditions the current line runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.control_flow.sites import (
    SIDE_EFFECT,
    Site,
    Unconvertible,
    value_needed,
)
from trtbuild.frontends.torch.control_flow.tracing import sequences, values
from trtbuild.frontends.torch.control_flow.tracing.constants import Constants
from trtbuild.frontends.torch.control_flow.tracing.indexing import Indexer, RowAccess, is_index
from trtbuild.frontends.torch.control_flow.tracing.sequences import DynamicList, Join, Rows
from trtbuild.frontends.torch.control_flow.tracing.sizes import DynamicSizes, expression

Condition: TypeAlias = Any
"""A bool, a `torch.SymBool` if it depends on sizes, or else a bool tensor with no axes."""

_READS_THE_VALUE = frozenset("__bool__ __float__ __index__ __int__ item".split())
_READS_THE_SHAPE = frozenset(
    """__len__ dim is_floating_point new_empty new_full new_ones new_zeros numel size
    empty_like full_like ones_like zeros_like""".split()
)
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__" for name in "add and floordiv mod mul or pow sub truediv xor".split()
)
_TESTS: dict[str, Callable[..., Any]] = {
    "equal": lambda a, b: (a == b).all(),
    "__contains__": lambda a, b: (a == b).any(),
    "is_nonzero": lambda a: a.reshape(()) != 0,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
SIDE_EFFECT_FIX = (
    "keep the value in a local variable, and return it if the caller needs it; to carry a buffer "
    "from call to call, assign it outside the branch or loop and name it under `state`"
)


@dataclass(eq=False)
class Region:
    """Describes a part of the trace that runs under one condition, such as a side of an `if`."""

    site: Site
    condition: Condition
    written: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Each older tensor that the region has changed in place, with a copy of what it held."""
    accesses: dict[int, set[RowAccess]] = field(default_factory=dict)
    """For each tensor that the region uses, the row accesses that all of its uses share."""
    rows: dict[int, tuple[RowAccess, Any]] = field(default_factory=dict)
    """For each tensor that a loop fills row by row, what stands in for the current row."""


@dataclass
class _Storage:
    tensor: Any
    regions: tuple[Region, ...] = ()
    """The regions inside which it was created."""
    holds_data: bool = False
    """Whether it depends on the values in the model's inputs."""
    is_weight: bool = False
    number: int = 0
    """Its place in the order of creation."""
    source: tuple[Any, tuple[Any, ...]] | None = None
    """The tensor and the traced index that it was read from. In Python it would be a view."""
    join: Join | None = None
    """The `torch.cat` that made it."""


class Tracer(TorchFunctionMode):
    """Intercepts torch calls, to make in-place ops conditional and to allow traced indices."""

    def __init__(
        self,
        sizes: DynamicSizes,
        inputs: Sequence[Any],
        weights: Sequence[tuple[Any, Any]],
        kept: Callable[[Site], bool],
    ) -> None:
        """`weights` pairs each traced parameter or buffer with the real one.

        `kept(site)` says whether an `if` on a size is left to Python, which traces one side.
        """
        super().__init__()
        self.sizes, self.indexer, self.is_kept = sizes, Indexer(sizes), kept
        self._constants = Constants(weights)
        self.regions: list[Region] = []
        self.found: dict[Site, bool] = {}
        """Whether data, rather than sizes alone, decides each site that has been converted."""
        self.assertions: set[Site] = set()
        """The places where the model raises an error for some data, which a plan cannot."""
        self.marked: list[Site] = []
        """The site of each `region` number in the markers."""
        self.marked_on_sizes: set[int] = set()
        self._storages = {id(each): _Storage(each, is_weight=True) for each, _ in weights}
        self._storages |= {id(each): _Storage(each, holds_data=True) for each in inputs}

    @property
    def depth(self) -> int:
        """The number of converted branches and loops that the current line is inside."""
        return sum(each.condition is not None for each in self.regions)

    @property
    def clock(self) -> int:
        """A number that grows with each new tensor."""
        return len(self._storages)

    def is_newer(self, tensor: Any, clock: int) -> bool:
        return self._storage(tensor).number >= clock

    def truth(self, value: Any, site: Site) -> Condition:
        """Return what `bool(value)` would, without fixing it at the traced example's value."""
        if torch.is_tensor(value):
            number = self.constant(value)
            return value.reshape(()).bool() if number is None else bool(number)
        if isinstance(value, DynamicList):
            value = value.has_items()
        if not sequences.is_symbolic(value):
            return bool(value)
        if not self.sizes.follows_inputs(value):  # It is a size such as that of `x[mask]`.
            self.set_holds_data(test := values.as_tensor(value).bool(), True)
            return test
        condition = self.sizes.decide(value if isinstance(value, torch.SymBool) else value != 0)
        return bool(condition) if self.is_kept(site) else condition

    def constant(self, value: Any) -> Any:
        """Return the Python number in a tensor that no input affects. Otherwise return None."""
        return self._constants.number(value) if torch.is_tensor(value) else None

    def note_branch(self, site: Site, condition: Condition) -> None:
        """Record the condition of an `if` or a `while`. Any condition but a bool is converted."""
        if isinstance(condition, torch.SymBool):
            self.sizes.have_checked(condition)
        if not isinstance(condition, bool):
            self.found[site] = self.found.get(site, False) or self.holds_data(condition)

    def note_loop(self, site: Site, *, on_data: bool) -> None:
        self.found[site] = self.found.get(site, False) or on_data

    def note_trips(self, site: Site, count: int, *, is_new: bool = False) -> None:
        """Do nothing. `Observer` overrides this to count the trips of a loop that Python runs."""

    def mark(self, site: Site, *, on_sizes: bool = False) -> int:
        """Return a new `region` number for the markers of a branch or a loop."""
        if on_sizes:
            self.marked_on_sizes.add(len(self.marked))
        self.marked.append(site)
        return len(self.marked) - 1

    def holds_data(self, value: Any) -> bool:
        return torch.is_tensor(value) and self._storage(value).holds_data

    def set_holds_data(self, tensor: Any, holds_data: bool) -> None:
        self._storage(tensor).holds_data = holds_data

    def is_extended_by(self, tensor: Any, longer: Any) -> bool:
        """Return whether `longer` was made by a `torch.cat` that starts or ends with `tensor`."""
        join = self._storage(longer).join if torch.is_tensor(longer) else None
        return join is not None and (tensor is join.pieces[0] or tensor is join.pieces[-1])

    def as_tensor(self, value: Any, like: Any = None) -> Any:
        """Return a number or a condition as a tensor, like `values.as_tensor`."""
        if isinstance(value, torch.SymBool):
            if not sequences.is_symbolic(value):
                return values.as_tensor(bool(value), like)
            return values.as_tensor(self.sizes.indicator(expression(value))) > 0
        return values.as_tensor(value, like)

    def path(self, outside: Collection[Region] = ()) -> Condition:
        """Return whether the current line runs, given that the regions `outside` are entered."""
        conditions = (each.condition for each in self.regions if each not in outside)
        tensors = [self.as_tensor(c) for c in conditions if c is not None and c is not True]
        return reduce(torch.logical_and, tensors) if tensors else True

    @contextmanager
    def region(self, site: Site, condition: Condition | None) -> Iterator[Region]:
        """Trace the block as code that runs only if the condition holds.

        A loop's body has the condition True. With None, the block runs as usual but can be undone.
        """
        given = self.sizes.given
        if isinstance(condition, torch.SymBool):
            self.sizes.given = [*given, expression(condition)]
        self.regions.append(region := Region(site, condition))
        try:
            yield region
        except Unconvertible as error:
            error.inside.append(site)
            raise
        finally:
            self.regions.pop()
            self.sizes.given = given

    def undo(self, region: Region) -> None:
        """Take back the in-place ops of a region. Its other nodes are dead code."""
        for tensor, before in region.written.values():
            self.overwrite(tensor, before)

    def overwrite(self, tensor: Any, value: Any) -> None:
        """Copy into a tensor, whatever the conditions of the current line are."""
        regions, self.regions = self.regions, []
        for region in regions:
            region.accesses[id(tensor)] = set()
        try:
            tensor.copy_(value)
        finally:
            self.regions = regions

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return function(*args, **kwargs)
        if name in ("__format__", "__repr__"):
            return "<traced>"
        if function is private.is_all_true:  # Only torch's own assertions call this.
            self.assertions.add(Site.of_caller("check"))
            with self:
                return torch.ones((), dtype=torch.bool)
        if name in _READS_THE_VALUE:
            if (number := self.constant(args[0])) is None:
                raise value_needed()
            return number if name == "item" else getattr(number, name)()
        operands = [] if name in _READS_THE_SHAPE else _tensors_in([args, kwargs])
        if (in_a_row := self._note_accesses(name, args, operands)) is not None:
            with self:
                return function(*in_a_row)
        holds_data = any(map(self.holds_data, operands)) or "rand" in name
        if (target := _written_by(name, args, kwargs)) is not None:
            with self._writing(target, holds_data):
                return self._call(function, name, args, kwargs)
        result = self._call(function, name, args, kwargs)
        made = _tensors_in(result)
        for each in made:
            self._storage(each, tuple(self.regions)).holds_data |= holds_data
        self._refuse_shape_from_a_number(made, operands)
        if torch.is_tensor(result) and (join := Join.of_call(function, args, kwargs)):
            self._storage(result).join = join
        self._constants.follow(function, (args, kwargs), result)
        self.indexer.follow(name, [*args, *kwargs], result)
        return result

    def _refuse_shape_from_a_number(self, results: list[Any], operands: list[Any]) -> None:
        """Refuse a call in a loop that takes a traced number as a size: `torch.ones(t)`."""
        is_in_a_loop = any(region.condition is True for region in self.regions)
        if not is_in_a_loop or not any(map(is_index, operands)):
            return
        if not all(self.sizes.follows_inputs(size) for each in results for size in each.shape):
            raise value_needed()

    def _note_accesses(self, name: str, args: Any, operands: list[Any]) -> Any:
        """Record which rows a call uses. If a loop has a stand-in for one, return new `args`."""
        is_indexing = name in ("__getitem__", "__setitem__") and self.depth
        for tensor in operands if self.depth else ():
            is_indexed = is_indexing and tensor is args[0] is values.storage_of(tensor)
            keys = self.indexer.row_accesses(*args[:2]) if is_indexed else {}
            key = id(values.storage_of(tensor))
            for region in reversed(self.regions):
                region.accesses[key] = region.accesses.get(key, set(keys)) & keys.keys()
                if key in region.rows and region.rows[key][0] in keys:
                    access, row = region.rows[key]
                    return row, keys[access], *args[2:]
        return None

    def _call(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("__getitem__", "__setitem__") and (key := self.indexer.split(*args[:2])):
            if name == "__setitem__":
                return self.indexer.write(args[0], key, args[2])
            gathered = self.indexer.gather(args[0], key)
            self._storage(gathered, tuple(self.regions)).source = args[0], key.whole
            return gathered[key.after_gathering]
        if name in ("select", "narrow") and not kwargs and torch.is_tensor(args[2]):
            tensor, axis, index, *length = args
            with self:
                item = slice(index, index + length[0]) if length else index
                return tensor[(*[slice(None)] * (axis % tensor.dim()), item)]
        if (
            name in ("unbind", "split", "chunk")
            and (rows := self._rows(name, *args, **kwargs)) is not None
        ):
            return DynamicList([Rows(rows)])
        if name in _TESTS:
            return _TESTS[name](*args, **kwargs)
        return function(*args, **kwargs)

    def _rows(self, name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the pieces of `unbind`, `split` or `chunk` as rows, if their number is dynamic."""
        given = dict(zip(("width", "dim") if name != "unbind" else ("dim",), args, strict=False))
        axis, width = (given | kwargs).get("dim", 0) % tensor.dim(), given.get("width")
        if not self.sizes.varies(size := tensor.shape[axis]):
            return None
        if name == "unbind":
            return tensor.movedim(axis, 0)
        if name == "chunk":
            width = 1 if self.sizes.are_equal(width, size) else None
        if type(width) is not int or not self.sizes.can_hold(size > width):
            return None
        if shape := self.sizes.example(size % width != 0):
            raise Unconvertible(
                Site.of_caller("split"),
                f"the last piece is shorter than the others at {shape}, but the tensors in a loop "
                "must keep their shapes",
                f"give the dimension a `step` of {width} in the profile, or pad the tensor",
            )
        return tensor.unflatten(axis, (size // width, width)).movedim(axis, 0)

    @contextmanager
    def _writing(self, target: Any, holds_data: bool) -> Iterator[None]:
        """Make an in-place op on `target` take effect only if the current line runs."""
        storage = self._storage(target)
        if storage.is_weight and self.depth:
            cause = "this changes a buffer or a parameter in a branch or a loop: a side effect"
            raise Unconvertible(Site.of_caller(SIDE_EFFECT), cause, SIDE_EFFECT_FIX)
        for region in self.regions:
            if region not in storage.regions and id(storage.tensor) not in region.written:
                region.written[id(storage.tensor)] = storage.tensor, storage.tensor.clone()
        condition = self.path(outside=storage.regions)
        before = None if condition is True else target.clone()
        yield
        if before is not None:
            target.copy_(values.select(condition, target, before))
        storage.holds_data |= holds_data or any(self.holds_data(r.condition) for r in self.regions)
        self._constants.forget(storage.tensor)
        if storage.source:
            with self:
                storage.source[0][storage.source[1]] = storage.tensor

    def _storage(self, tensor: Any, regions: tuple[Region, ...] = ()) -> _Storage:
        tensor = values.storage_of(tensor)
        return self._storages.setdefault(id(tensor), _Storage(tensor, regions, number=self.clock))


def _tensors_in(value: Any) -> list[Any]:
    return list(filter(torch.is_tensor, values.leaves(values.snapshot(value))))


def _written_by(name: str, args: Any, kwargs: Any) -> Any:
    """Return the tensor whose values a torch call changes in place, or None."""
    if torch.is_tensor(kwargs.get("out")):
        return kwargs["out"]
    is_method = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_method or name == "__setitem__" or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        return args[0] if args and torch.is_tensor(args[0]) else None
    return None
