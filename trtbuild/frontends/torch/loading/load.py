"""Loads the torch model that a recipe names, and then the checkpoint in `weights`, if any."""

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
    """Yield the model on the CPU, with the recipe's `weights` loaded."""
    model = settings.model
    with torch.random.fork_rng(devices=[]), _tracking_safetensors(), ExitStack() as stack:
        torch.manual_seed(0)  # Randomly initialized weights are then the same on every build.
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
