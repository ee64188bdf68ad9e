"""Compares a language model's logits, and the token that greedy decoding picks from them."""

from __future__ import annotations

import numpy as np

from trtbuild.accuracy import metrics
from trtbuild.accuracy.allowances import ROW_OFFSET, TOP_1_TIE
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import Finding, Judgement, raw_error
from trtbuild.accuracy.comparators.floats import Floats
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.tensors.quantities import finite
from trtbuild.data import Array


class TokenLogits(Floats):
    """Checks the logits, ignoring a constant offset in each row, and checks the argmax token."""

    def compare(self, actual: Array, expected: Array, case: Case, limits: Limits) -> Judgement:
        tolerance = limits.tolerance(self.name)
        judgement = super().compare(_centred(actual), _centred(expected), case, limits)
        if raw_error(actual, expected) > tolerance:
            judgement.allowances.add(ROW_OFFSET)
        gaps = metrics.top_1_gaps(actual, expected, -1)
        fractions = gaps / (finite(expected).std(-1) + 1e-30)
        row = int(fractions.argmax())
        problem = (
            f"chooses token {actual.argmax(-1).flat[row]} in row {row}, where the source puts "
            f"{expected.argmax(-1).flat[row]} ahead of it by {gaps.flat[row]:.3g}"
        )
        judgement.findings.append(
            Finding.of(float(fractions.flat[row]), TOP_1_TIE.size * tolerance, problem)
        )
        if gaps.any():
            judgement.allowances.add(TOP_1_TIE)
        return judgement


def _centred(logits: Array) -> Array:
    """Subtract each row's mean, which softmax ignores and which could hide other errors."""
    return logits.astype(np.float32) - finite(logits).mean(-1, keepdims=True, dtype=np.float32)
