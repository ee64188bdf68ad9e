"""A torch module as a source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtbuild import noise, usercode
from trtbuild.accuracy.session import RunFailed
from trtbuild.data import Array, Arrays
from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import ModelError, RecipeError, TrtbuildError
from trtbuild.frontends import checkpoint, torch_escapes, torch_export, torch_models, torch_saved
from trtbuild.frontends.source import Export
from trtbuild.frontends.torch_adapter import Adapter, Loaded
from trtbuild.profiles.signature import complete, refine
from trtbuild.recipe import Recipe
from trtbuild.records.graph import TensorSpec
from trtbuild.target import resolve


@contextmanager
def open_torch_source(recipe: Recipe) -> Iterator[TorchSource]:
    with torch_models.loaded(recipe.model, recipe.inputs) as model:
        yield TorchSource(model, recipe)


class TorchSource:
    def __init__(self, model: Loaded, recipe: Recipe) -> None:
        module, self.warnings = model.module.cpu(), model.warnings
        if recipe.model.weights:
            checkpoint.load_weights(module, recipe.model.weights, unpickle=recipe.model.unpickle)
        module = module if model.part is None else model.part
        if any(getattr(part, "training", False) for part in module.modules()):
            self.warnings.append("the model was in training mode, and was put in eval mode")
        if isinstance(module, torch_saved.Program):
            self.inputs = refine(module.inputs, recipe.inputs)
        else:
            hints = {spec.name: spec for spec in model.hints}
            given = [complete(name, each, hints.get(name)) for name, each in recipe.inputs.items()]
            self.inputs = given or model.hints
        self.adapter = Adapter(module, [spec.name for spec in self.inputs], recipe.outputs)
        self.target = resolve(recipe.target)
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
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        for name in ["torchscript"] if self.adapter.has_scripts else torch_export.EXPORTERS:
            tensors = self._tensors(example)
            request = torch_export.Request(self.adapter, inputs, tensors, self.output_names)
            yield f"the {name} exporter", partial(torch_export.export, name, request, scratch)

    def blockers(self, example: Arrays, moved: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        from trtbuild.frontends import torch_unsupported

        def watch(inputs: Arrays) -> torch_escapes.Escapes:
            with suppress(Exception):  # what defeats this tracer too leaves the exporters' words
                return torch_escapes.watch(self.adapter, self.inputs, self._tensors(inputs))
            return {}

        with noise.python_silenced():
            escapes = watch(example)
            others = ((name, watch(inputs)) for name, inputs in moved if escapes)
            found = [*torch_escapes.on_data(escapes), *torch_escapes.on_sizes(escapes, others)]
            with suppress(Exception):
                found += torch_unsupported.blockers(
                    self.adapter, self._tensors(example), self.target
                )
        return found

    def first_departure(self, export: Export, inputs: Arrays) -> Blocker | None:
        from trtbuild.frontends.torch_departure import first_departure

        return first_departure(self.adapter, self._tensors(inputs), export, inputs)

    def _tensors(self, inputs: Arrays) -> tuple[Any, ...]:
        return tuple(_to_torch(inputs[spec.name]) for spec in self.inputs)


def _to_torch(array: Array) -> Any:
    """Always a copy: a model may write to its input."""
    if array.dtype == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def _to_numpy(tensor: Any) -> Array:
    tensor = tensor.detach()
    if tensor.is_complex():
        raise ModelError(
            "the model returns a complex tensor, and a plan has no such type",
            fix="return torch.view_as_real(tensor)",
            key=("model",),
        )
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype("bfloat16")
    return tensor.numpy().copy()
