"""The interface of a plan with a key-value cache."""

from __future__ import annotations

from trtbuild.records import Record

TOKENS, PAST, NEW, LOGITS = "input_ids", "past_lengths", "new_lengths", "logits"
"""The decoder's own bindings. Its other inputs are its cache and the encoder's outputs."""
CACHE = "cache"
"""The kind of an input that holds keys or values. Checks keep it as zeros that take no memory."""
ENCODER, DECODER = "encoder", "decoder"


class Generation(Record):
    capacity: int
    vocabulary: int
    batches: tuple[int, int]
    """The fewest and the most rows."""
    longest_piece: int
    has_encoder: bool = False

    @property
    def tokens(self) -> str:
        """The name under which a caller gives the decoder's tokens."""
        return f"{'decoder_' * self.has_encoder}input_ids"

    @property
    def mask(self) -> str:
        return f"{'decoder_' * self.has_encoder}attention_mask"
