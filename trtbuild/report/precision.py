"""The lines of a summary that say what lowering the precision did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from trtbuild.records.precision import PrecisionReport


def precision_rows(report: PrecisionReport) -> Iterator[tuple[str, str]]:
    shares = (f"{share:.1%} {name}" for name, share in report.compute_share.items())
    yield "compute", ", ".join(shares)
    if report.clamped_masks:
        yield "masks", f"{len(report.clamped_masks)} constant(s) clamped into range"
    groups = Counter((kept.precision, kept.reason) for kept in report.kept)
    for (precision, reason), count in groups.most_common(5):
        yield "kept", f"{count} node(s) in {precision}: {reason}"
    if len(groups) > 5:
        yield "kept", f"{len(report.kept)} nodes in all, listed in the manifest"
