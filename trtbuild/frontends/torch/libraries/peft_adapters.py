"""Merges a PEFT adapter or a diffusers LoRA file into a transformers or diffusers model.

The libraries only warn when an adapter does not fit its model. No accuracy check would notice,
since the merged model is the reference. So here every tensor of the adapter must match a layer.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trtbuild import logs
from trtbuild.errors import RecipeError, listed, require
from trtbuild.frontends.checkpoints import ADAPTER_CONFIG, LORA_FILE, find_file
from trtbuild.recipe.schema.model import PeftAdapter
from trtbuild.tracking import file_reads, usercode

_KEY = ("model", "adapter")
_HEADS = ("classifier", "classifier.out_proj", "classification_head.out_proj", "score")
_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass
class PeftFiles:
    """Represents an adapter as PEFT saves it: `adapter_config.json`, and a file of weights."""

    adapter: PeftAdapter
    folder: Path

    @staticmethod
    def find(adapter: PeftAdapter) -> PeftFiles:
        require("peft", "peft")
        names = ("adapter_model.safetensors", "adapter_model.bin")
        config = find_file(adapter.name, ADAPTER_CONFIG, adapter.args)
        weights = next(
            filter(None, (find_file(adapter.name, n, adapter.args) for n in names)), None
        )
        if not config or not weights:
            raise _not_found(adapter, names[0] if config else ADAPTER_CONFIG)
        file_reads.note(config)
        file_reads.note(weights)
        return PeftFiles(adapter, config.parent)

    @property
    def class_name(self) -> str | None:
        """The transformers class that the adapter was trained on, if its config tells."""
        config = json.loads((self.folder / ADAPTER_CONFIG).read_bytes())
        saved = (config.get("auto_mapping") or {}).get("base_model_class")
        return _TASK_CLASSES.get(config.get("task_type"), saved)

    @property
    def labels(self) -> int | None:
        """The number of classes of the classifier that was saved with the adapter, if any."""
        return self._rows(_HEADS)

    def merged_into(self, module: Any) -> Any:
        import peft

        with logs.python_silenced(), usercode.blaming_user("merging the adapter", _KEY, _fix):
            config = peft.PeftConfig.from_pretrained(str(self.folder))
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise RecipeError(
                    f"{self.adapter.name} is an adapter with a {type(config).__name__}, which adds "
                    "tokens and so cannot be merged into the weights",
                    fix="return the PeftModel from a function, and name that under `model.torch`",
                    key=_KEY,
                )
            self._fit_vocabulary(module)
            tuned = peft.PeftModel.from_pretrained(module, str(self.folder), torch_device="cpu")
            # Only this second call says which tensors did not fit.
            result = tuned.load_adapter(str(self.folder), "default", torch_device="cpu")
            if unfit := [*result.unexpected_keys, *result.missing_keys]:
                raise _does_not_fit(self.adapter, module, f"{listed(unfit, 3)} have no counterpart")
            _ready_to_merge(tuned, self.adapter.scale)
            return tuned.merge_and_unload(safe_merge=True)

    @cached_property
    def _shapes(self) -> dict[str, Any]:
        from peft import load_peft_weights

        weights = load_peft_weights(str(self.folder), device="cpu")
        return {name.removeprefix("base_model.model."): t.shape for name, t in weights.items()}

    def _rows(self, layers: Collection[str]) -> int | None:
        """Return the weight's row count for the first of `layers` that the adapter saves whole."""
        names = (f"{layer}.{end}" for layer in layers for end in ("weight", "base_layer.weight"))
        return next((self._shapes[name][0] for name in names if name in self._shapes), None)

    def _fit_vocabulary(self, module: Any) -> None:
        """Resize the model's embeddings, if the adapter was trained with added tokens."""
        tables = [n for n, each in module.named_modules() if isinstance(each, torch.nn.Embedding)]
        if self._rows(tables) and hasattr(module, "resize_token_embeddings"):
            tokens = module.get_input_embeddings()
            rows = self._rows([name for name in tables if module.get_submodule(name) is tokens])
            if rows and rows != tokens.num_embeddings:
                module.resize_token_embeddings(rows, mean_resizing=False)


def merged_into_diffusers(module: Any, adapter: PeftAdapter, warnings: list[str]) -> Any:
    """Merge an adapter in PEFT's format, or a LoRA that `load_lora_weights` takes."""
    require("peft", "peft")
    if find_file(adapter.name, ADAPTER_CONFIG, adapter.args):
        return PeftFiles.find(adapter).merged_into(module)
    name = adapter.args.get("weight_name", LORA_FILE)
    is_file = Path(adapter.name).is_file()
    if not (file := Path(adapter.name) if is_file else find_file(adapter.name, name, adapter.args)):
        raise _not_found(adapter, name)
    with logs.python_silenced(), usercode.blaming_user("merging the adapter", _KEY, _fix):
        state, options = _read_lora(file, module)
        prefix = next(
            (p for p in ("unet", "transformer") if any(n.startswith(f"{p}.") for n in state)), None
        )
        own = [name for name in state if prefix is None or name.startswith(f"{prefix}.")]
        module.load_lora_adapter(state, prefix=prefix, **options)
        loaded = [name for name, _ in module.named_parameters() if ".lora_" in name]
        if not loaded or len(loaded) != len(own):
            raise _does_not_fit(adapter, module, f"{len(loaded)} of its {len(own)} tensors fit")
        _ready_to_merge(module, adapter.scale)
        module.fuse_lora(safe_fusing=True)
        module.unload_lora()
    if others := sorted({name.partition(".")[0] for name in state.keys() - own}):
        warnings.append(f"the adapter also changes {listed(others)}, which this plan does not hold")
    return module


def _read_lora(file: Path, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a LoRA's tensors under diffusers' names, and the options that give their scales."""
    with safetensors.torch.safe_open(file, "pt") as opened:
        state = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        settings = (opened.metadata() or {}).get("lora_adapter_metadata")
    if any(name.startswith("lora_unet_") for name in state) and hasattr(module, "down_blocks"):
        from diffusers.loaders import StableDiffusionXLLoraLoaderMixin as Kohya

        state, alphas = Kohya.lora_state_dict(state, unet_config=module.config)
        return state, {"network_alphas": alphas}
    return state, {"metadata": json.loads(settings)} if settings else {}


def _ready_to_merge(module: Any, scale: float) -> None:
    """Apply the adapter's `scale`, and untie each weight that the merge will change.

    Otherwise an adapter on the embeddings would also change the output layer that shares them.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    users = Counter(each for part in module.modules() for each in part.parameters(recurse=False))
    for layer in (each for each in module.modules() if isinstance(each, BaseTunerLayer)):
        base = layer.get_base_layer()
        if users[getattr(base, "weight", None)] > 1:
            base.weight = torch.nn.Parameter(base.weight.detach().clone())
        if scale == 1:
            continue
        if not hasattr(layer, "scale_layer"):
            raise RecipeError(
                f"this kind of adapter has no strength to scale, so `scale: {scale}` cannot be "
                "applied",
                fix="remove `scale`",
                key=(*_KEY, "scale"),
            )
        layer.scale_layer(scale)


def _fix(_: object = None) -> str:
    return "name the base model, and the `class` or `subfolder`, that the adapter was trained on"


def _does_not_fit(adapter: PeftAdapter, module: Any, detail: str) -> RecipeError:
    what = f"the adapter {adapter.name} does not fit {type(module).__name__}: {detail}"
    return RecipeError(what, fix=_fix(), key=_KEY)


def _not_found(adapter: PeftAdapter, file: str) -> RecipeError:
    return RecipeError(
        f"{file} was not found for the adapter {adapter.name}",
        fix="check the path or the hub name, and that the hub can be reached. For files in a "
        "subfolder, write `adapter: {name: NAME, args: {subfolder: FOLDER}}`; for a "
        "diffusers LoRA, put `weight_name: FILE` in those `args`",
        key=_KEY,
    )
