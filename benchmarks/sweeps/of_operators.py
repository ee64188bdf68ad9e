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
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from benchmarks.sweeps.judging import Skipped, build, judge, skipping_if_it_fails

_MOST_SAMPLES = 60
_GROWTH = 4


class Call(torch.nn.Module):
    """A sample's call. Floats that do not grow with its first tensor stand for weights."""

    def __init__(self, name: str, index: int, axes: Sequence[int | None]) -> None:
        super().__init__()
        sample = _samples(name)[index]
        leaves, layout = tree_flatten([sample.input, sample.args, sample.kwargs])
        places = [place for place, each in enumerate(leaves) if torch.is_tensor(each)]
        self.axes = {
            place: axis
            for place, axis in zip(places, axes, strict=True)
            if axis is not None or not leaves[place].is_floating_point()
        }
        function = _operators()[name].op
        self._sample = lambda: (function, leaves, layout)

    def inputs(self, more: int) -> dict[str, torch.Tensor]:
        """Return the inputs with `more` extra rows, which repeat the sample's in another order."""
        inputs = {}
        for place, axis in self.axes.items():
            tensor = self._sample()[1][place].clone()
            if axis is not None:
                rows = (torch.arange(tensor.size(axis) + more) + more) % tensor.size(axis)
                tensor = tensor.index_select(axis, rows)
            inputs[f"x{place}"] = tensor
        return inputs

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        function, leaves, layout = self._sample()
        given = dict(zip(self.axes, tensors, strict=True))
        first, args, kwargs = tree_unflatten(
            [given.get(*each) for each in enumerate(leaves)], layout
        )
        return [x for x in tree_leaves(function(first, *args, **kwargs)) if torch.is_tensor(x)]


def subjects() -> list[str]:
    return list(_operators())


@torch.no_grad()
def examine(name: str, folder: Path) -> str:
    warnings.simplefilter("ignore")
    # Without their fixed seed, the random operators show themselves by not repeating.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    with skipping_if_it_fails("torch has no sample of it here"):
        arguments = next(filter(_can_grow, _candidates(name)), None)
    if arguments is None:
        raise Skipped("no sample has an axis that can grow, and a real result that repeats")
    call, inputs = Call(**arguments), {}
    for (input_, tensor), axis in zip(call.inputs(0).items(), call.axes.values(), strict=True):
        shape = ["n" if index == axis else size for index, size in enumerate(tensor.shape)]
        inputs[input_] = {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch.")}
    size = next(iter(call.inputs(0).values())).size(arguments["axes"][0])
    np.savez(folder / "sample.npz", **call.inputs(0))
    recipe = {
        "model": {"torch": f"{__name__}:Call", "args": arguments},
        "inputs": inputs,
        "profiles": [{"n": [size, size, size + _GROWTH]}],
        "data": "sample.npz",
    }
    manifest, results = build(recipe, folder), call(*call.inputs(_GROWTH - 1).values())
    expected = dict(zip((each.name for each in manifest.bindings.outputs), results, strict=True))
    unseen = {name: each.numpy() for name, each in call.inputs(_GROWTH - 1).items()}
    return judge(manifest, folder, unseen, expected)


def _operators() -> dict[str, Any]:
    return {op.full_name: op for op in common_methods_invocations.op_db}


@cache
def _samples(name: str) -> list[Any]:
    op = _operators()[name]
    dtypes = (torch.float32, torch.int64, torch.bool)
    dtype = next(each for each in dtypes if op.supports_dtype(each, "cpu"))
    torch.manual_seed(0)
    return list(itertools.islice(op.sample_inputs("cpu", dtype), _MOST_SAMPLES))


def _candidates(name: str) -> Iterator[dict[str, Any]]:
    """Yield arguments for `Call`, those of the samples with higher ranks first.

    The first tensor grows either alone, or together with each tensor that has a matching axis.
    """
    found = [
        (
            index,
            [x for x in tree_leaves([each.input, each.args, each.kwargs]) if torch.is_tensor(x)],
        )
        for index, each in enumerate(_samples(name))
    ]
    plain = [(i, tensors) for i, tensors in found if tensors and all(map(_is_plain, tensors))]
    for index, (first, *others) in sorted(plain, key=lambda each: -min(each[1][0].ndim, 3)):
        for axis in (each for each, size in enumerate(first.shape) if size > 1):
            for rest in ([None] * len(others), [_lined_up(first, axis, x) for x in others]):
                yield {"name": name, "index": index, "axes": [axis, *rest]}


def _lined_up(first: torch.Tensor, axis: int, other: torch.Tensor) -> int | None:
    axes = (each for each in (axis - first.ndim + other.ndim, axis) if 0 <= each < other.ndim)
    return next((each for each in axes if other.size(each) == first.size(axis)), None)


def _can_grow(arguments: dict[str, Any]) -> bool:
    call = Call(**arguments)
    with suppress(Exception):
        for more in range(_GROWTH + 1):
            one, other = (call(*call.inputs(more).values()) for _ in range(2))
            if not one or not all(
                _is_plain(a) and a.equal(b) for a, b in zip(one, other, strict=True)
            ):
                return False
        return True
    return False


def _is_plain(tensor: torch.Tensor) -> bool:
    is_real = tensor.layout == torch.strided and not tensor.is_complex()
    return is_real and tensor.numel() > 0 and bool(tensor.isfinite().all())
