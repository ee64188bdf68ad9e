"""Makes the torch module that a recipe names: the user's own, or one from a model library."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from trtbuild import reads, usercode
from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.recipe.model import Model
from trtbuild.records.graph import TensorSpec


@dataclass
class Loaded:
    module: Any
    hints: list[TensorSpec] = field(default_factory=list)
    """The inputs, where the library can tell them."""
    warnings: list[str] = field(default_factory=list)


@contextmanager
def loaded(model: Model) -> Iterator[Loaded]:
    with torch.random.fork_rng(devices=[]), _noting_safetensors():
        torch.manual_seed(0)  # a model with no weights is at least the same one every time
        if model.torch:
            with usercode.imported(model.torch, ("model", "torch")) as named:
                yield _from_user(named, model)
        elif model.huggingface:
            yield _from_huggingface(model.huggingface, model)
        else:
            yield _from_timm(model)


def _from_user(named: Any, model: Model) -> Loaded:
    key, module = ("model", "torch"), named
    if isinstance(named, torch.nn.Module):
        if model.args:
            raise RecipeError("an instance takes no `args`", key=("model", "args"))
    elif callable(named):
        with usercode.blaming_user("making the model", key):
            module = named(**model.args)
    if not isinstance(module, torch.nn.Module):
        raise RecipeError(f"this gives a {type(module).__name__}, not a torch.nn.Module", key=key)
    while isinstance(module, torch.nn.DataParallel) or hasattr(module, "_orig_mod"):
        module = module._orig_mod if hasattr(module, "_orig_mod") else module.module
    result = Loaded(module)
    if inspect.isclass(named) and not model.weights and any(True for _ in module.parameters()):
        result.warnings.append("the recipe has no `weights`, so they are those that __init__ set")
    return result


def _from_huggingface(name: str, model: Model) -> Loaded:
    import transformers

    if not logging.getLogger("trtbuild").isEnabledFor(logging.INFO):
        transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with usercode.blaming_user(f"loading {name}", ("model", "huggingface")):
        where = {k: v for k, v in model.args.items() if k in ("revision", "subfolder", "token")}
        trusts = model.args.get("trust_remote_code", False)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusts, **where)
        own = [each for each in config.architectures or () if hasattr(transformers, each)]
        class_name = model.class_ or [*own, "AutoModel"][0]
        if not hasattr(transformers, class_name):
            raise RecipeError(
                f"transformers has no class `{class_name}`",
                fix=suggest(class_name, dir(transformers)),
                key=("model", "class"),
            )
        module, info = getattr(transformers, class_name).from_pretrained(
            name, **{"dtype": torch.float32, **model.args}, output_loading_info=True
        )
        folder = Path(transformers.utils.cached_file(name, "config.json", **where)).parent
    for path in (folder, *folder.iterdir()):
        reads.note(path)
    module.config.use_cache = model.args.get("use_cache", False)
    result = Loaded(module, _huggingface_inputs(module))
    if info["missing_keys"] and not model.weights:
        missing = listed(sorted(info["missing_keys"]))
        result.warnings.append(f"{name} has no weights for {missing}, so those are random")
    return result


def _huggingface_inputs(module: Any) -> list[TensorSpec]:
    config, main = module.config, module.main_input_name
    if main == "input_ids" and hasattr(config, "vocab_size"):
        tokens: dict[str, Any] = {"dtype": "int64", "shape": ("batch", "sequence")}
        return [
            TensorSpec(name=main, range=(0, config.vocab_size), **tokens),
            TensorSpec(name="attention_mask", range=(0, 2), **tokens),
        ]
    if main == "pixel_values":
        size = getattr(config, "image_size", None)
        sizes = (size, size) if isinstance(size, int) else ("height", "width")
        shape = ("batch", getattr(config, "num_channels", 3), *sizes)
        return [TensorSpec(name=main, dtype="float32", shape=shape)]
    return []


def _from_timm(model: Model) -> Loaded:
    key = ("model", "timm")
    with usercode.blaming_user(f"loading {model.timm}", key):
        import timm

        module = timm.create_model(model.timm, **{"pretrained": not model.weights, **model.args})
    channels, height, width = module.pretrained_cfg["input_size"]
    shape = ("batch", model.args.get("in_chans", channels), height, width)
    return Loaded(module, [TensorSpec(name="x", dtype="float32", shape=shape)])


@contextmanager
def _noting_safetensors() -> Iterator[None]:
    """safetensors opens files in native code, where the cache cannot see them being read."""
    original = safetensors.torch.safe_open

    def noting(filename: Any, *args: Any, **kwargs: Any) -> Any:
        reads.note(filename)
        return original(filename, *args, **kwargs)

    with mock.patch.object(safetensors.torch, "safe_open", noting):
        yield
