"""Loads a transformers checkpoint, and infers its inputs from its config and its processors."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from trtbuild.errors import RecipeError, suggest
from trtbuild.frontends import checkpoints
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.calling.arguments import find_method
from trtbuild.frontends.torch.libraries import hub
from trtbuild.frontends.torch.libraries.companion_inputs import ProcessorLoader, add_companions
from trtbuild.frontends.torch.libraries.peft_adapters import PeftFiles
from trtbuild.frontends.torch.libraries.usual_inputs import usual_inputs
from trtbuild.frontends.torch.loading import missing_weights
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.records.labels import NAMES
from trtbuild.tracking import usercode


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    model = checkpoints.with_base(settings.model)
    name = model.name
    checkpoints.require_one_model(model)
    adapter = PeftFiles.find(model.adapter) if model.adapter else None
    hub.silence(transformers)
    with usercode.blaming_user(f"loading {name}", ("model", "huggingface")):
        download_args = {"trust_remote_code": False} | model.checkpoint_args
        config = transformers.AutoConfig.from_pretrained(name, **download_args)
        defaults = {"dtype": torch.float32, "weights_only": not model.unpickle}
        class_name = model.class_
        if adapter and not class_name and hasattr(transformers, adapter.class_name or ""):
            class_name = adapter.class_name
        if adapter and adapter.labels not in (None, config.num_labels):
            defaults |= {"num_labels": adapter.labels, "ignore_mismatched_sizes": True}
        module, info = _class(class_name, config).from_pretrained(
            name, **defaults | model.args, output_loading_info=True
        )
        folder = hub.note_files(name, model)
    unfilled = missing_weights.of_loading_info(module, info).values()
    module = adapter.merged_into(module) if adapter else module
    loaded = LoadedModel(module.eval(), missing=missing_weights.among(module, unfilled))
    if re.search("Classification|Detection|Segmentation", type(module).__name__):
        loaded.metadata[NAMES] = str(module.config.id2label)
    if (folder / "modules.json").exists() and module.base_model is module:
        loaded.warnings.append(
            "this gives a hidden state for each token; for the sentence embedding, write "
            f"`model: {{sentence_transformers: {name}}}`"
        )
    if model.args.get("use_cache") and not settings.kv_cache:
        loaded.warnings.append("`use_cache` is ignored; for a plan with a cache, add `kv_cache`")
    for part in module.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.use_cache = False
    decodes = any(each.startswith("decoder_") for each in settings.inputs)
    if _needs_decoder_inputs(module) and not decodes and not model.method:
        warning = (
            "the recipe has no `kv_cache` or `decoder_input_ids`, so only the encoder is built"
        )
        if not settings.kv_cache:
            loaded.warnings.append(warning)
        loaded.part = module.get_encoder()
    method = find_method(loaded.part or module, model.method)
    config = (loaded.part or module).config
    loaded.hints, loaded.optional = usual_inputs(method, config, settings.dimensions)
    # With `preprocess`, the plan does the image processor's work, and a batch needs no padding.
    given = {*settings.inputs, *(spec.name for spec in loaded.hints)} - settings.preprocess.keys()
    processors = ProcessorLoader(name, folder, download_args)
    if adapter and (adapter.folder / checkpoints.TOKENIZER_CONFIG).is_file():
        processors = ProcessorLoader(
            str(adapter.folder),
            adapter.folder,
            {"trust_remote_code": download_args["trust_remote_code"]},
        )
    add_companions(loaded, processors, method, given)
    yield loaded


def _class(name: str | None, config: Any) -> Any:
    """Return the transformers class called `name`, or by default the checkpoint's architecture."""
    architectures = [each for each in config.architectures or () if hasattr(transformers, each)]
    name = name or [*architectures, "AutoModel"][0]
    if hasattr(transformers, name):
        return getattr(transformers, name)
    if name.lower() == f"{config.model_type}encoder" and config.is_encoder_decoder:
        return transformers.AutoModel  # An encoder class cannot load the full checkpoint.
    raise RecipeError(
        f"transformers has no class `{name}`",
        fix=suggest(name, dir(transformers)),
        key=("model", "class"),
    )


def _needs_decoder_inputs(module: Any) -> bool:
    """Return whether the caller must pass `decoder_input_ids`.

    A classifier on top of an encoder-decoder model creates them itself.
    """
    takes_them = "decoder_input_ids" in inspect.signature(module.forward).parameters
    return takes_them and (module.can_generate() or module.base_model is module)
