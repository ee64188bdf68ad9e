"""The inputs and the sizes of a model that has no recipe yet, found by calling it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from trtbuild import logs
from trtbuild.data.generated import generate
from trtbuild.errors import RecipeError, listed
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.calling.adapter import Adapter, Invocation
from trtbuild.frontends.torch.calling.arguments import parameters
from trtbuild.frontends.torch.calling.arrays import to_torch
from trtbuild.frontends.torch.loading import saved_models
from trtbuild.frontends.torch.loading.load import load_model
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.profiles.kinds import with_kinds
from trtbuild.records.graph import TensorSpec

_SIDES = (224, 256, 32, 28, 64, 96, 128, 299, 384, 512, 640)
_USUAL = {"batch": [4], "height": _SIDES, "width": _SIDES, "samples": [16000], "depth": [16, 8]}
_LENGTHS = (128, 64, 32, 16, 256, 1024)
_SHRINKING, _GROWING = (8, 4, 2), (4, 2)
_MOST_CALLS = 200
_SPATIAL_STEP = 32  # most convolutional networks halve an image five times
Sizes = dict[str, int]


def guess(settings: SourceSettings) -> tuple[dict[str, Any], dict[str, Any], list[TensorSpec]]:
    """A recipe's `inputs`, where the model's library does not know them; a profile; all inputs."""
    with load_model(settings) as model:
        module = model.module_to_build
        known = module.inputs if isinstance(module, saved_models.SavedProgram) else model.hints
        choices = [known] if known else itertools.product(*_forms(module))
        calls = ((inputs, sizes) for inputs in choices for sizes in _usual_sizes(inputs))
        for inputs, sizes in itertools.islice(calls, _MOST_CALLS):
            if (runs := _trial(model, inputs))(sizes):
                profile = {name: _span(name, sizes, runs) for name in sizes}
                specs = {spec.name: spec for spec in inputs}
                more = {
                    each.example.name: each.beside(specs[each.main])
                    for each in model.companions
                    if each.main in specs
                }
                described = {} if known else dict(map(_described, inputs))
                return described, profile, list((specs | more).values())
    raise RecipeError(
        f"no usual input fits the model, which takes {listed(parameters(module.forward))}",
        fix="write the recipe by hand, with each input's shape:\n"
        "inputs:\n  x: {shape: [batch, 3, 224, 224]}\nprofiles:\n  - batch: [1, 4, 8]",
    )


def _forms(module: Any) -> Iterator[list[TensorSpec]]:
    """For each argument that it needs, what the model's layers could take, in their order."""
    for name, parameter in parameters(module.forward).items():
        if parameter.default is not parameter.empty:
            continue
        forms = [form for layer in module.modules() for form in _taken_by(layer)]
        if "mask" in name:
            forms = [{"shape": ("batch", "sequence"), "dtype": each} for each in ("bool", "int64")]
        specs = (TensorSpec(name=name, **{"dtype": "float32", **form}) for form in forms)
        yield list({str(spec): spec for spec in specs}.values())[:4]


def _taken_by(layer: Any) -> Iterator[dict[str, Any]]:
    if isinstance(layer, nn.Embedding):
        yield {"shape": ("batch", "sequence"), "dtype": "int64", "range": (0, layer.num_embeddings)}
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        count = len(layer.kernel_size)
        axes = ("depth", "height", "width")[-count:] if count > 1 else ("length",)
        yield {"shape": ("batch", layer.in_channels, *axes)}
    elif isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        width = layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim
        yield {"shape": (*("batch", "sequence")[:: 1 if layer.batch_first else -1], width)}
    elif isinstance(layer, nn.Linear):
        yield {"shape": ("batch", layer.in_features)}
        yield {"shape": ("batch", "sequence", layer.in_features)}


def _usual_sizes(inputs: Sequence[TensorSpec]) -> Iterator[Sizes]:
    names = dict.fromkeys(name for spec in inputs for name in spec.dimensions)
    ladders = {name: _USUAL.get(name, _LENGTHS) for name in names}
    for rung in range(max(map(len, ladders.values()), default=1)):
        yield {name: ladder[rung % len(ladder)] for name, ladder in ladders.items()}


def _trial(model: LoadedModel, inputs: Sequence[TensorSpec]) -> Callable[[Sizes], bool]:
    call = Invocation([spec.name for spec in inputs], convert=model.convert)
    adapter = Adapter(model.module_to_build, call)
    adapter.redirects_to_cpu = True

    def runs(sizes: Sizes) -> bool:
        if model.longest_sequence and sizes.get("sequence", 0) > model.longest_sequence:
            return False
        arrays = generate(with_kinds(inputs, {}), sizes | {"batch": 2}, seed=0)
        try:
            with adapter.in_initial_state(), logs.python_silenced(), torch.random.fork_rng([]):
                adapter.named_outputs(*map(to_torch, arrays.values()))
        except Exception:  # a model refuses its inputs with any kind of error
            return False
        return True

    return runs


def _span(name: str, sizes: Sizes, runs: Callable[[Sizes], bool]) -> Any:
    """The widest range around the usual size, of those tried, that the model takes."""
    if name == "batch":
        return [1, 4, 8]
    usual, is_side = sizes[name], name in ("height", "width")
    step = _SPATIAL_STEP if is_side else 1

    def first_running(candidates: Iterator[int]) -> int:
        on_steps = (each for each in candidates if each > 0 and (each - usual) % step == 0)
        return next((each for each in on_steps if runs(sizes | {name: each})), usual)

    low = first_running(usual - (usual - usual // by) // step * step for by in _SHRINKING)
    high = first_running(usual * by for by in _GROWING[is_side:])
    if low == high:
        return usual
    return {"min": low, "opt": usual, "max": high, "step": step} if is_side else [low, usual, high]


def _described(spec: TensorSpec) -> tuple[str, dict[str, Any]]:
    keys = spec.model_dump(mode="json", include={"shape", "dtype", "range"}, exclude_none=True)
    if spec.range:
        keys["range"] = list(map(int, spec.range))
    return spec.name, {key: value for key, value in keys.items() if value != "float32"}
