"""Feeds tokens to a decoder that has a KV cache.

It handles padded batches, prefills long prompts in chunks, and raises when the cache is full. It
has no GPU code, so the accuracy checks on the CPU run the same loop as `Engine`.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trtbuild.data import Array, Arrays
from trtbuild.engine.runtime.validation import require_names
from trtbuild.errors import RecipeError
from trtbuild.records.generation import LOGITS, NEW, PAST, TOKENS, Generation


class CachedDecoder(Protocol):
    """A decoder that keeps its KV cache between steps."""

    def start(self, rows: int, encoder_inputs: Mapping[str, Any]) -> None:
        """Empty the cache, and run the encoder if there is one."""

    def step(self, chunk: Arrays, like: Any) -> Any:
        """Run one chunk of tokens, and return the logits in the same array type as `like`."""


class DecoderLoop:
    """Feeds new tokens to a decoder, and tracks the cached length of each sequence."""

    def __init__(
        self, generation: Generation, decoder: CachedDecoder, encoder_names: Sequence[str] = ()
    ) -> None:
        self._generation, self._decoder, self._encoder_names = generation, decoder, encoder_names
        self._lengths: Array | None = None
        self._lock = threading.Lock()

    def reset(self) -> None:
        with self._lock:
            self._lengths = None

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            return self._append(inputs)

    def _append(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the decoder on the new tokens in `inputs`, and return the next-token logits.

        The tokens are appended to the KV cache. Invalid inputs raise before the cache changes.
        """
        generation, encoder_inputs = self._generation, self._encoder_inputs_in(inputs)
        tokens, counts = self._tokens_in(inputs)
        lengths = (
            np.zeros_like(counts) if encoder_inputs or self._lengths is None else self._lengths
        )
        if len(lengths) != len(counts):
            raise RecipeError(
                f"the batch size is {len(counts)} in this call, but {len(lengths)} in the KV cache",
                fix="call `reset()`, or use `new_stream()` for a separate batch",
            )
        if lengths.max() + tokens.shape[1] > generation.capacity:
            raise RecipeError(
                f"the KV cache holds {lengths.max()} of {generation.capacity} tokens, and has no "
                f"room for {tokens.shape[1]} more",
                fix="call `reset()`, or build with a larger `kv_cache.length`",
            )
        if lengths is not self._lengths:
            self._decoder.start(len(counts), encoder_inputs)
        logits = None
        for chunk in prefill_chunks(tokens, counts, lengths, generation.longest_piece):
            chunk_logits = self._decoder.step(chunk, inputs[generation.tokens])
            if logits is None:
                logits = chunk_logits
            else:
                active = np.flatnonzero(chunk[NEW]).tolist()
                logits[active] = chunk_logits[active]
        self._lengths = lengths + counts
        return {LOGITS: logits}

    def _encoder_inputs_in(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        known = [*self._encoder_names, self._generation.tokens, self._generation.mask]
        encoder_inputs = {name: inputs[name] for name in self._encoder_names if name in inputs}
        needed = [
            *(self._encoder_names if encoder_inputs or self._lengths is None else ()),
            self._generation.tokens,
        ]
        require_names(inputs, known, needed)
        return encoder_inputs

    def _tokens_in(self, inputs: Mapping[str, Any]) -> tuple[Array, Array]:
        generation, (min_batch, max_batch) = self._generation, self._generation.batches
        tokens = to_numpy(inputs[generation.tokens])
        if (
            tokens.ndim != 2
            or tokens.dtype.kind not in "iu"
            or not min_batch <= len(tokens) <= max_batch
        ):
            raise RecipeError(
                f"`{generation.tokens}` must be integers of shape [batch, length], with a batch of "
                f"{min_batch} to {max_batch}, but is {tokens.dtype}{list(tokens.shape)}"
            )
        counts = np.full(len(tokens), tokens.shape[1])
        if generation.mask in inputs:
            if (mask := to_numpy(inputs[generation.mask]) != 0).shape != tokens.shape:
                raise RecipeError(
                    f"`{generation.mask}` has the shape {list(mask.shape)}, but the tokens have "
                    f"{list(tokens.shape)}",
                    fix="pass the mask of the new tokens only",
                )
            tokens, counts = left_align(tokens, mask)
        if not tokens.size:
            raise RecipeError("this call has no tokens; pass at least one that is not masked out")
        if tokens.min() < 0 or tokens.max() >= generation.vocabulary:
            wrong = tokens.min() if tokens.min() < 0 else tokens.max()
            raise RecipeError(
                f"`{generation.tokens}` holds the id {wrong}, which is outside the vocabulary "
                f"of 0 to {generation.vocabulary - 1}",
                fix="check that the tokenizer belongs to this model",
            )
        return tokens, counts


def left_align(tokens: Array, mask: Array) -> tuple[Array, Array]:
    """Move each sequence's padding to the right. Return the tokens and the unpadded lengths."""
    order, counts = np.argsort(mask == 0, 1, kind="stable"), np.count_nonzero(mask, 1)
    return np.take_along_axis(tokens * (mask != 0), order, 1)[:, : counts.max()], counts


def prefill_chunks(tokens: Array, counts: Array, lengths: Array, longest: int) -> Iterator[Arrays]:
    """Split `tokens` into chunks of at most `longest`, and yield the decoder's inputs for each.

    For each sequence, `counts` is the number of new tokens without padding, and `lengths` is the
    number already in the KV cache. Padding tokens are written to the cache too, but the sequence's
    next real tokens overwrite them.
    """
    for start in range(0, tokens.shape[1], longest):
        yield {
            TOKENS: tokens[:, start : start + longest],
            PAST: lengths + np.minimum(counts, start),
            NEW: np.minimum(np.maximum(counts - start, 0), longest),
        }


def to_numpy(value: Any) -> Array:
    """Convert a list, or an array of any library and device, to a numpy array."""
    is_foreign = hasattr(value, "tolist") and not isinstance(value, np.ndarray)
    return np.asarray(value.tolist() if is_foreign else value)
