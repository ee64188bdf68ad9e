"""Rejects a model that keeps state between calls, unless the recipe lists it under `state`.

An attribute counts as state if calls keep changing it and the outputs depend on it. So a lookup
table that is filled once is not state, and neither is a call counter that nothing reads.
"""

from __future__ import annotations

import copy
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trtbuild.accuracy.cpu.session import RunFailed
from trtbuild.data import Arrays
from trtbuild.errors import ModelError, listed
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter
from trtbuild.frontends.torch.calling.containers import leaves
from trtbuild.tracking import installed

# A frozen parameter with up to this many elements may be used as a buffer.
_LARGEST_PARAMETER = 1 << 16
_COUNTER_STEPS = (1, 2, 100, 1_000_000)  # A counter is advanced by each of these amounts.


def refuse(adapter: Adapter, run: Callable[[Arrays], Arrays], samples: Sequence[Arrays]) -> None:
    """Raise ModelError if the model keeps state. `samples` are two inputs of the same shape."""
    model, (one, other) = adapter.wrapped_model, samples
    with adapter.in_initial_state():
        start = _snapshot(model)
        first = run(one)
        after_one = _snapshot(model)
        if not (written := _changed(start, after_one)) and not adapter.has_scripts:
            return
        run(other)
        changing = _changed(after_one, _snapshot(model))
        is_repeatable = _agree(first, run(one))
        if written:  # A value that only the first call stores is state if it depends on the data.
            _restore(model, start, written + changing)
            adapter.remove_new_hooks()
            run(other)
            changing += _changed(after_one, _snapshot(model))
        found = [
            path
            for path in dict.fromkeys(changing)
            if _affects_outputs(model, path, lambda: run(one))
        ]
        if found or not is_repeatable:
            raise _hidden_state_error(
                found or changing or _set_by_scripts(model), start | after_one
            )


def _attributes(model: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the path, containing dict and name of each attribute that could hold state.

    This covers every module, and the objects of user-defined classes that a module holds.
    """
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        members, prefix = vars(module), f"{path}." if path else ""
        for holder in (members, members[private.BUFFERS], members[private.PARAMETERS]):
            for name, value in list(holder.items()):
                is_weight = isinstance(value, torch.nn.Parameter) and (
                    value.requires_grad or value.numel() > _LARGEST_PARAMETER
                )
                if name in private.MODULE_INTERNALS or is_weight:
                    continue
                yield prefix + name, holder, name
                if _is_users_object(value):
                    for inner in vars(value):
                        yield f"{prefix}{name}.{inner}", vars(value), inner


def _is_users_object(value: Any) -> bool:
    code = getattr(type(value).__init__, "__code__", None)
    return bool(code and hasattr(value, "__dict__") and not installed.is_library(code.co_filename))


def _snapshot(model: Any) -> dict[str, Any]:
    return {path: _mapped(holder[name], _copy) for path, holder, name in _attributes(model)}


def _copy(value: Any) -> Any:
    if torch.is_tensor(value):
        is_plain = not torch.nn.parameter.is_lazy(value) and not value.is_meta
        return value.detach().clone() if is_plain and value.layout == torch.strided else None
    return value.copy() if isinstance(value, np.ndarray) else value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) is deque:
        return deque((_mapped(item, change) for item in value), value.maxlen)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value)


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [path for path, value in after.items() if not _is_same(before.get(path), value)]


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if torch.is_tensor(one):
        is_alike = one.shape == other.shape and one.dtype == other.dtype
        return is_alike and (one.equal(other) or one.nan_to_num().equal(other.nan_to_num()))
    if isinstance(one, np.ndarray):
        return one.tobytes() == other.tobytes()
    if type(one) in (dict, list, tuple, deque):
        items = [list(each.values() if type(each) is dict else each) for each in (one, other)]
        return len(one) == len(other) and all(map(_is_same, *items))
    return one is other or one == other if isinstance(one, int | float | str) else True


def _restore(model: Any, values: dict[str, Any], paths: Sequence[str]) -> None:
    for path, holder, name in list(_attributes(model)):
        if path in paths and path in values:
            holder[name] = _mapped(values[path], _copy)
        elif path in paths:
            del holder[name]


def _affects_outputs(model: Any, path: str, run: Callable[[], Arrays]) -> bool:
    """Return whether changing the attribute at `path` changes the outputs.

    The attribute is perturbed directly. Just calling the model again might not show its effect,
    since a counter or a delay buffer can take many calls to reach the outputs.
    """
    before = _snapshot(model)
    expected = run()
    touched = [path, *_changed(before, _snapshot(model))]
    steps = _COUNTER_STEPS if isinstance(before.get(path), int) else _COUNTER_STEPS[:1]
    try:
        for calls in steps:
            other = _mapped(before.get(path), lambda value, n=calls: _perturbed(value, n))  # type: ignore[misc]
            _restore(model, before | {path: other}, touched)
            with suppress(RunFailed):
                if not _agree(expected, run()):
                    return True
        return False
    finally:
        _restore(model, before, touched)


def _perturbed(value: Any, amount: int) -> Any:
    if torch.is_tensor(value) and value.is_floating_point():
        return value + torch.arange(1, value.numel() + 1).sin().reshape(value.shape).to(value)
    if isinstance(value, bool) or (torch.is_tensor(value) and value.dtype == torch.bool):
        return value ^ True
    is_number = torch.is_tensor(value) or isinstance(value, int | float | np.ndarray)
    return value + amount if is_number else copy.copy(value)


def _agree(one: Arrays, other: Arrays) -> bool:
    """Return whether two runs gave the same outputs, within a small tolerance.

    An exact match is too strict, since TorchScript starts to fuse ops after its first calls.
    """

    def is_close(a: Any, b: Any) -> bool:
        a, b = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (a, b))
        return a.shape == b.shape and bool(np.linalg.norm(a - b) <= 1e-5 * np.linalg.norm(a))

    return one.keys() == other.keys() and all(is_close(one[name], other[name]) for name in one)


def _set_by_scripts(model: Any) -> list[str]:
    """Return the names of the attributes that the model's TorchScript code assigns to."""
    scripts = (each for each in model.modules() if isinstance(each, torch.jit.ScriptModule))
    code = "".join(str(getattr(each, "graph", "")) for each in scripts)
    return list(dict.fromkeys(re.findall(r'prim::SetAttr\[name="(\w+)"', code)))


def _hidden_state_error(paths: Sequence[str], values: dict[str, Any]) -> ModelError:
    paths = list(dict.fromkeys(paths))
    parts = [part for path in paths for part in leaves(values.get(path), path)]
    tensors = [name for name, value in parts if torch.is_tensor(value)]
    names = tensors or paths or ["NAME"]
    fix = "state:" + "".join(f"\n  {name}: next_{name.lstrip('_')}" for name in names)
    if len(tensors) < len(parts) or not tensors:
        fix = (
            "store the state in tensor attributes of a Python module, or pass it in and out of "
            f"forward(); then list those tensors:\n{fix}"
        )
    else:
        fix = f"make it an input and an output of the plan:\n{fix}"
    where = f" in {listed(f'`{path}`' for path in paths)}" if paths else ""
    return ModelError(
        f"the model carries state from call to call{where}, and a plan would forget it",
        fix=fix,
        key=("model",),
    )
