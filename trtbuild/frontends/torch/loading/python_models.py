"""Constructs the model that `model.torch` names in Python: a class, a factory or an instance."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.devices import RedirectToCpu
from trtbuild.frontends.torch.loading.constructing import Constructor
from trtbuild.frontends.torch.loading.holder import Holder, modules_in, public_methods
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.recipe.schema.model import Model
from trtbuild.tracking.usercode import Importer

_KEY = ("model", "torch")
_USUAL_METHODS = ("infer", "predict", "generate", "encode", "run")


def from_python(model: Model, importer: Importer) -> LoadedModel:
    """Load the model: use an instance as it is, or call a class or factory with `args`."""
    with RedirectToCpu():  # A file may put a tensor on the GPU when it is imported.
        named = made = importer.find(model.name, _KEY)
    is_instance = isinstance(named, torch.nn.Module) or not callable(named) or modules_in(named)
    if is_instance:
        refuse_args(model)
    else:
        constructor = Constructor(importer)
        made = constructor.call(named, model.args, ("model", "args"), "making the model", _KEY)
    if isinstance(made, LoadedModel):  # `trtbuild.compile` hands its module over in this way.
        return made
    module = made if isinstance(made, torch.nn.Module) else _held(made, model.method)
    while isinstance(module, torch.nn.DataParallel) or hasattr(module, private.COMPILED_MODULE):
        module = next(module.children())  # Each wrapper has exactly one child.
    result = LoadedModel(module, is_pretrained=False)
    may_load_weights = model.weights or any(call.args for call in model.prepare)
    if inspect.isclass(named) and not may_load_weights and any(True for _ in module.parameters()):
        result.warnings.append("the recipe has no `weights`, so they are those that __init__ set")
    return result


def refuse_args(model: Model) -> None:
    """Raise RecipeError if the recipe has `args` for a model that needs no constructing."""
    if model.args:
        raise RecipeError(
            "`model.torch` names a module that is already constructed, so it takes no `args`",
            fix="remove `args`, or name the model's class or a factory function",
            key=("model", "args"),
        )


def _held(made: Any, method: str | None) -> Holder:
    """Wrap an object that is not an nn.Module, or raise RecipeError if it has nothing to call."""
    what = f"`model.torch` gives a {type(made).__name__}, not a torch.nn.Module"
    modules, methods = modules_in(made), public_methods(made)
    if not modules and not (method and methods):
        raise RecipeError(
            what,
            fix="name a module or an object that holds one, or a class or function that makes it",
            key=_KEY,
        )
    names = [*methods, *modules]
    if not method and not callable(made) and "forward" not in methods:
        likely = next((name for name in names if name.startswith(_USUAL_METHODS)), names[0])
        raise RecipeError(
            f"{what}, so the recipe must say what to call, out of: {listed(names, 20)}",
            fix=f"add it under `model`, as in `method: {likely}`",
            key=("model", "method"),
        )
    holder = Holder.of(made, method)
    if method and not hasattr(holder, first := method.partition(".")[0]):
        raise RecipeError(
            f"the model has no method `{method}`",
            fix=suggest(first, names),
            key=("model", "method"),
        )
    return holder
