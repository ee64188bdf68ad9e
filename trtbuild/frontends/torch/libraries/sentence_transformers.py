"""Loads a sentence-transformers checkpoint, with its pooling, dense layers and normalization."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.util.misc import ORIGINAL_TRANSFORMER_MODELS

from trtbuild.errors import ModelError, RecipeError, listed
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.libraries import companion_inputs, hub
from trtbuild.frontends.torch.libraries.usual_inputs import usual_inputs
from trtbuild.frontends.torch.loading import missing_weights
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.recipe.schema.model import Model
from trtbuild.records.graph import TensorSpec
from trtbuild.records.hub import HubLocation
from trtbuild.tracking import file_reads, usercode

_KEY = ("model", "sentence_transformers")
_PROMPT_LENGTH = "prompt_length"
# `encode` sorts texts by length, so the longest comes first to keep the order.
_TEXTS = ["The ferry leaves at nine, and the cat sat on a red mat.", "A dog ran."]
_TRIAL_PROMPT = "Represent the sentence: "


class Embedder(torch.nn.Module):
    """Computes the sentence embedding from tokens, as `encode` does after tokenizing."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model[0].auto_model.config
        self.default_prompt_length = 0
        self.fixed_features: dict[str, Any] = {}

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any,
        token_type_ids: Any = None,
        prompt_length: Any = None,
    ) -> Any:
        features = self.fixed_features | {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        for layer in self.model:
            if _skips_the_prompt(layer):  # The layer's code for this branches on data.
                skipped = self.default_prompt_length if prompt_length is None else prompt_length
                features["attention_mask"] = _without_prompt(attention_mask, skipped)
            features = layer(features)
        embedding = features["sentence_embedding"]
        return {"sentence_embedding": embedding[:, : self.model.truncate_dim]}


def hub_location(model: Model) -> HubLocation:
    return hub.location(model, _full_name(model.name))


def _full_name(name: str) -> str:
    """Prefix a short model name, such as `all-MiniLM-L6-v2`, with `sentence-transformers/`."""
    is_full = "/" in name or Path(name).is_dir() or name.lower() in ORIGINAL_TRANSFORMER_MODELS
    return name if is_full else f"sentence-transformers/{name}"


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    model, name = settings.model, _full_name(settings.model.name)
    hub.silence(transformers)
    with (
        usercode.blaming_user(f"loading {name}", _KEY),
        missing_weights.left_out_by_from_pretrained(transformers.PreTrainedModel) as missing,
    ):
        weights = {"dtype": torch.float32, "weights_only": not model.unpickle}
        weights |= model.args.get("model_kwargs") or {}
        encoder = SentenceTransformer(
            name, **{"device": "cpu"} | model.args | {"model_kwargs": weights}
        )
        for path in hub.note_files(name, model).glob("*/*"):
            file_reads.note(path)
    if not hasattr(encoder[0], "auto_model"):
        raise RecipeError(
            f"the first layer of {name} is a {type(encoder[0]).__name__}, and only a Transformer "
            "is supported",
            fix="wrap the model in a torch module of your own, and point `model.torch` at it",
            key=_KEY,
        )
    embedder = Embedder(encoder).eval()
    embedder.config.use_cache = False
    loaded = LoadedModel(encoder, part=embedder, longest_sequence=encoder.max_seq_length)
    loaded.missing = missing_weights.among(encoder, missing)
    loaded.hints, loaded.optional = usual_inputs(embedder, embedder.config, ())
    with usercode.blaming_user(f"encoding with {name}", _KEY):
        features = _check_against_encode(embedder)
        if any(map(_skips_the_prompt, encoder)):
            loaded.optional.append(_prompt_length_input())
            if _PROMPT_LENGTH not in settings.inputs:
                embedder.default_prompt_length = _fixed_prompt_length(encoder, settings)
    prompt = encoder.prompts.get(encoder.default_prompt_name) or ""
    if prompt:
        loaded.metadata["prompt"] = prompt
    plain = encoder.tokenizer(
        [_TRIAL_PROMPT + text for text in _TEXTS], padding=True, truncation=True
    )
    if prompt or plain["input_ids"] != features["input_ids"].tolist():
        added = f"the prompt {prompt!r}" if prompt else "a template"
        loaded.warnings.append(
            f"`encode` adds {added} to each text before it tokenizes, and the plan takes those "
            f"tokens: make them with `model.preprocess(texts, prompt={prompt or None!r})`"
        )
    has_pairs = getattr(embedder.config, "type_vocab_size", 0) != 1
    batch = companion_inputs.tokenized(encoder.tokenizer, has_pairs)
    companion_inputs.classify(
        loaded, embedder, {"input_ids": batch}, ["attention_mask", *settings.inputs]
    )
    yield loaded


def _skips_the_prompt(layer: Any) -> bool:
    return not getattr(layer, "include_prompt", True)


def _without_prompt(mask: Any, length: Any) -> Any:
    """Mask out the first `length` tokens of each sequence.

    The last token always stays, so that pooling never divides by zero.
    """
    seen = mask.cumsum(1)
    skipped = length.reshape(-1, 1) if torch.is_tensor(length) else length
    return mask * ((seen > skipped) | (seen == seen[:, -1:]))


def _prompt_length_input() -> TensorSpec:
    return TensorSpec(
        name=_PROMPT_LENGTH, dtype="int64", shape=("batch",), range=(0, 8), kind="integers"
    )


def _fixed_prompt_length(encoder: Any, settings: SourceSettings) -> int:
    """Return the length in tokens of the default prompt, for a model whose pooling excludes it.

    Raises RecipeError if it is ambiguous which of the model's prompts will be used.
    """
    prompts = {name: text for name, text in encoder.prompts.items() if text}
    lengths = {
        name: int(_encode(encoder, text)[0].get(_PROMPT_LENGTH, 0))
        for name, text in prompts.items()
    }
    is_plain = encoder.default_prompt_name in lengths and len(set(lengths.values())) == 1
    if is_plain or settings.model.args.get("default_prompt_name"):
        return lengths.get(encoder.default_prompt_name, 0)
    pick = f"pick one of {listed(prompts)} with `args: {{default_prompt_name: NAME}}`, or "
    raise RecipeError(
        "this model's pooling leaves out the prompt, so the plan must know the prompt's length",
        fix=f"{pick if prompts else ''}add `{_PROMPT_LENGTH}: {{}}` under `inputs` to pass it with "
        f"each call; for no prompt, add `{_PROMPT_LENGTH}: {{value: 0}}`",
        key=_KEY,
    )


def _encode(encoder: Any, prompt: str) -> tuple[dict[str, Any], Any]:
    """Run `encoder.encode` on two dummy texts. Return the tokenized batch and the embeddings."""
    features: dict[str, Any] = {}

    def keep(_: Any, arguments: Any) -> None:
        features.update(copy.deepcopy(dict(arguments[0])))  # Pooling may modify the mask.

    with encoder[0].register_forward_pre_hook(keep):
        result = encoder.encode(_TEXTS, prompt=prompt, show_progress_bar=False)
    return features, torch.from_numpy(result)


def _check_against_encode(embedder: Embedder) -> dict[str, Any]:
    """Raise ModelError unless `embedder` gives the same result as `SentenceTransformer.encode`.

    This matters because all later accuracy checks compare against `embedder`. Returns the tokenized
    batch that was used for the comparison.
    """
    features, expected = _encode(embedder.model, _TRIAL_PROMPT)
    if "modality" in features:  # This selects the method that the first layer calls.
        embedder.fixed_features["modality"] = features["modality"]
    names = ("input_ids", "attention_mask", "token_type_ids", _PROMPT_LENGTH)
    with torch.no_grad():
        actual = embedder(*map(features.get, names))["sentence_embedding"]
    if actual.shape != expected.shape or (actual - expected).norm() > 1e-4 * expected.norm():
        raise ModelError(
            "trtbuild exports this model by running its layers in order, but those layers do not "
            "give what `encode` gives",
            fix="wrap the model in a torch module of your own, and point `model.torch` at it",
            key=_KEY,
        )
    return features
