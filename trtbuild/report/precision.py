"""Formats, for the build summary, how a model was converted to fp16, int8 or another precision."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from trtbuild.records.precision import Calibrated, PrecisionReport, SlowerLayers
from trtbuild.report.wording import counted

_MAX_REASONS = 5


def precision_rows(
    report: PrecisionReport, slower: Sequence[SlowerLayers] = ()
) -> Iterator[tuple[str, str]]:
    shares = ", ".join(f"{share:.1%} {name}" for name, share in report.compute_share.items())
    yield "compute", shares or "no floating-point arithmetic"
    if report.calibration.tensors:
        yield "ranges", "; ".join(_calibration(report.calibration))
    if count := report.calibration.compensated:
        yield "rounding", f"{counted(count, 'weight')} rounded to minimize the layer's output error"
    if count := len(report.clamped_masks):
        yield "masks", f"{counted(count, 'mask value')} clamped to avoid overflow"
    groups = Counter((kept.precision, kept.reason) for kept in report.kept)
    for (precision, reason), count in groups.most_common(_MAX_REASONS):
        yield "kept", f"{counted(count, 'node')} in {precision}: {reason}"
    if len(groups) > _MAX_REASONS:
        yield "kept", f"{len(report.kept)} nodes in total; the manifest lists them all"
    yield from _slower_rows(slower, report.requested)
    if report.keep:
        yield "search", f"{counted(report.trials, 'trial')}; to skip them, add this to the recipe:"
        yield "", "keep:"
        for pattern, precision in report.keep.items():
            yield "", f"  {json.dumps(pattern, ensure_ascii=False)}: {precision}"


def _slower_rows(regions: Sequence[SlowerLayers], precision: str) -> Iterator[tuple[str, str]]:
    """Yield the rows for the layers that stay in fp16 for speed, the largest gain first."""
    ranked = sorted(regions, key=lambda each: each.fp16_ms - each.quantized_ms)
    for each in ranked[:_MAX_REASONS]:
        times = f"{each.quantized_ms:.3f} ms in {precision}, {each.fp16_ms:.3f} in fp16"
        yield "speed", f"{each.modules} ({counted(len(each.nodes), 'layer')}): {times}"
    if regions:
        yield "", "to quantize them anyway, write `calibration: {if_faster: false}`"


def _calibration(record: Calibrated) -> Iterator[str]:
    if record.imported is not None:
        imported = f"{record.imported} of {record.tensors} tensors"
        yield f"{imported} ({record.imported / record.tensors:.0%}) from `calibration.cache`"
    if record.method:
        measured = counted(record.tensors - (record.imported or 0), "tensor")
        yield f"{measured} calibrated ({record.method}) over {counted(record.runs, 'run')}"
    if record.smoothed:
        yield f"{record.smoothed} with outlier channels smoothed"
