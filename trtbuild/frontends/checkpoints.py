"""Recognizes a checkpoint that is not one whole model: a PEFT adapter, or a diffusers pipeline.

This module does not import torch, so a fully cached build stays fast.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.errors import RecipeError, first_line, listed, suggest
from trtbuild.recipe.schema.model import Model, PeftAdapter

ADAPTER_CONFIG, PIPELINE_INDEX = "adapter_config.json", "model_index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
_LOCATION_ARGS = ("revision", "subfolder")
_DOWNLOAD_ARGS = (*_LOCATION_ARGS, "token", "cache_dir", "local_files_only")
_NOT_MODELS = re.compile("Scheduler|Tokenizer|Processor|FeatureExtractor|Guidance")


def find_file(name: str, file: str, args: Mapping[str, Any]) -> Path | None:
    """Return the path of `file` in the local or hub checkpoint `name`, or None if not found."""
    if Path(name).is_absolute() or Path(name).is_dir():
        path = Path(name, args.get("subfolder") or "", file)
        return path if path.is_file() else None
    from huggingface_hub import hf_hub_download

    options: dict[str, Any] = {
        key: str(value) if key == "revision" else value
        for key, value in args.items()
        if key in _DOWNLOAD_ARGS
    }
    with suppress(Exception):  # The hub client and its HTTP library share no error type.
        return Path(str(hf_hub_download(name, file, **options)))
    return None


def read_json(path: Path, model: Model) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise RecipeError(
            f"{path} is not a JSON object: {first_line(error)}",
            fix="download or save the checkpoint again",
            key=("model", model.source),
        ) from error


def with_base(model: Model) -> Model:
    """If `model` names only a PEFT adapter, rewrite it as the base model plus an `adapter` key."""
    if "adapter" not in model.library.allowed_keys or model.adapter:
        return model
    if find_file(model.name, "config.json", model.args):
        return model
    if not (config := find_file(model.name, ADAPTER_CONFIG, model.args)):
        return model
    written = str(read_json(config, model).get("base_model_name_or_path") or "")
    folders = (each / written for each in (config.parent.parent, Path.cwd()) if written)
    local = next((each for each in folders if (each / "config.json").is_file()), None)
    if not local and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", written):
        base = f"its base model {written} is not here" if written else "names no base model"
        raise _needs_base(model, f"is an adapter, and {base}")
    adapter = PeftAdapter(
        name=model.name, args={k: v for k, v in model.args.items() if k in _DOWNLOAD_ARGS}
    )
    args = {key: value for key, value in model.args.items() if key not in _LOCATION_ARGS}
    if revision := read_json(config, model).get("revision"):
        args["revision"] = revision
    changes = {model.source: str(local or written), "adapter": adapter, "args": args}
    return model.model_copy(update=changes)


def pipeline_parts(model: Model, name: str) -> dict[str, str]:
    """Map each model of a diffusers pipeline to the recipe's `model` line that builds it.

    `name` is how those lines write the checkpoint. The result is empty if it is no pipeline.
    """
    args = {key: value for key, value in model.args.items() if key != "subfolder"}
    index = find_file(model.name, PIPELINE_INDEX, args)
    lines = {}
    for part, entry in (read_json(index, model) if index else {}).items():
        library, kind = entry if isinstance(entry, list) and len(entry) == 2 else (None, None)
        if library in ("diffusers", "transformers") and not _NOT_MODELS.search(str(kind)):
            source = "diffusers" if library == "diffusers" else "huggingface"
            method = ", method: decode" if str(kind).startswith(("Autoencoder", "VQ")) else ""
            lines[part] = f"model: {{{source}: {name}, args: {{subfolder: {part}}}{method}}}"
    return lines


def require_one_model(model: Model) -> None:
    """Raise RecipeError if the checkpoint is a whole pipeline or a bare LoRA, and not a model."""
    if find_file(model.name, "config.json", model.args):
        return
    parts, chosen = pipeline_parts(model, model.name), model.args.get("subfolder")
    if parts and not chosen:
        raise RecipeError(
            f"{model.name} is a pipeline of several models, but a recipe builds only one of them: "
            f"{listed(parts, 20)}",
            fix="\n".join(["pick one with `subfolder`:", *parts.values()]),
            key=("model", model.source),
        )
    if parts and chosen not in parts:
        raise RecipeError(
            f"the pipeline {model.name} has no model `{chosen}`",
            fix=suggest(str(chosen), parts),
            key=("model", "args", "subfolder"),
        )
    if find_file(model.name, LORA_FILE, model.args):
        raise _needs_base(model, "is a LoRA, which does not say what model it is for")


def _needs_base(model: Model, problem: str) -> RecipeError:
    part = ", args: {subfolder: unet}" if model.diffusers else ""
    return RecipeError(
        f"{model.name} {problem}",
        fix=f"name both the base model and the adapter: `model: {{{model.source}: BASE{part}, "
        f"adapter: {model.name}}}`",
        key=("model", model.source),
    )
