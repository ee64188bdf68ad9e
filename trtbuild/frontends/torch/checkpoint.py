"""Loads a checkpoint, as people save them, strictly."""

from __future__ import annotations

import argparse
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trtbuild.errors import RecipeError, first_line, fix_for_unreadable, listed
from trtbuild.frontends.torch import private
from trtbuild.recipe import reads

_KEY = ("model", "weights")
_USUAL = ("", "state_dict", "model", "model_state_dict", "model_state", "net", "weights", "params")
_WRAPPER_PREFIX = re.compile(
    rf"^(module\.|{private.COMPILED_MODULE}\.)+|(?<=\.){private.COMPILED_MODULE}\."
)
_DEEPEST = 2
_PLAIN_DATA = [  # what training scripts save beside the weights; making these runs no code
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    np.float64(0).__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    (np.float64(0).__reduce__()[0], "numpy.core.multiarray.scalar"),  # as numpy 1 saved it
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "uint32", "bool")),
]
State = dict[str, Any]


def load_weights(model: torch.nn.Module, path: Path, *, unpickle: bool) -> None:
    own = model.state_dict()
    readings = [
        (place, reading)
        for place, state in _states(_read(path, unpickle), "")
        for reading in _renamed(state)
    ]
    if not readings:
        raise RecipeError(f"{path} holds no weights", key=_KEY)

    def merit(reading: tuple[str, State]) -> tuple[int, bool]:
        return len(reading[1].keys() & own.keys()), reading[0].rpartition(".")[2] in _USUAL

    chosen, state = best = max(readings, key=merit)
    rivals = dict.fromkeys(each[0] for each in readings if merit(each) == merit(best))
    if len(rivals) > 1 and merit(best)[0] and chosen.rpartition(".")[2] not in _USUAL:
        raise RecipeError(
            f"{path} holds several sets of weights that fit: {listed(rivals)}",
            fix="save the one that you want to a file of its own",
            key=_KEY,
        )
    resized = [
        f"{name} is {list(state[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in own.items()
        if isinstance(state.get(name), torch.Tensor) and state[name].shape != tensor.shape
    ]
    problems = {"other shapes": resized}
    if not resized:
        result = model.load_state_dict(state, strict=False)
        # safetensors keeps one name of a tied pair, and loading it fills both.
        filled = {own[name].data_ptr() for name in own.keys() & state.keys()}
        problems["missing"] = [n for n in result.missing_keys if own[n].data_ptr() not in filled]
        problems["unexpected"] = result.unexpected_keys
    if any(problems.values()):
        lines = [f"  {kind}: {listed(names)}" for kind, names in problems.items() if names]
        raise RecipeError(
            "\n".join([f"{path} does not fit {type(model).__name__}", *lines]),
            fix="check that `model.args` are those that the checkpoint was trained with",
            key=_KEY,
        )


def _read(path: Path, unpickle: bool) -> Any:
    if not path.is_file():
        raise RecipeError(f"there is no file {path}", key=_KEY)
    reads.note(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=not unpickle)
    except Exception as error:  # each format has its own kinds
        if isinstance(error, pickle.UnpicklingError) and (
            found := re.search(r"GLOBAL (\S+)", str(error))
        ):
            raise RecipeError(
                f"{path} holds a pickled {found[1]}, and loading that would run code from the file",
                fix="if you trust it, add `unpickle: true` under `model`",
                key=_KEY,
            ) from error
        reason = "its format is unknown" if "weights_only" in str(error) else first_line(error)
        raise RecipeError(
            f"{path} is not a checkpoint: {reason}", fix=fix_for_unreadable(path), key=_KEY
        ) from error


def _states(content: Any, place: str) -> Iterator[tuple[str, State]]:
    """Each mapping of tensors, with the dotted keys that lead to it."""
    if isinstance(content, torch.nn.Module):
        yield place, content.state_dict()
    elif isinstance(content, Mapping) and place.count(".") < _DEEPEST:
        for name, inner in content.items():
            yield from _states(inner, f"{place}.{name}".lstrip("."))
        if any(isinstance(value, torch.Tensor) for value in content.values()):
            yield place, {str(name): value for name, value in content.items()}


def _renamed(state: State) -> Iterator[State]:
    """As saved, without the prefixes of DataParallel and torch.compile, and without Lightning's."""
    yield state
    yield (bare := {_WRAPPER_PREFIX.sub("", name): value for name, value in state.items()})
    yield {_WRAPPER_PREFIX.sub("", n.removeprefix("model.")): value for n, value in bare.items()}
