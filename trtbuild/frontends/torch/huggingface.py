"""A Hugging Face checkpoint as a module, with the inputs that its configuration implies."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers

from trtbuild import logs
from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.torch.adapter import Loaded
from trtbuild.recipe import reads, usercode
from trtbuild.recipe.model import Model
from trtbuild.records.graph import TensorSpec

_WHERE = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


def load(name: str, model: Model, inputs: Collection[str]) -> Loaded:
    if not logs.is_wanted():
        transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with usercode.blaming_user(f"loading {name}", ("model", "huggingface")):
        where = {key: value for key, value in model.args.items() if key in _WHERE}
        trusts = model.args.get("trust_remote_code", False)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusts, **where)
        defaults = {"dtype": torch.float32, "weights_only": not model.unpickle}
        module, info = _class(model.class_, config).from_pretrained(
            name, **defaults | model.args, output_loading_info=True
        )
        folder = Path(transformers.utils.cached_file(name, "config.json", **where)).parent
    for path in (folder, *folder.iterdir()):
        reads.note(path)
    warnings = []
    if info["missing_keys"] and not model.weights:
        missing = listed(sorted(info["missing_keys"]))
        warnings.append(f"{name} has no weights for {missing}, so those are random")
    for part in module.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.use_cache = model.args.get("use_cache", False)
    if _needs_decoder_inputs(module) and not any(n.startswith("decoder_") for n in inputs):
        warnings.append("the recipe has no `decoder_input_ids`, so only the encoder is built")
        encoder = module.get_encoder()
        return Loaded(module, _inputs(encoder), warnings, part=encoder)
    return Loaded(module, _inputs(module), warnings)


def _class(name: str | None, config: Any) -> Any:
    own = [each for each in config.architectures or () if hasattr(transformers, each)]
    name = name or [*own, "AutoModel"][0]
    if hasattr(transformers, name):
        return getattr(transformers, name)
    if name.lower() == f"{config.model_type}encoder" and config.is_encoder_decoder:
        return transformers.AutoModel  # such a class loads no whole checkpoint by itself
    raise RecipeError(
        f"transformers has no class `{name}`",
        fix=suggest(name, dir(transformers)),
        key=("model", "class"),
    )


def _needs_decoder_inputs(module: Any) -> bool:
    """A classifier on such a model makes them itself."""
    takes_them = "decoder_input_ids" in inspect.signature(module.forward).parameters
    return takes_them and (module.can_generate() or module.base_model is module)


def _inputs(module: Any) -> list[TensorSpec]:
    config, takes = module.config, inspect.signature(module.forward).parameters
    main = next(iter(takes))
    if main == "input_ids" and hasattr(config, "vocab_size"):
        tokens: dict[str, Any] = {"dtype": "int64", "shape": ("batch", "sequence")}
        specs = [
            TensorSpec(name=main, range=(0, config.vocab_size), **tokens),
            TensorSpec(name="attention_mask", range=(0, 2), **tokens),
        ]
        return [spec for spec in specs if spec.name in takes]
    shape: tuple[int | str, ...]
    if main == "pixel_values":
        size = getattr(config, "image_size", None)
        sizes = (size, size) if isinstance(size, int) else ("height", "width")
        shape = ("batch", getattr(config, "num_channels", 3), *sizes)
    elif main == "input_values":
        shape = ("batch", "samples")
    elif main == "input_features" and config.model_type == "whisper":
        shape = ("batch", config.num_mel_bins, 2 * config.max_source_positions)
    else:
        return []
    return [TensorSpec(name=main, dtype="float32", shape=shape)]
