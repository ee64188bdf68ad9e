"""Makes the torch module that a recipe names: the user's own, or one from a model library."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch import libraries
from trtbuild.frontends.torch.exporting import fake_quantizers
from trtbuild.frontends.torch.loading import checkpoint, missing_weights
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.tracking import file_reads


@contextmanager
def load_model(settings: SourceSettings) -> Iterator[LoadedModel]:
    model = settings.model
    with torch.random.fork_rng(devices=[]), _noting_safetensors(), ExitStack() as stack:
        torch.manual_seed(0)  # a model with no weights is at least the same one every time
        result = stack.enter_context(libraries.loader_of(model).load(settings))
        result.module.cpu()
        if model.weights:
            unfilled = checkpoint.load_weights(
                result.module, model.weights, unpickle=model.unpickle
            )
            random = unfilled & result.missing.keys() if result.is_pretrained else unfilled
            result.missing = missing_weights.named(result.module, random)
        yield result


def make_traceable(module: Any) -> list[str]:
    """Gives the layers that no exporter follows a form that one does. Returns the warnings."""
    warnings = fake_quantizers.make_traceable(module)
    if "transformers.integrations.moe" in sys.modules:  # any source may hold such a model
        from trtbuild.frontends.torch.libraries import experts

        warnings += experts.make_traceable(module)
    return warnings


@contextmanager
def _noting_safetensors() -> Iterator[None]:
    """safetensors opens files in native code, where the manifest's `sources` would miss them."""
    original = safetensors.torch.safe_open

    def noting(filename: Any, *args: Any, **kwargs: Any) -> Any:
        file_reads.note(filename)
        return original(filename, *args, **kwargs)

    with mock.patch.object(safetensors.torch, "safe_open", noting):
        yield
