"""A torch module as a source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from trtbuild import usercode
from trtbuild.accuracy.session import RunFailed
from trtbuild.data import Array, Arrays
from trtbuild.errors import RecipeError, TrtbuildError
from trtbuild.frontends import checkpoint, torch_export, torch_models
from trtbuild.frontends.source import Export
from trtbuild.frontends.torch_adapter import Adapter
from trtbuild.profiles.signature import complete
from trtbuild.recipe import Recipe
from trtbuild.records.graph import TensorSpec


@contextmanager
def open_torch_source(recipe: Recipe) -> Iterator[TorchSource]:
    with torch_models.loaded(recipe.model) as model:
        yield TorchSource(model, recipe)


class TorchSource:
    def __init__(self, model: torch_models.Loaded, recipe: Recipe) -> None:
        module, self.warnings = model.module.cpu(), model.warnings
        if recipe.model.weights:
            checkpoint.load_weights(module, recipe.model.weights, unpickle=recipe.model.unpickle)
        if any(part.training for part in module.modules()):
            self.warnings.append("the model was in training mode, and was put in eval mode")
        hints = {spec.name: spec for spec in model.hints}
        given = [complete(name, each, hints.get(name)) for name, each in recipe.inputs.items()]
        self.inputs = given or model.hints
        self.adapter = Adapter(module, [spec.name for spec in self.inputs], recipe.outputs)
        self.output_names: list[str] = []

    def run(self, inputs: Arrays) -> Arrays:
        try:
            with torch.no_grad():
                outputs = self.adapter.named_outputs(*self._tensors(inputs))
        except TrtbuildError:
            raise
        except Exception as error:
            raise RunFailed(usercode.describe(error)) from error
        for name in outputs.keys() & inputs.keys():
            raise RecipeError(f"`{name}` names both an input and an output", key=("outputs",))
        self.output_names = self.output_names or list(outputs)
        return {name: _to_numpy(tensor) for name, tensor in outputs.items()}

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        for name in torch_export.EXPORTERS:
            arguments = self.adapter, inputs, self._tensors(example), self.output_names
            yield f"the {name} exporter", partial(torch_export.export, name, *arguments)

    def _tensors(self, inputs: Arrays) -> tuple[Any, ...]:
        return tuple(_to_torch(inputs[spec.name]) for spec in self.inputs)


def _to_torch(array: Array) -> Any:
    """Always a copy: a model may write to its input."""
    if array.dtype == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def _to_numpy(tensor: Any) -> Array:
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype("bfloat16")
    return tensor.numpy().copy()
