"""Formats, for the build summary, the workarounds that a build applied for TensorRT bugs."""

from __future__ import annotations

import json
from collections.abc import Iterator

from trtbuild.records.manifest import Manifest, Repair
from trtbuild.report.wording import counted


def repair_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if manifest.margin < 1:
        why = "as the first plan missed them on the GPU"
        yield "margin", f"lowered to within {manifest.margin:.0%} of the limits, {why}"
    by_fault: dict[str, list[Repair]] = {}
    for repair in manifest.repairs:
        by_fault.setdefault(repair.reproducer, []).append(repair)
    for first, *others in by_fault.values():
        where = ", ".join(filter(None, [f"{first.op} `{first.node}`", str(first.origin)]))
        saved = f"the cache has a reproducer in failures/{first.reproducer}"
        done = f"`{first.form}` on {counted(1 + len(others), 'node')}"
        yield "repair", f"{first.symptom} at {where}; repaired by {done}; {saved}"
        if not first.is_minimal:
            yield "", "fewer nodes may do, and run faster: raise `verify.max_seconds` to find them"
    if manifest.repairs:
        yield "repair", "to skip the search, add this to the recipe:"
        yield "", "repairs:"
        for repair in manifest.repairs:
            yield "", f"  {json.dumps(repair.key, ensure_ascii=False)}: {repair.form}"
