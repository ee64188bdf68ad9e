"""Writes the tables of `docs/targets.md`: `python -m trtbuild.targets.page docs/targets.md`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from trtbuild.targets import table
from trtbuild.targets.row_types import Form, Releases, Version

MARK = "<!-- The rest of this page is written by a command in CONTRIBUTING.md. -->\n"


def with_tables(page: str) -> str:
    gpus = (
        (name, _number(row.capability), row.gpus, row.source)
        for name, row in table.GPU_PRECISIONS.items()
    )
    features = ((row.what, _span(row.releases), row.source) for row in table.FEATURES.values())
    releases = (
        (_number(release), str(table.OPSETS.get(release, "")), ", ".join(ops.split()))
        for release, ops in table.IMPORTERS.items()
    )
    sections = (
        _section("GPUs", ("Precision", "Compute capability", "GPUs", "Source"), gpus),
        _section("Features", ("Feature", "Releases", "Source"), features),
        _section(
            "Unsupported and misread ops",
            ("Op", "Form", "Releases", "The parser", "What trtbuild does", "Source"),
            map(_cells, table.FORMS.values()),
        ),
        _section("Supported ops", ("From", "Newest opset", "Ops that the parser gains"), releases),
    )
    return page.partition(MARK)[0] + MARK + "".join(sections)


def _cells(row: Form) -> tuple[str, ...]:
    remedy = f"rewrites it in `{row.fixed_by}`" if row.fixed_by else "reports an error"
    return (
        ", ".join(row.ops.split()),
        row.when or "any",
        _span(row.releases),
        f"misreads it: {row.wrong}" if row.wrong else "refuses it",
        "keeps it in fp32" if row.in_fp32 else remedy,
        row.source,
    )


def _section(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(cells)} |\n" for cells in (heads, ["---"] * len(heads), *rows))
    return f"\n## {title}\n\n{''.join(lines)}"


def _span(releases: Releases) -> str:
    parts = []
    if releases.since:
        end = f"before {_number(releases.before)}" if releases.before else ""
        start = f"from {_number(releases.since)}" if releases.since > min(table.OPSETS) else ""
        parts.append(" and ".join(filter(None, (start, end))) or "all mainline")
    if releases.rtx:
        parts.append("RTX")
    return "; ".join(parts)


def _number(version: Version) -> str:
    return ".".join(map(str, version))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
