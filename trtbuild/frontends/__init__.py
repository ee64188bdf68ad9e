"""Opens the user's model. Only this package and `programs/` import torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from trtbuild.errors import require
from trtbuild.frontends.settings import SourceSettings
from trtbuild.recipe.schema.model import Model
from trtbuild.records.graph import TensorSpec
from trtbuild.records.hub import HubLocation

if TYPE_CHECKING:
    from trtbuild.data import Arrays
    from trtbuild.frontends.source import Source
    from trtbuild.frontends.torch.libraries.generating import GenerativeModel
    from trtbuild.recipe.precision import Precision
    from trtbuild.records.latency import TorchTiming


@contextmanager
def open_source(settings: SourceSettings) -> Iterator[Source]:
    """Load the recipe's torch or ONNX model, wrapped in any `preprocess` and `postprocess`."""
    from trtbuild.frontends.wrapping.wrapped_source import inner_settings, wrapped

    inner = inner_settings(settings)
    if settings.model.onnx:
        from trtbuild.frontends.onnx import OnnxSource

        yield wrapped(OnnxSource(settings.model.onnx, inner), settings)
    else:
        _require_libraries(settings.model)
        from trtbuild.frontends.torch.loading.load import load_model
        from trtbuild.frontends.torch.source import TorchSource

        with load_model(inner) as loaded:
            yield wrapped(TorchSource(loaded, inner), settings)


@contextmanager
def open_generator(settings: SourceSettings) -> Iterator[GenerativeModel]:
    """Load a generative transformers model, for a recipe that has `kv_cache`."""
    assert settings.kv_cache
    _require_libraries(settings.model)
    require("huggingface", "transformers")
    from trtbuild.frontends.torch.libraries.generating import GenerativeModel
    from trtbuild.frontends.torch.loading.load import load_model

    with load_model(settings) as loaded:
        yield GenerativeModel(loaded, settings, settings.kv_cache.length)


def time_in_torch(
    settings: SourceSettings, calls: Sequence[Arrays], precision: Precision
) -> list[TorchTiming]:
    """Load the recipe's torch model, and time it on the GPU on each set of inputs."""
    _require_libraries(settings.model)
    from trtbuild.frontends.torch.loading.load import load_model
    from trtbuild.frontends.torch.source import TorchSource

    with load_model(settings) as loaded:
        return TorchSource(loaded, settings).timings(calls, precision)


def guess_inputs(
    settings: SourceSettings,
) -> tuple[dict[str, Any], dict[str, Any], list[TensorSpec]]:
    """Guess a torch model's inputs by calling it.

    Returns a recipe's `inputs` section, one profile, and the specs of all the inputs.
    """
    _require_libraries(settings.model)
    from trtbuild.frontends.torch.calling.input_probing import guess

    return guess(settings)


def hub_location(model: Model) -> HubLocation | None:
    """Return the hub repository and files that the model's library would download, if any."""
    _require_libraries(model)
    from trtbuild.frontends.torch.libraries import hub, loader_of

    return getattr(loader_of(model), "hub_location", hub.location)(model)


def _require_libraries(model: Model) -> None:
    # Check the version first, since installing an extra would replace the system's torch.
    if find_spec("torch"):
        from trtbuild.frontends.torch.loading.version import require_supported_torch

        require_supported_torch()
    require(model.library.extra, *model.library.packages)
    require("torch", "torch", "onnxscript", "safetensors")
