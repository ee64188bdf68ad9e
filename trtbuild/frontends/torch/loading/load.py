"""Loads the torch model that a recipe names, then its `weights`, `prepare` and `replace`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch import libraries
from trtbuild.frontends.torch.exporting import fake_quantizers
from trtbuild.frontends.torch.loading import checkpoint, missing_weights, preparing
from trtbuild.frontends.torch.loading.constructing import Constructor
from trtbuild.frontends.torch.loading.holder import Holder
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.frontends.torch.loading.python_models import from_python
from trtbuild.frontends.torch.loading.replacements import Replacements
from trtbuild.recipe.schema.fields import is_reference
from trtbuild.recipe.schema.model import Weights
from trtbuild.tracking import file_reads
from trtbuild.tracking.usercode import Importer


@contextmanager
def load_model(settings: SourceSettings) -> Iterator[LoadedModel]:
    """Yield the model on the CPU, with the recipe's `weights` loaded and `prepare` called."""
    model = settings.model
    with torch.random.fork_rng(devices=[]), _tracking_safetensors(), ExitStack() as stack:
        torch.manual_seed(0)  # Randomly initialized weights are then the same on every build.
        importer, is_in_root = Importer(settings.root), model.names_python or bool(model.root)
        if is_in_root:
            _require_folder(settings.root)
            stack.enter_context(importer)
        with importer.in_root() if is_in_root else nullcontext():
            result = _construct(settings, importer, stack)
            result.module.cpu()
            if model.weights:
                _load_weights(result, model.weights, unpickle=model.unpickle)
            preparing.prepare(result, model.prepare, importer)
            result.replacements = Replacements.of(model.replace, importer)
        yield result


def _require_folder(root: Path) -> None:
    if not root.is_dir():
        raise RecipeError(
            f"`model.root` names {root}, which is not a folder",
            fix="name the top folder of the model's repository, relative to the recipe",
            key=("model", "root"),
        )


def _construct(settings: SourceSettings, importer: Importer, stack: ExitStack) -> LoadedModel:
    model = settings.model
    if model.torch and is_reference(model.torch):
        return from_python(model, importer)
    if model.names_python:
        args = Constructor(importer).arguments(model.args, ("model", "args"))
        settings = replace(settings, model=model.model_copy(update={"args": args}))
    return stack.enter_context(libraries.loader_of(model).load(settings))


def _load_weights(loaded: LoadedModel, weights: Weights, *, unpickle: bool) -> None:
    module = loaded.module
    into = weights.into or (module.only_network() if isinstance(module, Holder) else "")
    parts = dict(module.named_modules(remove_duplicate=False))
    if into not in parts:
        raise RecipeError(
            f"the model has no submodule `{into}`",
            fix=suggest(into, filter(None, parts)),
            key=("model", "weights", "into"),
        )
    unfilled = checkpoint.load_weights(parts[into], weights, unpickle=unpickle)
    random = list(missing_weights.named(parts[into], unfilled).values())
    inside = set(parts[into].parameters())
    if loaded.is_pretrained:
        lacking = set(loaded.missing.values())
        random = [*lacking.intersection(random), *(lacking - inside)]
    elif others := [name for name, each in module.named_parameters() if each not in inside]:
        loaded.warnings.append(
            f"`weights` fills only `{into}`, so {listed(others, 3)} stay as __init__ set them"
        )
    loaded.missing = missing_weights.among(module, random)


def make_traceable(module: Any) -> list[str]:
    """Patch fake-quantize and mixture-of-experts layers so that they can be exported to ONNX.

    Returns warnings for the user about the effects of those patches.
    """
    warnings = fake_quantizers.make_traceable(module)
    # A model from any library may contain these layers.
    if "transformers.integrations.moe" in sys.modules:
        from trtbuild.frontends.torch.libraries import experts

        warnings += experts.make_traceable(module)
    return warnings


@contextmanager
def _tracking_safetensors() -> Iterator[None]:
    """Record each file that safetensors opens, so that changing the file invalidates the cache.

    safetensors opens files in native code, which the audit hook in `file_reads` cannot see.
    """
    original = safetensors.torch.safe_open

    def tracked(filename: Any, *args: Any, **kwargs: Any) -> Any:
        file_reads.note(filename)
        return original(filename, *args, **kwargs)

    with mock.patch.object(safetensors.torch, "safe_open", tracked):
        yield
