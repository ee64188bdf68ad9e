"""Top-k agreement. It is a share of rows, so it is judged over all the cases together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.verdict import Limits, share_of
from trtbuild.recipe.accuracy import TopK
from trtbuild.records.accuracy import OutputCheck


@dataclass(frozen=True)
class Agreement:
    output: str
    limit: TopK
    agreeing: int
    rows: int

    @property
    def used_share(self) -> float:
        return share_of(1 - self.agreeing / self.rows, 1 - self.limit.agreement)

    def __str__(self) -> str:
        return (
            f"output `{self.output}` keeps the best class in its top {self.limit.k} for "
            f"{self.agreeing} of {self.rows} rows, and {self.limit.agreement:.1%} must"
        )


def agreements(
    cases: Sequence[Case], checks: Sequence[Sequence[OutputCheck]], limits: Limits
) -> list[Agreement]:
    """`checks` has an entry for each case. Only samples count, as the other cases reuse them."""
    has_samples = any(case.point.kind == "sample" for case in cases)
    agreeing, rows = Counter[str](), Counter[str]()
    for case, outputs in zip(cases, checks, strict=True):
        for check in outputs if case.point.kind == "sample" or not has_samples else ():
            if "top_k" in check.metrics:
                expected = case.expected[check.name]
                count = expected.size // expected.shape[limits.axis(check.name, expected.ndim)]
                agreeing[check.name] += round(check.metrics["top_k"] * count)
                rows[check.name] += count
    return [
        Agreement(name, limit, agreeing[name], count)
        for name, count in rows.items()
        if (limit := limits.of(name).top_k)
    ]
