"""Lists the allowances: the special rules that let an output pass despite missing its tolerance.

For example, an ArgMax may pick either of two nearly equal scores. Each check records the allowances
that it used. docs/verification.md has the same table.
"""

from __future__ import annotations

from typing import NamedTuple


class Allowance(NamedTuple):
    """One special rule that relaxes the tolerance: its name in reports, and how much it permits."""

    name: str
    size: float = 1
    """The unit differs between allowances. Each constant below states its unit."""


ROUNDING_NOISE = Allowance("rounding noise", 4)
"""An element may be off by this multiple of the noise that rounding causes in the reference."""

QUIET_OUTPUT = Allowance("quiet output", 1 / 16)
"""An output below this fraction of its typical size has its error measured against that floor."""

SMALL_PROBABILITY = Allowance("small probability", 0.05)
"""Below this probability only the absolute error counts. In fp32 the bound is 50 times lower."""

ONE_SLICE = Allowance("one slice", 2)
"""One row or channel may be off by this many tolerances, and by 4/sqrt(n) more for n elements."""

ROW_OFFSET = Allowance("row offset")
"""A decoder's logits may be off by a constant in each row, since softmax ignores such a shift."""

NEAR_TIE = Allowance("near tie")
"""Where scores are within the tolerance, an ArgMax, TopK, NMS or threshold may go either way."""

TOP_1_TIE = Allowance("top-1 tie", 4)
"""The top class or token may change if its lead is under this many tolerances of the row's std."""

STRAY_INTEGERS = Allowance("stray integers", 2)
"""This many elements of a rare class may differ, to allow for ties that were not detected."""

ROUNDED_NUMBERS = Allowance("rounded numbers")
"""Below fp32, integers that are rounded floats, such as 16-bit audio, may be judged as floats."""

FINITE_ONLY = Allowance("finite only")
"""On edge cases where values cannot be compared, only the shape and finiteness are checked."""

SCORE_THRESHOLD = Allowance("score threshold", 0.05)
"""A box may appear or vanish within one tolerance of an NMS threshold, capped at this margin."""

BOX_CORNER = Allowance("box corner", 5)
"""A box's corner may be off by this many tolerances of the box's longer side."""

MOVED_BOXES = Allowance("moved boxes", 0.1)
"""Below fp32, this fraction of boxes may be replaced by an overlapping box of similar score."""

MASK_EDGE = Allowance("mask edge", 4)
"""A mask that is pasted into the image may be shifted by one pixel. The number of such masks may
exceed what the errors of the boxes' corners predict by this many standard deviations."""
