"""Rejects a model whose outputs depend on weights that its checkpoint lacks.

Libraries such as transformers initialize missing weights randomly, which suits training. No
accuracy check would catch that, since the torch model and the TensorRT plan would share the same
random weights.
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
    """Return the parameters that have these names.

    Buffers are skipped, as they are never random.
    """
    return {name: each for name, each in module.named_parameters() if name in names}


def of_loading_info(module: Any, info: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that `from_pretrained` reported as missing or wrongly shaped."""
    resized = (each if isinstance(each, str) else each[0] for each in info["mismatched_keys"])
    return named(module, {*info["missing_keys"], *resized})


@contextmanager
def left_out_by_state_dicts() -> Iterator[set[Any]]:
    """Patch `load_state_dict` inside the block, to detect parameters that it finds no weights for.

    Yields a set, to which those parameters are added.
    """
    original, unfilled = torch.nn.Module.load_state_dict, set[Any]()

    def recording(module: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        unfilled.difference_update(module.parameters())
        unfilled.update(named(module, set(result.missing_keys)).values())
        return result

    with mock.patch.object(torch.nn.Module, "load_state_dict", recording):
        yield unfilled


@contextmanager
def left_out_by_from_pretrained(base: Any) -> Iterator[list[Any]]:
    """Patch `base.from_pretrained` inside the block, to detect parameters that it leaves random.

    Yields a list, to which those parameters are added. This is for libraries that call
    `from_pretrained` internally and discard its loading info.
    """
    original, missing = base.from_pretrained.__func__, list[Any]()

    def recording(kind: Any, *args: Any, **kwargs: Any) -> Any:
        module, info = original(kind, *args, **kwargs | {"output_loading_info": True})
        missing.extend(of_loading_info(module, info).values())
        return (module, info) if kwargs.get("output_loading_info") else module

    with mock.patch.object(base, "from_pretrained", classmethod(recording)):
        yield missing


def among(module: Any, parameters: Collection[Any]) -> dict[str, Any]:
    """Look up the name of each of `parameters` in `module`, and return {name: parameter}."""
    wanted = set(map(id, parameters))
    return {name: each for name, each in module.named_parameters() if id(each) in wanted}


def refuse_if_used(
    missing: Mapping[str, Any], run: Callable[[], Outputs], settings: SourceSettings
) -> None:
    """Raise RecipeError if any output depends on one of the `missing` parameters."""
    expected = run()
    if not (affected := _outputs_that_use(missing.values(), run, expected)):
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
    unaffected = [name for name in expected if name not in affected]
    if unaffected and not settings.kv_cache:
        usable = listed(unaffected, 20)
        fix = f"build only what does not need them, with `outputs: [{usable}]`; or {fix}"
    raise RecipeError(
        f"the checkpoint has no weights for {listed(names)}, so {listed(affected)} would be random",
        fix=fix,
        key=("model",),
    )


def _outputs_that_use(parameters: Any, run: Callable[[], Outputs], expected: Outputs) -> list[str]:
    """Return the names of the model outputs that depend on `parameters`.

    The parameters are temporarily corrupted, and `run()` is compared with `expected`. NaN is tried
    first, since it spreads to every dependent value. An argmax can hide NaN, so finite values are
    tried too.
    """
    kept, changed = {each: each.data for each in parameters}, set()
    try:
        for corrupt in (lambda data: data * torch.nan, lambda data: -data - 1):
            for parameter, data in kept.items():
                parameter.data = corrupt(data)
            actual = run()
            changed |= {n for n, each in expected.items() if not _is_same(each, actual[n])}
    except Exception:  # The model failed on the NaN, so it reads these weights.
        return list(expected)
    finally:
        for parameter, data in kept.items():
            parameter.data = data
    return [name for name in expected if name in changed]


def _is_same(one: Any, other: Any) -> bool:
    return one.shape == other.shape and bool(one.isclose(other, equal_nan=True).all())
