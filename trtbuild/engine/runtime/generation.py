"""Feeds a decoder with a cache: rows of unequal length, long prompts in pieces, and the capacity.

It holds no GPU code, so that the checks on a CPU run this very loop.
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
    """A decoder with its keys and values."""

    def start(self, rows: int, context: Mapping[str, Any]) -> None:
        """Empty the cache, and run the encoder if there is one."""

    def step(self, piece: Arrays, like: Any) -> Any:
        """The logits, as an array of the same kind as `like`."""


class Generating:
    def __init__(
        self, facts: Generation, decoder: CachedDecoder, context: Sequence[str] = ()
    ) -> None:
        """`context` names the encoder's inputs."""
        self._facts, self._decoder, self._context = facts, decoder, context
        self._lengths: Array | None = None
        self._lock = threading.Lock()

    def reset(self) -> None:
        with self._lock:
            self._lengths = None

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            return self._continued(inputs)

    def _continued(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        facts, context = self._facts, self._context_in(inputs)
        tokens, counts = self._rows_in(inputs)
        lengths = np.zeros_like(counts) if context or self._lengths is None else self._lengths
        if len(lengths) != len(counts):
            raise RecipeError(
                f"this call has {len(counts)} row(s), and the cache holds {len(lengths)}",
                fix="call `reset()`, or take a `new_stream()`",
            )
        if lengths.max() + tokens.shape[1] > facts.capacity:
            raise RecipeError(
                f"the cache holds {lengths.max()} of {facts.capacity} tokens, and has no room for "
                f"{tokens.shape[1]} more",
                fix="call `reset()`, or build with a larger `kv_cache.length`",
            )
        if lengths is not self._lengths:
            self._decoder.start(len(counts), context)
        logits = None
        for piece in pieces(tokens, counts, lengths, facts.longest_piece):
            found = self._decoder.step(piece, inputs[facts.tokens])
            if logits is None:
                logits = found
            else:
                going_on = np.flatnonzero(piece[NEW]).tolist()
                logits[going_on] = found[going_on]
        self._lengths = lengths + counts
        return {LOGITS: logits}

    def _context_in(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        known = [*self._context, self._facts.tokens, self._facts.mask]
        context = {name: inputs[name] for name in self._context if name in inputs}
        needed = [*(self._context if context or self._lengths is None else ()), self._facts.tokens]
        require_names(inputs, known, needed)
        return context

    def _rows_in(self, inputs: Mapping[str, Any]) -> tuple[Array, Array]:
        facts, (fewest, most) = self._facts, self._facts.batches
        tokens = to_numpy(inputs[facts.tokens])
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not fewest <= len(tokens) <= most:
            raise RecipeError(
                f"`{facts.tokens}` must be integers of [batch, length], with a batch of "
                f"{fewest} to {most}, and is {tokens.dtype}{list(tokens.shape)}"
            )
        counts = np.full(len(tokens), tokens.shape[1])
        if facts.mask in inputs:
            if (mask := to_numpy(inputs[facts.mask]) != 0).shape != tokens.shape:
                raise RecipeError(
                    f"`{facts.mask}` is {list(mask.shape)}, and its tokens {list(tokens.shape)}",
                    fix="give the mask of the new tokens only",
                )
            tokens, counts = on_the_left(tokens, mask)
        if not tokens.size:
            raise RecipeError("this call has no token")
        if tokens.min() < 0 or tokens.max() >= facts.vocabulary:
            wrong = tokens.min() if tokens.min() < 0 else tokens.max()
            raise RecipeError(
                f"`{facts.tokens}` holds the id {wrong}, which lies outside the vocabulary of "
                f"0 to {facts.vocabulary - 1}",
                fix="check that the tokenizer is this model's",
            )
        return tokens, counts


def on_the_left(tokens: Array, mask: Array) -> tuple[Array, Array]:
    """The tokens with their padding moved behind them, and how many each row has."""
    order, counts = np.argsort(mask == 0, 1, kind="stable"), np.count_nonzero(mask, 1)
    return np.take_along_axis(tokens * (mask != 0), order, 1)[:, : counts.max()], counts


def pieces(tokens: Array, counts: Array, lengths: Array, longest: int) -> Iterator[Arrays]:
    """The decoder's inputs. A row's next tokens overwrite what its padding has cached."""
    for start in range(0, tokens.shape[1], longest):
        yield {
            TOKENS: tokens[:, start : start + longest],
            PAST: lengths + np.minimum(counts, start),
            NEW: np.minimum(np.maximum(counts - start, 0), longest),
        }


def to_numpy(value: Any) -> Array:
    is_foreign = hasattr(value, "tolist") and not isinstance(value, np.ndarray)
    return np.asarray(value.tolist() if is_foreign else value)
