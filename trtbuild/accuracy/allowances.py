"""Every way in which a result may differ from the reference by more than its tolerance, and pass.

A check records the name of each allowance that it needed. docs/verification.md has the same table.
"""

from __future__ import annotations

from typing import NamedTuple


class Allowance(NamedTuple):
    name: str
    size: float = 1
    """How much it allows, in the unit that its own docstring gives."""


ROUNDING_NOISE = Allowance("rounding noise", 4)
"""An element may be off by this many times as much as rounding moves the reference itself."""

QUIET_OUTPUT = Allowance("quiet output", 1 / 16)
"""An output that is below this fraction of its typical size is judged as if it had that size."""

SMALL_PROBABILITY = Allowance("small probability", 0.05)
"""Below this probability only the absolute error counts. In fp32 the bound is 50 times lower."""

ONE_SLICE = Allowance("one slice", 2)
"""One row or channel may be off by this many tolerances, and by 4/sqrt(n) more for n elements."""

ROW_OFFSET = Allowance("row offset")
"""A decoder's logits may be off by a constant in each row, which no softmax sees."""

NEAR_TIE = Allowance("near tie")
"""Where scores are within the tolerance, an ArgMax, TopK, NMS or threshold may go either way."""

TOP_1_TIE = Allowance("top-1 tie", 4)
"""The best class or token may change for one within this many tolerances of the row's spread."""

STRAY_INTEGERS = Allowance("stray integers", 2)
"""This many elements of a rare class may differ, as ties that the graph does not show."""

ROUNDED_NUMBERS = Allowance("rounded numbers")
"""Below fp32, integers that are rounded floats, such as 16-bit audio, may be judged as floats."""

FINITE_ONLY = Allowance("finite only")
"""On an edge case whose values mean nothing, an output needs only its shape and finite values."""

SCORE_THRESHOLD = Allowance("score threshold", 0.05)
"""A box may come or go within the tolerance of an NMS threshold, and at most this far from it."""

BOX_CORNER = Allowance("box corner", 5)
"""A box's corner may be off by this many tolerances of the box's longer side."""

MOVED_BOXES = Allowance("moved boxes", 0.1)
"""Below fp32, this fraction of boxes may give way to an overlapping box with about their score."""
