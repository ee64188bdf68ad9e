"""One sample of each operator in torch's own tests, with a dynamic axis. Needs `expecttest`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from benchmarks.sweeps.judging import Skipped, build, judge, skipping_if_it_fails

_OPERATORS = {op.full_name: op for op in op_db}
_MOST_SAMPLES = 60
_GROWTH = 4


class Call(torch.nn.Module):
    """A sample's call, with its tensors as the inputs."""

    def __init__(self, name: str, index: int) -> None:
        super().__init__()
        sample = _samples(name)[index]
        leaves, layout = tree_flatten([sample.input, sample.args, sample.kwargs])
        self._sample = lambda: (_OPERATORS[name].op, leaves, layout)

    def tensors(self) -> list[torch.Tensor]:
        return [each for each in self._sample()[1] if torch.is_tensor(each)]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        (function, leaves, layout), given = self._sample(), iter(tensors)
        leaves = [next(given) if torch.is_tensor(each) else each for each in leaves]
        first, args, kwargs = tree_unflatten(leaves, layout)
        return [x for x in tree_leaves(function(first, *args, **kwargs)) if torch.is_tensor(x)]


def subjects() -> list[str]:
    return list(_OPERATORS)


@torch.no_grad()
def examine(name: str, folder: Path) -> str:
    warnings.simplefilter("ignore")
    with skipping_if_it_fails("torch has no sample of it here"):
        usable = max(_usable(name), default=None)
    if usable is None:
        raise Skipped("no sample has an axis that can grow, and a result that repeats")
    (_, index, axis), inputs = usable, {}
    tensors = (call := Call(name, index)).tensors()
    size = tensors[0].shape[axis]
    for place, (old, new) in enumerate(zip(tensors, _grown(tensors, axis, 1), strict=True)):
        shape = [a if a == b else "n" for a, b in zip(old.shape, new.shape, strict=True)]
        inputs[f"x{place}"] = {"shape": shape, "dtype": str(old.dtype).removeprefix("torch.")}
    np.savez(folder / "sample.npz", **_named(tensors))
    recipe = {
        "model": {"torch": f"{__name__}:Call", "args": {"name": name, "index": index}},
        "inputs": inputs,
        "profiles": [{"n": [size, size, size + _GROWTH]}],
        "data": "sample.npz",
    }
    manifest, unseen = build(recipe, folder), _grown(tensors, axis, _GROWTH - 1)
    results = call(*(each.clone() for each in unseen))
    expected = dict(zip((each.name for each in manifest.bindings.outputs), results, strict=True))
    return judge(manifest, folder, _named(unseen), expected)


@cache
def _samples(name: str) -> list[Any]:
    op = _OPERATORS[name]
    dtypes = (torch.float32, torch.int64, torch.bool)
    dtype = next(each for each in dtypes if op.supports_dtype(each, "cpu"))
    torch.manual_seed(0)
    return list(itertools.islice(op.sample_inputs("cpu", dtype), _MOST_SAMPLES))


def _usable(name: str) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Each sample and axis that will do, after a rank: those with more to get wrong come first."""
    for index in range(len(_samples(name))):
        tensors = (call := Call(name, index)).tensors()
        if not tensors or not all(_is_plain(each) and each.isfinite().all() for each in tensors):
            continue
        for axis in (each for each, size in enumerate(tensors[0].shape) if size > 1):
            with suppress(Exception):
                if all(_repeats(call, _grown(tensors, axis, more)) for more in range(_GROWTH + 1)):
                    yield (min(tensors[0].ndim, 3), -index), index, axis
                    break


def _repeats(call: Call, tensors: Sequence[torch.Tensor]) -> bool:
    one, other = (call(*(each.clone() for each in tensors)) for _ in range(2))
    return bool(one) and all(_is_plain(a) and a.equal(b) for a, b in zip(one, other, strict=True))


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and tensor.numel() > 0


def _grown(tensors: Sequence[torch.Tensor], axis: int, more: int) -> list[torch.Tensor]:
    """The first tensor gains rows along an axis, and so does each that lines up with it there."""
    size, grown = tensors[0].shape[axis], []
    rows = (torch.arange(size + more) + more) % size
    for tensor in tensors:
        candidates = (axis - tensors[0].ndim + tensor.ndim, axis)
        own = [each for each in candidates if 0 <= each < tensor.ndim and tensor.size(each) == size]
        grown.append(tensor.index_select(own[0], rows) if own else tensor)
    return grown


def _named(tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    return {f"x{place}": each.numpy() for place, each in enumerate(tensors)}
