"""Provides versions of Python's builtins that work on traced values.

A number that depends on data is a tensor with no axes here, so `int(x)` gives such a tensor. Each
stand-in returns NotImplemented for arguments that the real function can take.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from trtbuild.frontends.torch.control_flow.tracing import sequences, values
from trtbuild.frontends.torch.control_flow.tracing.sequences import DynamicList, Rows, Steps


def number(tensor: Any) -> Any:
    """Return what `.item()` would, as a tensor with no axes."""
    wide = {torch.bool: torch.bool}.get(tensor.dtype, torch.int64)
    return tensor.reshape(()).to(tensor.dtype if tensor.is_floating_point() else wide)


def _of_a_tensor(function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any) -> Any:
        if not any(map(torch.is_tensor, args)):
            return NotImplemented
        return function(*(number(values.as_tensor(each)) for each in args))

    return stand_in


def _float(tensor: Any) -> Any:
    return tensor if tensor.is_floating_point() else tensor.float()


def _whole(rounding: Callable[[Any], Any]) -> Callable[..., Any]:
    def whole(tensor: Any, *digits: Any) -> Any:
        if digits:
            return NotImplemented
        return (rounding(tensor) if tensor.is_floating_point() else tensor).long()

    return _of_a_tensor(whole)


def _real(function: Callable[..., Any]) -> Callable[..., Any]:
    return _of_a_tensor(lambda *tensors: function(*map(_float, tensors)))


def _extreme(of_tensors: Any, of_sizes: Any, *args: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if type(items) not in (list, tuple) or not all(map(values.is_numeric, items)):
        return NotImplemented
    if any(map(torch.is_tensor, items)):
        return reduce(of_tensors, map(values.as_tensor, items))
    return reduce(of_sizes, items) if any(map(sequences.is_symbolic, items)) else NotImplemented


def _range(*bounds: Any) -> Any:
    if not any(_is_traced(each) or sequences.is_symbolic(each) for each in bounds):
        return NotImplemented
    return Steps.of_range(*(number(each) if torch.is_tensor(each) else each for each in bounds))


def _is_traced(value: Any) -> bool:
    return torch.is_tensor(value) and torch.compiler.is_exporting()


def _of_steps(function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(items: Any = (), *args: Any, **kwargs: Any) -> Any:
        if not sequences.is_dynamic(items):
            return NotImplemented
        return function(sequences.steps_of(items), *args, **kwargs)

    return stand_in


def _enumerate(steps: Steps, start: int = 0) -> Steps:
    return Steps(steps.count, lambda index: (index + start, steps.item(index)))


def _zip(*columns: Any, strict: bool = False) -> Any:
    if not any(map(sequences.is_dynamic, columns)):
        return NotImplemented
    found = [steps for each in columns if (steps := sequences.steps_of(each)) is not None]
    if len(found) < len(columns):
        return NotImplemented
    count = reduce(torch.sym_min, (each.count for each in found))
    return Steps(count, lambda index: tuple(each.item(index) for each in found))


def _list(items: Any = ()) -> Any:
    if not sequences.is_dynamic(items):
        return NotImplemented
    if isinstance(items, Steps):
        return items
    return DynamicList([Rows(items)]) if torch.is_tensor(items) else DynamicList() + items


def _reversed(items: Any) -> Any:
    return _list(items)[::-1] if sequences.is_dynamic(items) else NotImplemented


def _sum(items: Any, start: Any = 0) -> Any:
    if not sequences.is_dynamic(items):
        return NotImplemented
    return start + (items if torch.is_tensor(items) else _tensor(items)).sum(0)


def _tensor(items: Any, dtype: Any = None, device: Any = None) -> Any:
    """Compute `torch.tensor` of a traced number, of a list of them, or of a dynamic range."""
    if isinstance(items, Steps):
        result = items.item(torch.arange(items.count))
    elif isinstance(items, list) and (sequences.is_dynamic(items) or any(map(_is_traced, items))):
        result = sequences.stacked(list(list.__iter__(items)))
    else:
        return NotImplemented
    return result if dtype is None else result.to(dtype)


def _truths(join: Callable[[Any], Any], builtin: Callable[[Any], bool], items: Any) -> Any:
    if torch.is_tensor(items):
        return join(items.bool())
    if sequences.is_dynamic(items):
        return join(_tensor(items).bool())
    if not torch.compiler.is_exporting():
        return NotImplemented
    if not any(map(torch.is_tensor, items := list(items))):
        return builtin(items)
    each_truth = (number(each).bool() if torch.is_tensor(each) else bool(each) for each in items)
    return join(torch.stack([values.as_tensor(each) for each in each_truth]))


def _log(tensor: Any, base: Any = None) -> Any:
    return tensor.log() if base is None else tensor.log() / base.log()


STAND_INS: dict[str, Callable[..., Any]] = {
    "bool": _of_a_tensor(torch.Tensor.bool),
    "int": _whole(torch.trunc),
    "float": _of_a_tensor(_float),
    "round": _whole(torch.round),
    "min": partial(_extreme, torch.minimum, torch.sym_min),
    "max": partial(_extreme, torch.maximum, torch.sym_max),
    "range": _range,
    "len": _of_steps(lambda steps: steps.count),
    "enumerate": _of_steps(_enumerate),
    "reversed": _reversed,
    "zip": _zip,
    "list": _list,
    "tuple": _list,
    "sum": _sum,
    "any": partial(_truths, torch.any, any),
    "all": partial(_truths, torch.all, all),
    "torch.tensor": _tensor,
    "math.floor": _whole(torch.floor),
    "math.ceil": _whole(torch.ceil),
    "math.log": _real(_log),
    "math.fabs": _real(torch.abs),
    **{
        f"math.{name}": _real(getattr(torch, name))
        for name in "sqrt exp log2 log10 log1p sin cos tan tanh pow isnan isinf isfinite".split()
    },
}
"""Maps the name by which the model calls a function to its stand-in."""


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a stand-in, or return NotImplemented if it has no use for these arguments."""
    try:
        inspect.signature(STAND_INS[name]).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    return STAND_INS[name](*args, **kwargs)
