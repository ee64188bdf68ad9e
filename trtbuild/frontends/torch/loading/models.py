"""Makes the torch module that a recipe names: the user's own, or one from a model library."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch import libraries, private
from trtbuild.frontends.torch.calling.adapter import Loaded
from trtbuild.frontends.torch.calling.devices import OnTheCpu
from trtbuild.frontends.torch.exporting import fake_quantizers
from trtbuild.frontends.torch.loading import checkpoint, missing_weights, saved
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.model import Model
from trtbuild.tracking import file_reads, usercode


@contextmanager
def loaded(settings: SourceSettings) -> Iterator[Loaded]:
    model = settings.model
    with torch.random.fork_rng(devices=[]), _noting_safetensors(), ExitStack() as stack:
        torch.manual_seed(0)  # a model with no weights is at least the same one every time
        if model.torch and is_reference(model.torch):
            named = stack.enter_context(usercode.imported(model.torch, ("model", "torch")))
            result = _from_user(named, model)
        elif model.torch:
            result = _from_user(saved.load(Path(model.torch), unpickle=model.unpickle), model)
        else:
            result = _from_library(settings)
        result.module.cpu()
        if model.weights:
            unfilled = checkpoint.load_weights(
                result.module, model.weights, unpickle=model.unpickle
            )
            is_pretrained = model.checkpoint or (model.timm and model.args.get("pretrained"))
            random = unfilled & result.missing.keys() if is_pretrained else unfilled
            result.missing = missing_weights.named(result.module, random)
        yield result


def _from_library(settings: SourceSettings) -> Loaded:
    library = import_module(f"{libraries.__name__}.{settings.model.source}")
    if not settings.model.timm:
        return library.load(settings)
    with missing_weights.left_out_by_state_dicts() as unfilled:  # timm only logs them
        result = library.load(settings)
    result.missing = missing_weights.among(result.module, unfilled)
    return result


def make_traceable(module: Any) -> list[str]:
    """Gives the layers that no exporter follows a form that one does. Returns the warnings."""
    warnings = fake_quantizers.make_traceable(module)
    if "transformers.integrations.moe" in sys.modules:  # any source may hold such a model
        from trtbuild.frontends.torch.libraries import experts

        warnings += experts.make_traceable(module)
    return warnings


def _from_user(named: Any, model: Model) -> Loaded:
    key, module = ("model", "torch"), named
    if isinstance(named, torch.nn.Module):
        if model.args:
            raise RecipeError("an instance takes no `args`", key=("model", "args"))
    elif callable(named):
        with usercode.blaming_user("making the model", key), OnTheCpu():
            module = named(**model.args)
    if not isinstance(module, torch.nn.Module):
        raise RecipeError(f"this gives a {type(module).__name__}, not a torch.nn.Module", key=key)
    while isinstance(module, torch.nn.DataParallel) or hasattr(module, private.COMPILED_MODULE):
        module = next(module.children())  # each wrapper has one
    result = Loaded(module)
    if inspect.isclass(named) and not model.weights and any(True for _ in module.parameters()):
        result.warnings.append("the recipe has no `weights`, so they are those that __init__ set")
    return result


@contextmanager
def _noting_safetensors() -> Iterator[None]:
    """safetensors opens files in native code, where the manifest's `sources` would miss them."""
    original = safetensors.torch.safe_open

    def noting(filename: Any, *args: Any, **kwargs: Any) -> Any:
        file_reads.note(filename)
        return original(filename, *args, **kwargs)

    with mock.patch.object(safetensors.torch, "safe_open", noting):
        yield
