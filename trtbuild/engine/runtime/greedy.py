"""Greedy decoding with a checkpoint's generation settings, as transformers' `generate` does it.

It holds no GPU code, so that tests on a CPU run this very loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from trtbuild.data import Array
from trtbuild.engine.runtime.generation import to_numpy
from trtbuild.engine.runtime.logits_rules import Rules
from trtbuild.engine.runtime.streams import Driver
from trtbuild.errors import RecipeError
from trtbuild.records.generation import LOGITS, NOT_GREEDY, TOKENS, Generation, GenerationSettings

_USUAL_NEW_TOKENS = 20  # as in transformers


def generate(decoder: Driver, facts: Generation | None, arguments: Mapping[str, Any]) -> Array:
    """Return each row's prompt and its new tokens. `arguments` are inputs and changed settings."""
    if facts is None or facts.settings is None:
        raise RecipeError(
            "this build has no generation settings", fix="build it with `kv_cache` in its recipe"
        )
    names = GenerationSettings.model_fields.keys() | NOT_GREEDY.keys()
    settings = _changed(facts.settings, {n: v for n, v in arguments.items() if n in names})
    inputs = {name: value for name, value in arguments.items() if name not in names}
    decoder.reset()
    if facts.has_encoder and facts.tokens not in inputs:
        inputs[facts.tokens] = _start_tokens(decoder, facts, settings, inputs)
    logits = decoder(inputs)[LOGITS]
    prompt = to_numpy(inputs[facts.tokens])
    is_real = to_numpy(inputs.get(facts.mask, np.ones_like(prompt))) != 0
    texts = [row[real].tolist() for row, real in zip(prompt, is_real, strict=True)]
    has_source = facts.has_encoder and TOKENS in inputs
    sources = to_numpy(inputs[TOKENS]).tolist() if has_source else [[] for _ in texts]

    rules = Rules(settings, prompt.shape[1], _longest(settings, prompt.shape[1]))
    padding = next(t for t in (settings.pad_token_id, *settings.eos_token_id, 0) if t is not None)
    written, going_on = [prompt], list(range(len(prompt)))
    for length in range(rules.prompt_length, rules.max_length):
        if length > rules.prompt_length:
            last = np.array([text[-1:] for text in texts])
            logits = decoder({facts.tokens: last})[LOGITS]
        scores = to_numpy(logits).astype(np.float32)
        for row in going_on:
            texts[row].append(rules.choose(scores[row], texts[row], sources[row], length))
        column = np.full((len(texts), 1), padding)
        column[going_on, 0] = [texts[row][-1] for row in going_on]
        written.append(column)
        going_on = [row for row in going_on if texts[row][-1] not in settings.eos_token_id]
        if not going_on:
            break
    return np.concatenate(written, 1)


def _changed(settings: GenerationSettings, changes: Mapping[str, Any]) -> GenerationSettings:
    try:
        settings = settings.with_changes(changes)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RecipeError(f"`{problem['loc'][0]}` is wrong: {problem['msg']}") from None
    if overrides := settings.greedy_overrides:
        raise RecipeError(
            f"`generate` decodes only greedily, and the settings ask for {settings.not_greedy}",
            fix=f"pass {overrides}; or call the engine for each token, and choose from its logits",
        )
    return settings


def _longest(settings: GenerationSettings, prompt: int) -> int:
    if settings.max_new_tokens is not None:
        return prompt + settings.max_new_tokens
    if settings.max_length is None:
        return prompt + _USUAL_NEW_TOKENS
    if settings.max_length <= prompt:
        raise RecipeError(
            f"the prompt has {prompt} tokens, and `max_length` is {settings.max_length}",
            fix="pass `max_new_tokens`",
        )
    return settings.max_length


def _start_tokens(
    decoder: Driver, facts: Generation, settings: GenerationSettings, inputs: Mapping[str, Any]
) -> Array:
    start = settings.start_tokens
    if not start:
        raise RecipeError(f"`generate` needs `{facts.tokens}`: the model has no start token")
    if not inputs:
        raise RecipeError("`generate` needs the encoder's inputs")
    rows = len(next(iter(inputs.values())))
    tokens = np.array([[token or 0 for token in start]] * rows)
    if None in start:
        place, languages = start.index(None), np.array(settings.language_tokens)
        logits = to_numpy(decoder({**inputs, facts.tokens: tokens[:, :place]})[LOGITS])
        tokens[:, place] = languages[logits[:, languages].argmax(1)]
    return tokens
