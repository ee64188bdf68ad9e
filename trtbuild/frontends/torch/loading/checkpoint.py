"""Finds the state dict in a training checkpoint, and loads it strictly into a model."""

from __future__ import annotations

import argparse
import json
import pickle
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trtbuild.errors import RecipeError, first_line, fix_for_unreadable, listed, suggest
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.loading.model_files import needs_unpickle, require_file
from trtbuild.recipe.schema.model import Weights

_KEY = ("model", "weights")
_WRAPPER_PREFIX = re.compile(
    rf"^(module\.|{private.COMPILED_MODULE}\.)+|(?<=\.){private.COMPILED_MODULE}\."
)
_DEEPEST = 5  # State dicts are searched for to this depth of nesting.
_ANCHORS = 8  # This many of the model's tensor names are enough to detect a prefix.
_MOST_PATTERNS = 12
_PLAIN_DATA = [  # Training scripts save these types, and unpickling them runs no code.
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    np.float64(0).__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    (np.float64(0).__reduce__()[0], "numpy.core.multiarray.scalar"),  # This is numpy 1's name.
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "uint32", "bool")),
]
State = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _WeightSet:
    """Holds one of the state dicts found in a checkpoint, such as `model` or `ema`."""

    key: str
    """The dotted path to this state dict in the checkpoint, as `weights.key` would name it."""
    state: State
    is_complete: bool = True
    """False if these are only the tensors under one prefix of a larger state dict."""


def load_weights(model: torch.nn.Module, weights: Weights, *, unpickle: bool) -> set[str]:
    """Load the checkpoint `weights.file` into `model`, and raise RecipeError if it does not fit.

    Returns the names of the model's tensors that were left unloaded because they match
    `weights.ignore`.
    """
    model_state = model.state_dict()
    states = list(_states(_read(weights.file, unpickle), ()))
    if not states:
        raise RecipeError(
            f"{weights.file} holds no weights",
            fix="name a file that holds a state dict, as `torch.save(model.state_dict(), FILE)` "
            "writes",
            key=_KEY,
        )
    sets = [
        each for key, state in states for each in _candidate_sets(key, state, model_state, weights)
    ]
    state = _choose(_under_the_key(sets, weights), model, weights).state
    resized = [
        f"{name} is {list(state[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in model_state.items()
        if torch.is_tensor(state.get(name)) and not _can_take(tensor, state[name])
    ]
    problems, unfilled = {"other shapes": resized}, []
    if not resized:
        result = model.load_state_dict(state, strict=False)
        # safetensors keeps one name of a tied pair, and loading it fills both.
        addresses = {n: each.data_ptr() for n, each in model_state.items() if _has_a_shape(each)}
        filled = {addresses[name] for name in addresses.keys() & state.keys()}
        unfilled = [name for name in result.missing_keys if addresses.get(name) not in filled]
        problems["missing"] = [name for name in unfilled if not _is_ignored(name, weights)]
        problems["unexpected"] = result.unexpected_keys
    if any(problems.values()):
        lines = [f"  {kind}: {listed(names)}" for kind, names in problems.items() if names]
        raise RecipeError(
            "\n".join([f"{weights.file} does not fit {type(model).__name__}", *lines]),
            fix=_fix_for_mismatch(model, state, problems, weights),
            key=_KEY,
        )
    return set(unfilled)


def _fix_for_mismatch(
    model: Any, state: State, problems: dict[str, list[str]], weights: Weights
) -> str:
    """Return advice, with a `weights` line, for a state dict that does not fit the model."""
    bare = {_WRAPPER_PREFIX.sub("", name): value for name, value in state.items()}
    model_state = model.state_dict()
    for name, part in model.named_modules():
        if name and not weights.into and bare.keys() == part.state_dict().keys():
            return f"it holds the weights of `{name}`; write {_line(weights, into=name)}"
    check = "check that `model.args` are those that the checkpoint was trained with"
    shared = state.keys() & model_state.keys()
    if problems["other shapes"] or not shared:
        return check
    extra = [*problems["missing"], *problems["unexpected"]]
    patterns = dict.fromkeys([*weights.ignore, *(_pattern(name, shared) for name in extra)])
    if len(patterns) > _MOST_PATTERNS:
        return f"{check}; `weights.ignore` leaves out tensors that only training needs"
    line = _line(weights, ignore=json.dumps(list(patterns)))
    return f"{check}; if only training needs these tensors, write {line}"


def _pattern(name: str, kept: Collection[str]) -> str:
    """Return the shortest pattern, such as `aux.*`, that matches `name` and none of `kept`."""
    prefixes = (name[: dot.end()] for dot in re.finditer(r"\.", name))
    return next((f"{p}*" for p in prefixes if not any(n.startswith(p) for n in kept)), name)


def _under_the_key(sets: list[_WeightSet], weights: Weights) -> list[_WeightSet]:
    """Return the state dicts that are stored at or below `weights.key` in the checkpoint.

    For example, `key: ema` selects both `ema` and `ema.module`. With no key, all are returned.
    """
    if weights.key is None:
        return sets
    found = [each for each in sets if f"{each.key}.".startswith(f"{weights.key}.")]
    if not found:
        raise RecipeError(
            f"{weights.file} has no weights under `{weights.key}`",
            fix=suggest(weights.key, dict.fromkeys(each.key for each in sets if each.key)),
            key=(*_KEY, "key"),
        )
    return found


def _choose(sets: Sequence[_WeightSet], model: Any, weights: Weights) -> _WeightSet:
    """Pick the state dict whose names and shapes match the model, from those in a checkpoint.

    If none matches, this returns the closest one, so that the caller can list its mismatches. It
    raises RecipeError if the choice is ambiguous and needs `weights.key`.
    """
    model_state = model.state_dict(keep_vars=True)
    fitting = [each for each in sets if _fits(each.state, model_state, weights)]
    best = max(
        fitting or sets, key=lambda s: (len(s.state.keys() & model_state.keys()), s.is_complete)
    )
    if not fitting:
        return best
    if others := [each for each in fitting if not _is_same(each.state, best.state, model_state)]:
        keys = dict.fromkeys(each.key for each in fitting if each is best or each in others)
        raise RecipeError(
            f"{weights.file} holds several sets of weights that fit: "
            f"{listed(key or 'its top level' for key in keys)}",
            fix=f"pick one, as in {_line(weights, key=[key for key in keys if key][-1])}",
            key=_KEY,
        )
    if not best.is_complete and weights.key is None:
        raise RecipeError(
            f"only the part of {weights.file} under `{best.key}` fits {type(model).__name__}",
            fix=f"to load only that part, write {_line(weights, key=best.key)}",
            key=_KEY,
        )
    return best


def _line(weights: Weights, **changes: str) -> str:
    """Return the recipe's `weights` line with some keys changed."""
    ignore = json.dumps(weights.ignore) if weights.ignore else None
    keys = {"file": weights.file, "key": weights.key, "into": weights.into, "ignore": ignore}
    pairs = (f"{key}: {value}" for key, value in (keys | changes).items() if value)
    return f"`weights: {{{', '.join(pairs)}}}`"


def _fits(state: State, model_state: State, weights: Weights) -> bool:
    """Return whether the state dict `state` has a tensor of the right shape for each parameter.

    Buffers do not count, since EMA weights often omit them.
    """
    parameters = {
        n: each for n, each in model_state.items() if isinstance(each, torch.nn.Parameter)
    }
    needed = {
        n: each for n, each in (parameters or model_state).items() if not _is_ignored(n, weights)
    }
    filled = {
        id(each)
        for name, each in needed.items()
        if torch.is_tensor(state.get(name)) and _can_take(each, state[name])
    }
    return bool(filled) and filled == set(map(id, needed.values()))


def _has_a_shape(value: Any) -> bool:
    """Return False for a lazy layer's parameter, and for extra state that is not a tensor."""
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)


def _can_take(entry: Any, saved: Any) -> bool:
    """Return whether the tensor `saved` can be loaded into an entry of the model's state dict."""
    return not _has_a_shape(entry) or entry.shape == saved.shape


def _is_same(one: State, other: State, model_state: State) -> bool:
    pairs = ((one[name], other[name]) for name in one.keys() & other.keys() & model_state.keys())
    return all(a is b or not torch.is_tensor(a) or a.equal(b) for a, b in pairs)


def _is_ignored(name: str, weights: Weights) -> bool:
    return any(fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in weights.ignore)


def _read(path: Path, unpickle: bool) -> Any:
    require_file(path, _KEY)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=not unpickle)
    except Exception as error:  # The formats share no error type.
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found and isinstance(error, pickle.UnpicklingError):
            raise needs_unpickle(
                f"{path} holds a pickled {found[1]}, and loading that would run code from the file",
                _KEY,
            ) from error
        reason = "its format is unknown" if "weights_only" in str(error) else first_line(error)
        raise RecipeError(
            f"{path} is not a checkpoint: {reason}", fix=fix_for_unreadable(path), key=_KEY
        ) from error


def _states(content: Any, path: tuple[str, ...]) -> Iterator[tuple[str, State]]:
    """Search a loaded checkpoint for state dicts, and yield each with its dotted key path.

    For `{"ema": {"module": state_dict}}`, this yields `("ema.module", state_dict)`.
    """
    if isinstance(content, torch.nn.Module):
        yield ".".join(path), content.state_dict()
    elif isinstance(content, Mapping | list | tuple) and len(path) < _DEEPEST:
        items = content.items() if isinstance(content, Mapping) else enumerate(content)
        for name, inner in items:
            yield from _states(inner, (*path, str(name)))
        if isinstance(content, Mapping) and any(map(torch.is_tensor, content.values())):
            yield ".".join(path), {str(name): value for name, value in content.items()}


def _candidate_sets(
    key: str, state: State, model_state: State, weights: Weights
) -> Iterator[_WeightSet]:
    """Yield renamed variants of a state dict, one of which may match the model's tensor names.

    The variants are: the names as saved; the names without wrapper prefixes such as `module.`; and
    the tensors under one prefix such as `backbone.`, with that prefix removed.
    """

    def kept(names: State) -> State:
        return {name: value for name, value in names.items() if not _is_ignored(name, weights)}

    yield _WeightSet(key, kept(state))
    bare = kept({_WRAPPER_PREFIX.sub("", name): value for name, value in state.items()})
    yield _WeightSet(key, bare)
    anchors = [name for name in model_state if not _is_ignored(name, weights)][:_ANCHORS]
    prefixes = (n.removesuffix(a) for a in anchors for n in bare if n.endswith(f".{a}"))
    for prefix in dict.fromkeys(prefixes):
        inner = {n.removeprefix(prefix): v for n, v in bare.items() if n.startswith(prefix)}
        yield _WeightSet(f"{key}.{prefix}".strip("."), kept(inner), len(inner) == len(bare))
