"""Loads the user's own torch model: a class, a factory, an instance, or a saved file."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.devices import RedirectToCpu
from trtbuild.frontends.torch.loading import saved_models
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.model import Model
from trtbuild.tracking import usercode

_KEY = ("model", "torch")


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    model = settings.model
    if is_reference(model.name):
        with usercode.imported(model.name, _KEY) as named:
            yield _instantiate(named, model)
    else:
        yield _instantiate(saved_models.load(Path(model.name), unpickle=model.unpickle), model)


def _instantiate(named: Any, model: Model) -> LoadedModel:
    """Turn the object that the recipe's `model.torch` names into a loaded torch module.

    An instance is used as it is. A class or a factory function is called with the recipe's `args`.
    """
    module = named
    if isinstance(named, torch.nn.Module):
        if model.args:
            raise RecipeError(
                "`model.torch` names a module that is already constructed, so it takes no `args`",
                fix="remove `args`, or name the model's class or a factory function",
                key=("model", "args"),
            )
    elif callable(named):
        with usercode.blaming_user("making the model", _KEY), RedirectToCpu():
            module = named(**model.args)
    if not isinstance(module, torch.nn.Module):
        raise RecipeError(
            f"`model.torch` gives a {type(module).__name__}, not a torch.nn.Module",
            fix="name a module, its class, or a function that returns one",
            key=_KEY,
        )
    while isinstance(module, torch.nn.DataParallel) or hasattr(module, private.COMPILED_MODULE):
        module = next(module.children())  # Each wrapper has exactly one child.
    result = LoadedModel(module, is_pretrained=False)
    if inspect.isclass(named) and not model.weights and any(True for _ in module.parameters()):
        result.warnings.append("the recipe has no `weights`, so they are those that __init__ set")
    return result
