"""Describes the interface and the generation settings of a decoder with a KV cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from trtbuild.recipe.schema.fields import Many
from trtbuild.records import Record

TOKENS, PAST, NEW, LOGITS = "input_ids", "past_lengths", "new_lengths", "logits"
"""The decoder's fixed binding names. Its other inputs are the KV cache and encoder outputs."""
CACHE = "cache"
"""The `kind` of a KV cache input. Test cases store it as broadcast zeros, to save memory."""
ENCODER, DECODER = "encoder", "decoder"
NOT_GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "return_timestamps": False,
    "token_healing": False,
    "dola_layers": None,
    "force_words_ids": None,
    "watermarking_config": None,
    "stop_strings": None,
    "max_time": None,
    "no_speech_threshold": None,
}
"""The settings that greedy decoding cannot apply, each with the value that turns it off."""
_SEARCH_OPTIONS = {
    "do_sample": "temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff".split(),
    "num_beams": "length_penalty early_stopping num_beam_groups diversity_penalty".split(),
}
Tokens = Annotated[tuple[int, ...], Many]


class GenerationSettings(Record):
    """The checkpoint's settings that affect `generate`, named as in transformers."""

    start_tokens: tuple[int | None, ...] = ()
    """An encoder-decoder's first tokens. None stands for the likeliest of `language_tokens`."""
    language_tokens: Tokens = ()
    eos_token_id: Tokens = ()
    pad_token_id: int | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    sequence_bias: tuple[tuple[Tokens, float], ...] = ()
    encoder_repetition_penalty: float = Field(1, gt=0)
    repetition_penalty: float = Field(1, gt=0)
    no_repeat_ngram_size: int = Field(0, ge=0)
    encoder_no_repeat_ngram_size: int = Field(0, ge=0)
    bad_words_ids: tuple[Tokens, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Tokens = ()
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    not_greedy: dict[str, Any] = Field(default_factory=dict)
    """The checkpoint's settings that need more than greedy decoding, such as beam search."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> GenerationSettings:
        """Read the settings from a generation config. A value of None means the default."""
        given = {name: value for name, value in settings.items() if value is not None}
        searches = [name for name, off in NOT_GREEDY.items() if given.get(name, off) != off]
        options = [option for name in searches for option in _SEARCH_OPTIONS.get(name, ())]
        not_greedy = {name: given[name] for name in (*searches, *options) if name in given}
        return cls.model_validate(given | {"not_greedy": not_greedy})

    def with_changes(self, changes: Mapping[str, Any]) -> GenerationSettings:
        return self.of(self.model_dump() | self.not_greedy | dict(changes))

    @property
    def greedy_overrides(self) -> str:
        """Return the arguments that force greedy decoding, as text such as `do_sample=False`."""
        return ", ".join(f"{n}={off}" for n, off in NOT_GREEDY.items() if n in self.not_greedy)


class Generation(Record):
    """Describes how to call a decoder's plan."""

    capacity: int
    vocabulary: int
    batches: tuple[int, int]
    """The minimum and maximum batch size."""
    longest_piece: int
    """The most tokens in one prefill chunk."""
    has_encoder: bool = False
    settings: GenerationSettings | None = None
    """The checkpoint's generation settings. Manifests of release 0.1 have none."""

    @property
    def tokens(self) -> str:
        """Return the input name under which a caller passes the decoder's tokens."""
        return "decoder_input_ids" if self.has_encoder else "input_ids"

    @property
    def mask(self) -> str:
        return "decoder_attention_mask" if self.has_encoder else "attention_mask"
