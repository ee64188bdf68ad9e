"""Applies generation settings to one sequence's logits, in the same order as transformers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.data import Array
from trtbuild.errors import RecipeError
from trtbuild.records.generation import GenerationSettings


@dataclass(frozen=True)
class Rules:
    """Picks the next token greedily, after applying settings such as `repetition_penalty`.

    `prompt_length` and `max_length` count padding tokens too, as transformers does.
    """

    settings: GenerationSettings
    prompt_length: int
    max_length: int

    def choose(self, scores: Array, text: list[int], source: list[int], length: int) -> int:
        """Return the next token of one sequence, given its logits `scores`, which are modified.

        `text` holds the sequence's tokens so far, and `length` is their number with padding.
        `source` holds the encoder's input tokens, and is empty if there are none.
        """
        settings = self.settings
        for tokens, bias in settings.sequence_bias:
            if _is_next(tokens, text):
                _require_in_vocabulary(scores, tokens[-1:], "sequence_bias")
                scores[tokens[-1]] += bias
        _penalize(scores, source, 1 / settings.encoder_repetition_penalty)
        _penalize(scores, text, settings.repetition_penalty)
        _ban(scores, _repeating(text, text, settings.no_repeat_ngram_size))
        _ban(scores, _repeating(source, text, settings.encoder_no_repeat_ngram_size))
        for tokens in settings.bad_words_ids:
            is_eos = len(tokens) == 1 and tokens[0] in settings.eos_token_id
            if not is_eos and _is_next(tokens, text):
                _ban(scores, tokens[-1:])
        self._apply_lengths(scores, length)
        _ban(scores, settings.suppress_tokens)
        is_first_forced = self.prompt_length == 1 and settings.forced_bos_token_id is not None
        if length == self.prompt_length + is_first_forced:
            _ban(scores, settings.begin_suppress_tokens)
        return int(scores.argmax())

    def _apply_lengths(self, scores: Array, length: int) -> None:
        settings, new = self.settings, length - self.prompt_length
        min_new = settings.min_new_tokens
        if length < settings.min_length if min_new is None else new < min_new:
            _ban(scores, settings.eos_token_id)
        if length == 1 and settings.forced_bos_token_id is not None:
            _force(scores, [settings.forced_bos_token_id], "forced_bos_token_id")
        if length == self.max_length - 1 and settings.forced_eos_token_id:
            _force(scores, settings.forced_eos_token_id, "forced_eos_token_id")
        if settings.exponential_decay_length_penalty:
            start, factor = settings.exponential_decay_length_penalty
            for token in settings.eos_token_id:
                if new > start and np.isfinite(scores[token]):
                    scores[token] += abs(scores[token]) * (factor ** (new - start) - 1)


def _is_next(tokens: Sequence[int], text: list[int]) -> bool:
    """Return whether `text` ends with `tokens[:-1]`.

    If so, generating `tokens[-1]` next would complete the phrase `tokens`.
    """
    before = list(tokens[:-1])
    return bool(tokens) and (not before or text[-len(before) :] == before)


def _repeating(earlier: list[int], text: list[int], size: int) -> list[int]:
    """Return each token that, appended to `text`, would repeat a `size`-gram of `earlier`."""
    if not size:
        return []
    ngrams = (earlier[start : start + size] for start in range(len(earlier) - size + 1))
    return [ngram[-1] for ngram in ngrams if _is_next(ngram, text)]


def _penalize(scores: Array, tokens: list[int], penalty: float) -> None:
    if penalty != 1:
        seen = [token for token in set(tokens) if token < len(scores)]
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)


def _ban(scores: Array, tokens: Sequence[int]) -> None:
    """Set the scores of `tokens` to -inf, skipping any id that is outside the vocabulary."""
    scores[[token for token in tokens if 0 <= token < len(scores)]] = -np.inf


def _force(scores: Array, tokens: Sequence[int], setting: str) -> None:
    _require_in_vocabulary(scores, tokens, setting)
    scores[:] = -np.inf
    scores[list(tokens)] = 0


def _require_in_vocabulary(scores: Array, tokens: Sequence[int], setting: str) -> None:
    if outside := [token for token in tokens if not 0 <= token < len(scores)]:
        raise RecipeError(
            f"the generation setting `{setting}` holds the id {outside[0]}, which is outside the "
            f"vocabulary of 0 to {len(scores) - 1}"
        )
