"""Renders `--markdown`: a table of results, then errors and warnings, for a CI job or a PR."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rich import filesize

from trtbuild.records.build_view import BuildView
from trtbuild.report.outcome import Outcome, stage_times
from trtbuild.report.wording import headline, printable, warnings_of

_COLUMNS = ("Recipe", "Result", "Build", "Worst error", "Plan", "Latency", "Time")


def render(outcomes: Sequence[Outcome]) -> str:
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_row, outcomes)]
    lines = ["## trtbuild", "", *(f"| {' | '.join(row)} |" for row in rows)]
    for outcome in outcomes:
        if notes := _notes(outcome):
            lines += ["", f"### {code(outcome.name)}", "", block(notes)]
    return printable("\n".join(lines)) + "\n"


def _row(outcome: Outcome) -> list[str]:
    verdict = f"**failed** (exit {outcome.exit_code})" if outcome.error else outcome.verdict
    build = error = size = latency = ""
    if manifest := outcome.result:
        build = code(headline(manifest))
        measured = [
            (c.worst_error, c.stage) for c in manifest.accuracy if c.worst_error is not None
        ]
        error = "{:.2g} ({})".format(*max(measured)) if measured else ""
        size = " + ".join(filesize.decimal(plan.bytes) for plan in manifest.plans)
        latency = ", ".join(
            f"{timing.median_ms:.3f} ms"
            for each in BuildView(manifest).parts
            for timing in each.latency
        )
    cells = [code(outcome.name), verdict, build, error, size, latency, stage_times(outcome)]
    return [cell.replace("|", "\\|") for cell in cells]


def _notes(outcome: Outcome) -> str:
    if outcome.error:
        return str(outcome.error)
    warnings = warnings_of(outcome.result) if outcome.result else []
    return "\n".join(f"warning: {each}" for each in warnings)


def block(text: str) -> str:
    """Wrap text in a fenced code block."""
    fence = _fence(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def code(text: str) -> str:
    """Wrap text in an inline code span, so that it cannot act as markup, a link or a mention."""
    fence = _fence(text, 1)
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _fence(text: str, shortest: int) -> str:
    """Return a run of backticks that is longer than any run in `text`."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
