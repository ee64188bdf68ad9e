"""A torch module as a source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtbuild import logs
from trtbuild.accuracy.session import RunFailed
from trtbuild.data import Array, Arrays
from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import ModelError, RecipeError, TrtbuildError
from trtbuild.frontends.source import Export
from trtbuild.frontends.torch import checkpoint, decisions, export, models, saved
from trtbuild.frontends.torch.adapter import Adapter, Loaded, inference
from trtbuild.frontends.torch.explain import devices, escapes, unsupported
from trtbuild.frontends.torch.fingerprint import fingerprint
from trtbuild.profiles.optimization import with_constants_fixed
from trtbuild.profiles.points import export_sizes
from trtbuild.profiles.signature import complete, refine
from trtbuild.recipe import usercode
from trtbuild.recipe.settings import ExportSettings
from trtbuild.records.graph import TensorSpec
from trtbuild.targets.target import resolve


@contextmanager
def open_torch_source(settings: ExportSettings) -> Iterator[TorchSource]:
    with models.loaded(settings.model, settings.inputs) as model:
        yield TorchSource(model, settings)


class TorchSource:
    def __init__(self, model: Loaded, settings: ExportSettings) -> None:
        module, self.warnings = model.module.cpu(), model.warnings
        if settings.model.weights:
            checkpoint.load_weights(
                module, settings.model.weights, unpickle=settings.model.unpickle
            )
        module = module if model.part is None else model.part
        if any(getattr(part, "training", False) for part in module.modules()):
            self.warnings.append("the model was in training mode, and was put in eval mode")
        if isinstance(module, saved.Program):
            self.inputs = refine(module.inputs, settings.inputs)
        else:
            hints = {spec.name: spec for spec in model.hints}
            given = [
                complete(name, each, hints.get(name)) for name, each in settings.inputs.items()
            ]
            self.inputs = given or model.hints
        self.adapter = Adapter(module, [spec.name for spec in self.inputs], settings.outputs)
        self.target, self.profiles = resolve(settings.target), settings.profiles
        self.output_names: list[str] = []

    def run(self, inputs: Arrays) -> Arrays:
        try:
            with inference():
                outputs = self.adapter.named_outputs(*self._tensors(inputs))
        except TrtbuildError:
            raise
        except Exception as error:
            devices.refuse_named_device(self.adapter, self._tensors(inputs))
            raise RunFailed(usercode.describe(error)) from error
        for name in outputs.keys() & inputs.keys():
            raise RecipeError(f"`{name}` names both an input and an output", key=("outputs",))
        self.output_names = self.output_names or list(outputs)
        return {name: _to_numpy(tensor) for name, tensor in outputs.items()}

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        for name in ["torchscript"] if self.adapter.has_scripts else export.EXPORTERS:
            tensors = self._tensors(example)
            request = export.Request(
                self.adapter, inputs, tensors, self.output_names, self.profiles
            )
            yield f"the {name} exporter", partial(export.export, name, request, scratch)

    def fingerprint(self, examples: Sequence[Arrays]) -> str:
        return fingerprint(self.adapter, self.run, examples)

    def blockers(self, example: Arrays, moved: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        def watch(inputs: Arrays) -> escapes.Escapes:
            with suppress(Exception):  # what defeats this tracer too leaves the exporters' words
                return escapes.watch(self.adapter, self.inputs, self._tensors(inputs))
            return {}

        with logs.python_silenced():
            escaped = watch(example)
            others = ((name, watch(inputs)) for name, inputs in moved if escaped)
            found = [*escapes.on_data(escaped), *escapes.on_sizes(escaped, others)]
            with suppress(Exception):
                found += unsupported.blockers(self.adapter, self._tensors(example), self.target)
            return found or self._freezing_calls(example)

    def _freezing_calls(self, example: Arrays) -> list[Blocker]:
        """The calls into torch that need a number where they get a dynamic size."""
        inputs, sizes = (
            with_constants_fixed(self.inputs, self.profiles),
            export_sizes(self.profiles),
        )
        trace = decisions.trace(self.adapter, inputs, self._tensors(example), sizes)
        return [
            escapes.size_blocker(escapes.Site("argument", op, origin), [name])
            for name, (op, origin) in trace.froze.items()
        ]

    def first_mismatch(self, export: Export, inputs: Arrays) -> Blocker | None:
        from trtbuild.frontends.torch.explain.mismatch import first_mismatch

        return first_mismatch(self.adapter, self._tensors(inputs), export, inputs)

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
