"""Calls the methods in `model.prepare`, such as one that fuses batch norms for inference."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch

from trtbuild.errors import Key, RecipeError, suggest
from trtbuild.frontends.torch.loading.constructing import Constructor
from trtbuild.frontends.torch.loading.holder import Holder, public_methods
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.recipe.schema.model import PrepareCall
from trtbuild.tracking.usercode import Importer

_EVERY_MODULE = "*"


def prepare(loaded: LoadedModel, calls: Sequence[PrepareCall], importer: Importer) -> None:
    """Call each method that `model.prepare` lists on the model, in eval mode.

    Weights that the checkpoint lacks are set to NaN first. If a method folds them into new tensors,
    the NaN spreads to those, so they can be reported as missing too.
    """
    if not calls:
        return
    for parameter in loaded.missing.values():
        parameter.data = torch.full_like(parameter, torch.nan)
    for index, call in enumerate(calls):
        loaded.module.eval()
        with torch.no_grad():
            _call(loaded, call, Constructor(importer), ("model", "prepare", index))
        if isinstance(loaded.module, Holder):
            loaded.module.find_children()
    loaded.module.cpu().eval()
    if loaded.missing:
        tensors = chain(loaded.module.named_parameters(), loaded.module.named_buffers())
        loaded.missing = {name: each for name, each in tensors if each.isnan().any()}
        for tensor in loaded.missing.values():
            tensor.data = tensor.data.where(~tensor.isnan(), torch.rand_like(tensor))


def _call(loaded: LoadedModel, call: PrepareCall, constructor: Constructor, key: Key) -> None:
    """Call one `model.prepare` method. A module that it returns replaces the one it belongs to."""
    path, _, name = call.method.rpartition(".")
    module = loaded.module
    paths = _modules_with(name, module) if path == _EVERY_MODULE else [path]
    if not paths or not callable(getattr(_at(module, paths[0]), name, None)):
        raise _no_method(module, path, name, key)
    for each in paths:
        owner = _at(loaded.module, each)
        if not hasattr(owner, name):  # An earlier call has fused this submodule away.
            continue
        activity = f"calling `{call.method}`"
        result = constructor.call(getattr(owner, name), call.args, (*key, "args"), activity, key)
        if not isinstance(result, torch.nn.Module) or not isinstance(owner, torch.nn.Module):
            continue
        parent, _, child = each.rpartition(".")
        if child:
            setattr(_at(loaded.module, parent), child, result)
        else:
            loaded.module = result


def _at(module: Any, path: str) -> Any:
    """Return the object at a dotted path in the model, or None."""
    found = module.held if isinstance(module, Holder) else module
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


def _modules_with(method: str, module: Any) -> list[str]:
    return [path for path, each in module.named_modules() if callable(getattr(each, method, None))]


def _no_method(module: Any, path: str, name: str, key: Key) -> RecipeError:
    if owners := _modules_with(name, module):
        fix = f'to call it on each submodule that has it, such as `{owners[0]}`, write `"*.{name}"`'
    else:
        owner = _at(module, path)
        methods = public_methods(module if owner is None else owner)
        fix = suggest(name, (each for each in methods if not hasattr(torch.nn.Module, each)))
    return RecipeError(
        f"the model has no method `{f'{path}.{name}'.lstrip('.')}`", fix=fix, key=key
    )
