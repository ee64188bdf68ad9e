"""Builds the sequence of decoder calls that tests a KV cache.

The expected logits come from running the original model on the same tokens without a cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.accuracy.cases import Case
from trtbuild.data import Array, Arrays
from trtbuild.profiles.points import Point
from trtbuild.records.generation import LOGITS, Generation

Uncached = Callable[[Array, Array, Arrays], Array]
_SINGLE_STEPS = 24  # This many follow the prompt, and as many again end the sequence.
_MOST_FILLS = 4


@dataclass(frozen=True)
class DecodeSequence:
    """Makes consecutive calls of a decoder as test cases, each with its expected logits."""

    generation: Generation
    uncached: Uncached
    text: Array
    """The token ids that the calls are filled with."""
    context: Arrays
    """The encoder's inputs, with as many rows as the calls have."""
    rows: int
    first_token: int | None = None

    def to_the_capacity(self) -> list[Case]:
        """Return test calls that fill the whole KV cache.

        They are a prompt, single-token steps, a few long chunks, and more single-token steps.
        """
        capacity = self.generation.capacity
        prompt = min(self.generation.longest_piece + 3, capacity // 2)
        steps = min(_SINGLE_STEPS, (capacity - prompt) // 2)
        between = capacity - prompt - 2 * steps
        fills = np.array_split(np.ones(between, int), min(_MOST_FILLS, math.ceil(between / 8)) or 1)
        return self.of([prompt, *[1] * steps, *filter(None, map(len, fills)), *[1] * steps])

    def of(self, widths: Sequence[int]) -> list[Case]:
        """Return consecutive decoder calls, with expected logits. Call i adds `widths[i]` tokens.

        In the first call, the batch rows after the first get shorter, left-padded prompts.
        """
        counts = np.array([widths] * self.rows)
        counts[:, 0] = np.maximum(widths[0] // np.arange(1, self.rows + 1), 1)
        ends = counts.cumsum(1)
        tokens = np.resize(self.text, (self.rows, sum(widths) + 1))
        if self.first_token is not None:
            tokens[:, 0] = self.first_token
        logits = [
            self.uncached(
                tokens[row, : ends[row, -1]],
                ends[row],
                {n: v[[row]] for n, v in self.context.items()},
            )
            for row in range(self.rows)
        ]
        return list(self._calls(tokens, counts, np.stack(logits, 1)))

    def _calls(self, tokens: Array, counts: Array, logits: Array) -> Iterator[Case]:
        for call, (ends, new) in enumerate(zip(counts.cumsum(1).T, counts.T, strict=True)):
            back = np.arange(-new.max(), 0)
            is_real = back >= -new[:, None]
            given = np.take_along_axis(tokens, ends[:, None] + back, 1) * is_real
            inputs = {self.generation.tokens: given, self.generation.mask: is_real.astype(np.int64)}
            sizes = {"batch": self.rows, "past": int(ends[0] - new[0]), "new": int(new[0])}
            point = Point(f"step {call + 1}", 0, sizes)
            yield Case(point, inputs if call else self.context | inputs, {LOGITS: logits[call]})
