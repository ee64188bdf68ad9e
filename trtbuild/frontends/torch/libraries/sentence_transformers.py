"""A sentence-transformers checkpoint, with its pooling, dense layers and normalization."""

from __future__ import annotations

from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from trtbuild.errors import RecipeError
from trtbuild.frontends.torch.adapter import Loaded
from trtbuild.frontends.torch.libraries import hub, huggingface
from trtbuild.frontends.torch.libraries.usual_inputs import usual_inputs
from trtbuild.recipe import reads, usercode
from trtbuild.recipe.settings import ExportSettings

_KEY = ("model", "sentence_transformers")


class Embedder(torch.nn.Module):
    """What `encode` does after its tokenizer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model[0].auto_model.config

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        embedding = self.model(features)["sentence_embedding"]
        return {"sentence_embedding": embedding[:, : self.model.truncate_dim]}


def load(settings: ExportSettings) -> Loaded:
    model, name = settings.model, hub.repository(settings.model)
    huggingface.quieten()
    with usercode.blaming_user(f"loading {name}", _KEY):
        weights = {"dtype": torch.float32, "weights_only": not model.unpickle}
        whole = SentenceTransformer(name, **{"device": "cpu", "model_kwargs": weights} | model.args)
        for path in hub.note_files(name, "config.json", model).glob("*/*"):
            reads.note(path)
    if not hasattr(whole[0], "auto_model"):
        raise RecipeError(
            f"{name} starts with a {type(whole[0]).__name__}, and only a Transformer is supported",
            fix="wrap it in a module of your own, and name that with `torch`",
            key=_KEY,
        )
    loaded = Loaded(Embedder(whole).eval())
    loaded.module.config.use_cache = False
    if prompt := whole.prompts.get(whole.default_prompt_name):
        loaded.warnings.append(f"`encode` puts {prompt!r} before each text, so do the same")
    loaded.hints, loaded.optional = usual_inputs(loaded.module, loaded.module.config, ())
    return loaded
