"""Reads a transformers model's `generation_config`, including the decoder's start tokens."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from trtbuild import logs
from trtbuild.errors import RecipeError
from trtbuild.frontends.torch.libraries.usual_inputs import trial_arguments
from trtbuild.records.generation import NOT_GREEDY, GenerationSettings
from trtbuild.records.graph import TensorSpec


def read(model: Any, encoder_inputs: Sequence[TensorSpec]) -> GenerationSettings:
    config = model.generation_config.to_dict()
    if model.config.is_encoder_decoder:
        start: list[int | None] = list(_start_tokens(model, encoder_inputs))
        if _detects_the_language(config):
            languages = config["language_tokens"] = sorted(config["lang_to_id"].values())
            start = [None if token in languages else token for token in start]
        config["start_tokens"] = start
    try:
        return GenerationSettings.of(config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RecipeError(
            f"the checkpoint's generation setting `{problem['loc'][0]}` is wrong: {problem['msg']}",
            fix="correct its generation_config.json",
            key=("model",),
        ) from error


def _start_tokens(model: Any, encoder_inputs: Sequence[TensorSpec]) -> list[int]:
    """Return the tokens that the decoder starts from.

    Architectures choose them in different ways, so this runs the first step of `generate` and
    records its input.
    """
    seen = []

    def watch(tokens: Any, scores: Any) -> Any:
        seen.append(tokens[0].tolist())
        raise _StopGeneration

    greedy = {name: NOT_GREEDY[name] for name in ("do_sample", "num_beams", "num_return_sequences")}
    # `generate` refuses a model with no start token, whose caller then has to give one.
    with suppress(Exception), logs.python_silenced():
        arguments = trial_arguments(encoder_inputs)
        model.generate(**arguments, **greedy, max_new_tokens=1, logits_processor=[watch])
    return seen[0] if seen else []


class _StopGeneration(Exception):
    """Ends `generate` early."""


def _detects_the_language(config: dict[str, Any]) -> bool:
    """Return whether `generate` detects the language, as Whisper does if none is configured."""
    forced = {} if config.get("task") else dict(config.get("forced_decoder_ids") or ())
    return bool(config.get("lang_to_id")) and not config.get("language") and forced.get(1) is None
