"""Refuses a model whose outputs depend on weights that its checkpoint lacks.

The libraries fill such weights with random numbers, which suits training. Every check of the plan
would pass, since the reference has the same numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from trtbuild.errors import RecipeError, listed
from trtbuild.frontends.settings import SourceSettings

Outputs = dict[str, Any]
_MOST_LAYERS_TRIED = 8


def named(module: Any, names: Collection[str]) -> dict[str, Any]:
    """Return the parameters among these names. A buffer is computed, and so is never random."""
    return {name: each for name, each in module.named_parameters() if name in names}


def of_loading_info(module: Any, info: Mapping[str, Any]) -> dict[str, Any]:
    """Read what `from_pretrained` of transformers or diffusers reports."""
    resized = (each if isinstance(each, str) else each[0] for each in info["mismatched_keys"])
    return named(module, {*info["missing_keys"], *resized})


@contextmanager
def left_out_by_state_dicts() -> Iterator[set[Any]]:
    """Yield a set that collects the parameters which `load_state_dict` calls leave unfilled."""
    original, unfilled = torch.nn.Module.load_state_dict, set[Any]()

    def noting(module: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        unfilled.difference_update(module.parameters())
        unfilled.update(named(module, set(result.missing_keys)).values())
        return result

    with mock.patch.object(torch.nn.Module, "load_state_dict", noting):
        yield unfilled


@contextmanager
def left_out_by_from_pretrained(base: Any) -> Iterator[list[Any]]:
    """Yield a list that collects the parameters which this class's `from_pretrained` leaves random.

    It serves where another loader makes that call, and does not pass on what it reports.
    """
    original, missing = base.from_pretrained.__func__, list[Any]()

    def noting(kind: Any, *args: Any, **kwargs: Any) -> Any:
        module, info = original(kind, *args, **kwargs | {"output_loading_info": True})
        missing.extend(of_loading_info(module, info).values())
        return (module, info) if kwargs.get("output_loading_info") else module

    with mock.patch.object(base, "from_pretrained", classmethod(noting)):
        yield missing


def among(module: Any, parameters: Collection[Any]) -> dict[str, Any]:
    """Return these parameters by the names that they have in `module`."""
    wanted = set(map(id, parameters))
    return {name: each for name, each in module.named_parameters() if id(each) in wanted}


def refuse_if_used(
    missing: Mapping[str, Any], run: Callable[[], Outputs], settings: SourceSettings
) -> None:
    expected = run()
    if not (spoilt := _outputs_that_use(missing.values(), run, expected)):
        return
    layers: dict[str, list[Any]] = {}
    for name, parameter in missing.items():
        layers.setdefault(name.rpartition(".")[0] or name, []).append(parameter)
    names = list(layers)
    if 1 < len(names) <= _MOST_LAYERS_TRIED:
        names = [name for name in names if _outputs_that_use(layers[name], run, expected)]
    fix = settings.model.library.missing_weights_fix
    if settings.model.weights:
        fix = "remove them from `weights.ignore`, and name a checkpoint that has them"
    sound = [name for name in expected if name not in spoilt]
    if sound and not settings.kv_cache:
        fix = f"build only what does not need them, with `outputs: [{listed(sound, 20)}]`; or {fix}"
    raise RecipeError(
        f"the checkpoint has no weights for {listed(names)}, so {listed(spoilt)} would be random",
        fix=fix,
        key=("model",),
    )


def _outputs_that_use(parameters: Any, run: Callable[[], Outputs], expected: Outputs) -> list[str]:
    """NaN spreads to all that reads it. An argmax may hide NaN, so other values are tried too."""
    kept, changed = {each: each.data for each in parameters}, set()
    try:
        for fill in (lambda data: data * torch.nan, lambda data: -data - 1):
            for parameter, data in kept.items():
                parameter.data = fill(data)
            actual = run()
            changed |= {n for n, each in expected.items() if not _is_same(each, actual[n])}
    except Exception:  # the model tripped over the NaN, so it reads those weights
        return list(expected)
    finally:
        for parameter, data in kept.items():
            parameter.data = data
    return [name for name in expected if name in changed]


def _is_same(one: Any, other: Any) -> bool:
    return one.shape == other.shape and bool(one.isclose(other, equal_nan=True).all())
