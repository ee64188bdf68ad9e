"""The lines of a summary that say what lowering the precision did."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator

from trtbuild.records.precision import Calibrated, PrecisionReport

_MOST_REASONS = 5


def precision_rows(report: PrecisionReport) -> Iterator[tuple[str, str]]:
    shares = ", ".join(f"{share:.1%} {name}" for name, share in report.compute_share.items())
    yield "compute", shares or "no floats"
    if report.calibration.tensors:
        yield "ranges", "; ".join(_calibration(report.calibration))
    if count := report.calibration.compensated:
        yield "rounding", f"{count} weight(s) rounded by the error of their layer's result"
    if report.clamped_masks:
        yield "masks", f"{len(report.clamped_masks)} constant(s) clamped into range"
    groups = Counter((kept.precision, kept.reason) for kept in report.kept)
    for (precision, reason), count in groups.most_common(_MOST_REASONS):
        yield "kept", f"{count} node(s) in {precision}: {reason}"
    if len(groups) > _MOST_REASONS:
        yield "kept", f"{len(report.kept)} nodes in all, listed in the manifest"
    if report.keep:
        yield "search", f"{report.trials} trials; with this block the recipe needs none:"
        yield "", "keep:"
        for pattern, precision in report.keep.items():
            yield "", f"  {json.dumps(pattern, ensure_ascii=False)}: {precision}"


def _calibration(found: Calibrated) -> Iterator[str]:
    measured = found.tensors - (found.imported or 0)
    if found.imported is not None:
        share = found.imported / found.tensors
        yield f"{found.imported} of {found.tensors} tensors ({share:.0%}) from `calibration.cache`"
    if found.method:
        yield f"{measured} tensor(s) by {found.method} over {found.runs} run(s)"
    if found.smoothed:
        yield f"{found.smoothed} smoothed"
