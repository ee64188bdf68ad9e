"""Guesses a model's inputs and size ranges for `trtbuild init`, by calling it on trial inputs."""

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
from trtbuild.frontends.torch.calling.arguments import VARIADIC, find_method, parameters
from trtbuild.frontends.torch.calling.arrays import to_torch
from trtbuild.frontends.torch.loading import saved_models
from trtbuild.frontends.torch.loading.load import load_model
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.profiles.kinds import with_kinds
from trtbuild.records.graph import TensorSpec

_SIDES = (224, 256, 32, 28, 64, 96, 128, 299, 384, 512, 640)
_USUAL = {"batch": [4], "height": _SIDES, "width": _SIDES, "samples": [16000], "depth": [16, 8]}
_WITHOUT_LAYERS = (("batch", "length"), ("batch", 3, "height", "width"))
_LENGTHS = (128, 64, 32, 16, 256, 1024)
_SHRINKING, _GROWING = (8, 4, 2), (4, 2)
_MOST_CALLS = 200
_SPATIAL_STEP = 32  # Most convolutional networks halve an image five times.
Sizes = dict[str, int]


def guess(settings: SourceSettings) -> tuple[dict[str, Any], dict[str, Any], list[TensorSpec]]:
    """Guess a torch model's inputs and their size ranges, by calling it until a guess runs.

    Returns the recipe's `inputs` section, one profile, and the specs of all the inputs. The
    `inputs` section is empty if the model's library, such as timm, already defines the inputs.
    """
    with load_model(settings) as model:
        module, method = model.module_to_build, settings.model.method
        known = module.inputs if isinstance(module, saved_models.SavedProgram) else model.hints
        choices = [known] if known else itertools.product(*_candidate_specs(module, method))
        calls = ((inputs, sizes) for inputs in choices for sizes in _usual_sizes(inputs))
        for inputs, sizes in itertools.islice(calls, _MOST_CALLS):
            if (runs := _make_trial(model, inputs, method))(sizes):
                profile = {name: _span(name, sizes, runs) for name in sizes}
                specs = {spec.name: spec for spec in inputs}
                more = {
                    each.example.name: each.spec_for(specs[each.main])
                    for each in model.companions
                    if each.main in specs
                }
                described = {} if known else dict(map(_recipe_entry, inputs))
                return described, profile, list((specs | more).values())
    raise RecipeError(
        "the model failed on every input shape that was guessed for its arguments: "
        f"{listed(parameters(find_method(module, method)))}",
        fix="write the recipe by hand, with each input's shape:\n"
        "inputs:\n  x: {shape: [batch, 3, 224, 224]}\nprofiles:\n  - batch: [1, 4, 8]",
    )


def _candidate_specs(module: Any, method: str | None) -> Iterator[list[TensorSpec]]:
    """Yield a list of up to four guessed input specs for each required argument of forward().

    The guesses come from the model's layers: a Conv2d suggests an image, for example.
    """
    for name in _required_arguments(find_method(module, method)):
        forms = [form for layer in module.modules() for form in _layer_inputs(layer)]
        forms = forms or [{"shape": shape} for shape in _WITHOUT_LAYERS]
        if "mask" in name:
            forms = [{"shape": ("batch", "sequence"), "dtype": each} for each in ("bool", "int64")]
        specs = (TensorSpec(name=name, **{"dtype": "float32", **form}) for form in forms)
        yield list({str(spec): spec for spec in specs}.values())[:4]


def _required_arguments(method: Any) -> list[str]:
    """Return the arguments that have no default. If there are none, `*args` counts as one."""
    known = parameters(method).values()
    named = [p.name for p in known if p.default is p.empty and p.kind not in VARIADIC]
    return named or [p.name for p in known if p.kind is p.VAR_POSITIONAL]


def _layer_inputs(layer: Any) -> Iterator[dict[str, Any]]:
    """Yield the input shapes and dtypes that a standard torch layer accepts."""
    if isinstance(layer, nn.Embedding):
        yield {"shape": ("batch", "sequence"), "dtype": "int64", "range": (0, layer.num_embeddings)}
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        count = len(layer.kernel_size)
        axes = ("depth", "height", "width")[-count:] if count > 1 else ("length",)
        yield {"shape": ("batch", layer.in_channels, *axes)}
    elif isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        width = layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim
        leading = ("batch", "sequence") if layer.batch_first else ("sequence", "batch")
        yield {"shape": (*leading, width)}
    elif isinstance(layer, nn.Linear):
        yield {"shape": ("batch", layer.in_features)}
        yield {"shape": ("batch", "sequence", layer.in_features)}


def _usual_sizes(inputs: Sequence[TensorSpec]) -> Iterator[Sizes]:
    names = dict.fromkeys(name for spec in inputs for name in spec.dimensions)
    candidates = {name: _USUAL.get(name, _LENGTHS) for name in names}
    for attempt in range(max(map(len, candidates.values()), default=1)):
        yield {name: sizes[attempt % len(sizes)] for name, sizes in candidates.items()}


def _make_trial(
    model: LoadedModel, inputs: Sequence[TensorSpec], method: str | None
) -> Callable[[Sizes], bool]:
    """Return a function that tells whether the model runs on these inputs at given sizes."""
    call = Invocation([spec.name for spec in inputs], method=method, convert=model.convert)
    adapter = Adapter(model.module_to_build, call)
    adapter.redirects_to_cpu = True

    def runs(sizes: Sizes) -> bool:
        if model.longest_sequence and sizes.get("sequence", 0) > model.longest_sequence:
            return False
        arrays = generate(with_kinds(inputs, {}), sizes | {"batch": 2}, seed=0)
        try:
            with adapter.in_initial_state(), logs.python_silenced(), torch.random.fork_rng([]):
                adapter.named_outputs(*map(to_torch, arrays.values()))
        except Exception:  # A model can reject its inputs with any kind of error.
            return False
        return True

    return runs


def _span(name: str, sizes: Sizes, runs: Callable[[Sizes], bool]) -> Any:
    """Choose min, opt and max for the dimension `name`, by trying smaller and larger sizes.

    `sizes` is a shape that is known to work, and `runs` tests another. The result is written as in
    a recipe's profile.
    """
    if name == "batch":
        return [1, 4, 8]
    usual, is_side = sizes[name], name in ("height", "width")
    step = _SPATIAL_STEP if is_side else 1

    def first_running(candidates: Iterator[int]) -> int:
        on_steps = (each for each in candidates if each > 0 and (each - usual) % step == 0)
        return next((each for each in on_steps if runs(sizes | {name: each})), usual)

    low = first_running(usual - (usual - usual // by) // step * step for by in _SHRINKING)
    growth = _GROWING[1:] if is_side else _GROWING
    high = first_running(usual * by for by in growth)
    if low == high:
        return usual
    return {"min": low, "opt": usual, "max": high, "step": step} if is_side else [low, usual, high]


def _recipe_entry(spec: TensorSpec) -> tuple[str, dict[str, Any]]:
    keys = spec.model_dump(mode="json", include={"shape", "dtype", "range"}, exclude_none=True)
    if spec.range:
        keys["range"] = list(map(int, spec.range))
    return spec.name, {key: value for key, value in keys.items() if value != "float32"}
