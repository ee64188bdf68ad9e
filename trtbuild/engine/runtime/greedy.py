"""Implements greedy decoding with a model's generation settings, like transformers' `generate`.

It has no GPU code, so the CPU tests run the same loop as `Engine`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from trtbuild.data import Array
from trtbuild.engine.runtime.decoder_loop import to_numpy
from trtbuild.engine.runtime.logits_rules import Rules
from trtbuild.engine.runtime.streams import Driver
from trtbuild.errors import RecipeError
from trtbuild.records.generation import LOGITS, NOT_GREEDY, TOKENS, Generation, GenerationSettings

_DEFAULT_NEW_TOKENS = 20  # This is the default in transformers.


def generate(decoder: Driver, generation: Generation | None, arguments: Mapping[str, Any]) -> Array:
    """Return each prompt followed by its generated tokens.

    `arguments` holds the model's inputs, and any generation settings to override.
    """
    if generation is None or generation.settings is None:
        raise RecipeError(
            "this build has no generation settings", fix="build it with `kv_cache` in its recipe"
        )
    names = GenerationSettings.model_fields.keys() | NOT_GREEDY.keys()
    settings = _with_overrides(
        generation.settings, {n: v for n, v in arguments.items() if n in names}
    )
    inputs = {name: value for name, value in arguments.items() if name not in names}
    decoder.reset()
    if generation.has_encoder and generation.tokens not in inputs:
        inputs[generation.tokens] = _start_tokens(decoder, generation, settings, inputs)
    logits = decoder(inputs)[LOGITS]
    prompt = to_numpy(inputs[generation.tokens])
    is_real = to_numpy(inputs.get(generation.mask, np.ones_like(prompt))) != 0
    sequences = [row[real].tolist() for row, real in zip(prompt, is_real, strict=True)]
    has_source = generation.has_encoder and TOKENS in inputs
    sources = to_numpy(inputs[TOKENS]).tolist() if has_source else [[] for _ in sequences]

    rules = Rules(settings, prompt.shape[1], _max_length(settings, prompt.shape[1]))
    padding = next(t for t in (settings.pad_token_id, *settings.eos_token_id, 0) if t is not None)
    columns, unfinished = [prompt], list(range(len(prompt)))
    for length in range(rules.prompt_length, rules.max_length):
        if length > rules.prompt_length:
            last = np.array([sequence[-1:] for sequence in sequences])
            logits = decoder({generation.tokens: last})[LOGITS]
        scores = to_numpy(logits).astype(np.float32)
        for row in unfinished:
            sequences[row].append(rules.choose(scores[row], sequences[row], sources[row], length))
        column = np.full((len(sequences), 1), padding)
        column[unfinished, 0] = [sequences[row][-1] for row in unfinished]
        columns.append(column)
        unfinished = [row for row in unfinished if sequences[row][-1] not in settings.eos_token_id]
        if not unfinished:
            break
    return np.concatenate(columns, 1)


def _with_overrides(settings: GenerationSettings, changes: Mapping[str, Any]) -> GenerationSettings:
    try:
        settings = settings.with_changes(changes)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RecipeError(
            f"the generation setting `{problem['loc'][0]}` is invalid: {problem['msg']}"
        ) from None
    if overrides := settings.greedy_overrides:
        raise RecipeError(
            f"`generate` decodes only greedily, but the settings ask for {settings.not_greedy}",
            fix=f"pass {overrides} to decode greedily, or write your own loop that calls the "
            "engine for each token and picks from its logits",
        )
    return settings


def _max_length(settings: GenerationSettings, prompt: int) -> int:
    if settings.max_new_tokens is not None:
        return prompt + settings.max_new_tokens
    if settings.max_length is None:
        return prompt + _DEFAULT_NEW_TOKENS
    if settings.max_length <= prompt:
        raise RecipeError(
            f"the prompt has {prompt} tokens, but `max_length` is only {settings.max_length}",
            fix="pass `max_new_tokens`",
        )
    return settings.max_length


def _start_tokens(
    decoder: Driver, generation: Generation, settings: GenerationSettings, inputs: Mapping[str, Any]
) -> Array:
    """Return the tokens that start the decoder of an encoder-decoder model, for each sequence.

    A None in `settings.start_tokens` stands for a language token, as in Whisper. The model is run
    once to pick the most likely language for that position.
    """
    start = settings.start_tokens
    if not start:
        raise RecipeError(f"`generate` needs `{generation.tokens}`: the model has no start token")
    if not inputs:
        raise RecipeError("`generate` needs the encoder's inputs")
    rows = len(next(iter(inputs.values())))
    tokens = np.array([[token or 0 for token in start]] * rows)
    if None in start:
        position, languages = start.index(None), np.array(settings.language_tokens)
        logits = to_numpy(decoder({**inputs, generation.tokens: tokens[:, :position]})[LOGITS])
        tokens[:, position] = languages[logits[:, languages].argmax(1)]
    return tokens
