"""Loads a saved TorchScript or torch.export file. `loading/python_models.py` loads Python code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.loading import saved_models
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.frontends.torch.loading.python_models import refuse_args


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    model = settings.model
    module = saved_models.load(Path(model.name), unpickle=model.unpickle)
    refuse_args(model)
    yield LoadedModel(module, is_pretrained=False)
