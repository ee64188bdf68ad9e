"""Makes a call in torch, to get its result and to see whether a plan could stand in for it.

A plan only maps tensors to tensors. Whatever else a module does would be lost without an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import inference
from trtbuild.frontends.torch.calling.containers import leaves
from trtbuild.programs.calls import Call, NeedsTorch, tensors_in
from trtbuild.tracking.installed import is_library

_READS_DATA = frozenset(
    "item tolist numpy __array__ __bool__ __float__ __int__ __index__ __format__".split()
)


def rehearse(module: Any, forward: Callable[..., Any], call: Call) -> Any:
    """Return the result of `call` in torch, or raise NeedsTorch if no plan can stand in for it."""
    _refuse_by_inspection(module)
    stored, seeds = _stored_tensors(module), _generator_states()
    result = _on_copies(forward, call)
    plain = _plain_values(result)
    has_drawn = not all(map(torch.equal, seeds, _generator_states()))
    # A first call may fill a cache, and transformers' layers draw numbers that they do not use.
    if plain or has_drawn or _changed(stored, _stored_tensors(module)):
        stored = _stored_tensors(module)
        reads = _DataReads()
        again = _on_copies(forward, call, reads)
        if name := _changed(stored, _stored_tensors(module)):
            raise NeedsTorch(f"stores a tensor in `{name}` at each call, which a plan would not do")
        if has_drawn and not all(map(_is_same, tensors_in(result), tensors_in(again))):
            advice = "; call eval() on it" if module.training else ""
            raise NeedsTorch(f"draws random numbers, which a plan cannot reproduce{advice}")
        if plain and reads.happened:
            raise NeedsTorch(f"returns {plain[0]}, which may depend on the data in its tensors")
    return result


def has_plain_values(result: Any) -> bool:
    """Return whether a result holds Python numbers or text, which may depend on input shapes."""
    return bool(_plain_values(result))


def _refuse_by_inspection(module: Any) -> None:
    for path, each in module.named_modules():
        if getattr(each, "track_running_stats", False) and each.training:
            raise NeedsTorch(
                "is in training mode, so calls update its statistics; call eval() on it"
            )
        hooks = (hook for table in private.FORWARD_HOOKS for hook in getattr(each, table).values())
        if path and any(map(_is_the_users, hooks)):
            raise NeedsTorch(f"has a hook on its submodule `{path}`, which a plan would not call")


def _is_the_users(hook: Any) -> bool:
    """Return whether a hook comes from the user's code, and not from torch or transformers."""
    function = hook.func if isinstance(hook, partial) else hook
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is None or code.co_filename.startswith("<") or not is_library(code.co_filename)


def _on_copies(forward: Callable[..., Any], call: Call, mode: Any = None) -> Any:
    """Make the call on copies of its tensors. Raise NeedsTorch if it changes its arguments."""
    copy = call.with_tensors({name: each.detach().clone() for name, each in call.tensors.items()})
    before = dict(leaves(copy.arguments))
    with inference(), mode or nullcontext():
        result = copy.pass_to(forward)
    after = dict(leaves(copy.arguments))
    changed = [name for name in before | after if before.get(name) is not after.get(name)]
    changed += [name for name, each in call.tensors.items() if not _is_same(each, before[name])]
    if changed:
        raise NeedsTorch(f"changes its argument `{changed[0]}` in place, which a plan would not do")
    return result


def _is_same(one: Any, other: Any) -> bool:
    """Return whether two tensors are equal, with NaNs in the same places."""
    if one.shape != other.shape:
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def _plain_values(result: Any) -> list[str]:
    """Describe the numbers and texts in a result. Raise NeedsTorch for any other object."""
    found = []
    for path, value in leaves(result):
        what = f"a Python {type(value).__name__}" + (f" as `{path}`" if path else "")
        if isinstance(value, int | float | str):
            found.append(what)
        elif value is not None and not torch.is_tensor(value):
            raise NeedsTorch(f"returns {what}, which no plan can return")
    if not tensors_in(result):
        raise NeedsTorch("returns no tensor")
    return found


def _generator_states() -> list[Any]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpus]


def _stored_tensors(module: Any) -> dict[str, tuple[Any, int]]:
    """Return the tensors in a module's attributes and buffers by name, each with its version."""
    return {
        name: (value, 0 if value.is_inference() else getattr(value, private.VERSION))
        for name, value in _attributes(module)
        if torch.is_tensor(value)
    }


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    for path, each in module.named_modules():
        # The hook of weight_norm computes the `weight` attribute again at each call.
        ignored = private.MODULE_INTERNALS | (
            {"weight"} if getattr(each, private.PRE_HOOKS) else set()
        )
        attributes = {name: value for name, value in vars(each).items() if name not in ignored}
        yield from leaves(dict(each.named_buffers(recurse=False)), path)
        yield from leaves(attributes, path)


def _changed(before: dict[str, tuple[Any, int]], after: dict[str, tuple[Any, int]]) -> str | None:
    """Return the name of a stored tensor that is new, or was replaced or changed in place."""
    for name, (tensor, version) in after.items():
        if name not in before or before[name][0] is not tensor or before[name][1] != version:
            return name
    return None


class _DataReads(TorchFunctionMode):
    """Notices whether Python reads the values in a tensor, as `.item()` does."""

    happened = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.happened |= getattr(function, "__name__", "") in _READS_DATA
        return function(*args, **kwargs or {})
