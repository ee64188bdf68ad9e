"""The interface of a plan with a key-value cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from trtbuild.recipe.schema.fields import Many
from trtbuild.records import Record

TOKENS, PAST, NEW, LOGITS = "input_ids", "past_lengths", "new_lengths", "logits"
"""The decoder's own bindings. Its other inputs are its cache and the encoder's outputs."""
CACHE = "cache"
"""The kind of an input that holds keys or values. Checks keep it as zeros that take no memory."""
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
"""The settings of `generate` that a greedy loop cannot follow, each with its value when off."""
_SEARCH_OPTIONS = {
    "do_sample": "temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff".split(),
    "num_beams": "length_penalty early_stopping num_beam_groups diversity_penalty".split(),
}
Tokens = Annotated[tuple[int, ...], Many]


class GenerationSettings(Record):
    """The checkpoint's settings that change what `generate` gives, by transformers' names."""

    start_tokens: tuple[int | None, ...] = ()
    """What an encoder-decoder's text begins with. None is the likeliest of `language_tokens`."""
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
    """Those that ask for more than a greedy loop does, such as sampling or beam search."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> GenerationSettings:
        """Pick them from a generation config. A setting that is None has its default."""
        given = {name: value for name, value in settings.items() if value is not None}
        searches = [name for name, off in NOT_GREEDY.items() if given.get(name, off) != off]
        options = [option for name in searches for option in _SEARCH_OPTIONS.get(name, ())]
        not_greedy = {name: given[name] for name in (*searches, *options) if name in given}
        return cls.model_validate(given | {"not_greedy": not_greedy})

    def with_changes(self, changes: Mapping[str, Any]) -> GenerationSettings:
        return self.of(self.model_dump() | self.not_greedy | dict(changes))

    @property
    def greedy_overrides(self) -> str:
        """The arguments that turn off what a greedy loop cannot do; empty if there is nothing."""
        return ", ".join(f"{n}={off}" for n, off in NOT_GREEDY.items() if n in self.not_greedy)


class Generation(Record):
    capacity: int
    vocabulary: int
    batches: tuple[int, int]
    """The fewest and the most rows."""
    longest_piece: int
    has_encoder: bool = False
    settings: GenerationSettings | None = None
    """None in a manifest of release 0.1."""

    @property
    def tokens(self) -> str:
        """The name under which a caller gives the decoder's tokens."""
        return f"{'decoder_' * self.has_encoder}input_ids"

    @property
    def mask(self) -> str:
        return f"{'decoder_' * self.has_encoder}attention_mask"
