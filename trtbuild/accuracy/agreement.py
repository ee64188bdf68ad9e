"""The limits that are shares of rows or of detections, and so are judged over all cases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.verdict import share_of
from trtbuild.recipe.accuracy import TopK
from trtbuild.records.accuracy import OutputCheck, Tally

MATCHING = {"fp32": 0.999, "tf32": 0.99, "fp16": 0.99}
"""The share of detections that must be neither lost nor gained."""
_MATCHING_IF_COARSER = 0.95
_MOVED_SHARE = 0.1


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


@dataclass(frozen=True)
class Matching:
    found: Tally
    least: float

    @property
    def used_share(self) -> float:
        """Where neighbouring boxes nearly tie, either may stay, so more may move than be lost."""
        found, count = self.found, max(self.found.expected, 1)
        changed = share_of(max(found.lost, found.gained) / count, 1 - self.least)
        return max(changed, share_of(found.moved / count, max(_MOVED_SHARE, 1 - self.least)))

    def __str__(self) -> str:
        return f"it differs in its {self.found}, and {self.least:.1%} must match"


def agreements(
    cases: Sequence[Case], checks: Sequence[Sequence[OutputCheck]], limits: Limits
) -> list[Agreement | Matching]:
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
    found: list[Agreement | Matching] = [
        Agreement(name, limit, agreeing[name], count)
        for name, count in rows.items()
        if (limit := limits.of(name).top_k)
    ]
    if tallies := [check.detections for each in checks for check in each if check.detections]:
        least = limits.verify.detections or MATCHING.get(limits.precision, _MATCHING_IF_COARSER)
        found.append(Matching(sum(tallies, Tally()), least))
    return found
