"""Prints summaries, errors and progress bars to the terminal.

Names that come from a model are printed literally, so that rich never treats `[...]` as markup.
"""

from __future__ import annotations

import io
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rich import filesize
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from trtbuild.errors import listed
from trtbuild.recipe.schema.accuracy import RANDOM
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest
from trtbuild.records.package import Packaged
from trtbuild.report.latency import latency_rows, traffic_rows, tuning_rows
from trtbuild.report.outcome import Outcome, stage_times
from trtbuild.report.precision import precision_rows
from trtbuild.report.repairs import repair_rows
from trtbuild.report.wording import (
    check_details,
    conversion_note,
    headline,
    interface_rows,
    pass_notes,
    printable,
    sample_rows,
)

SECONDS_BETWEEN_LINES = 30.0
_STATUS_STYLES = {"passed": "green", "failed": "red", "not run": "yellow", "accepted": "yellow"}
Row = tuple[str, str | Text]


def console(*, stderr: bool = False) -> Console:
    """Return a console for standard output or standard error, with rich's markup turned off."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):  # A pipe on Windows cannot encode every name.
        stream.reconfigure(errors="backslashreplace")
    # Passing the stream keeps the console on it, even while the model's prints are redirected.
    screen = Console(file=stream, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 10_000  # Log viewers wrap long lines themselves.
    return screen


def print_rows(screen: Console, title: str, rows: Sequence[Row]) -> None:
    """Print a title and, below it, rows that each have a label and a text."""
    screen.print(Text(printable(title), style="bold"))
    rows = [(label, _as_text(content)) for label, content in rows]
    if not screen.is_terminal:
        for label, content in rows:
            screen.print(f"  {label:<10} {content}".replace("\n", "\n" + " " * 13))
        return
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", min_width=10)
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(Text(label), content)
    screen.print(Padding(table, (0, 0, 0, 2), expand=False))


def print_table(screen: Console, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    screen.print(table)


def print_outcome(screen: Console, outcome: Outcome, out: Path | None, *, verbose: bool) -> None:
    """Print one recipe's summary. `out` is the output folder, or None if nothing was written."""
    if (manifest := outcome.result) is None:
        screen.print(f"{outcome.name}: {outcome.verdict}")
        return
    if outcome.packages:
        for package in outcome.packages:
            print_rows(screen, f"{outcome.name} for {package.server}", _package_rows(package))
        return
    for part in BuildView(manifest).named_parts.values():
        _print_manifest(screen, part, None, [], verbose=verbose)
    times = [("time", stage_times(outcome))] if out else []
    _print_manifest(screen, manifest, out, times, verbose=verbose)
    if outcome.trtexec:  # This is outside the table, so that wrapping does not break copying it.
        line = printable(outcome.trtexec)
        screen.print(f"  To build it without trtbuild:\n    {line}", soft_wrap=True)


def _package_rows(package: Packaged) -> list[Row]:
    return [
        ("plan", f"{package.plan}{'' if package.is_new else ' (unchanged)'}"),
        ("config", package.config),
        *(("note", note) for note in package.notes),
        *(("warning", Text(warning, "yellow")) for warning in package.warnings),
    ]


def _print_manifest(
    screen: Console, manifest: Manifest, out: Path | None, last: Sequence[Row], *, verbose: bool
) -> None:
    rows: list[Row] = list(interface_rows(manifest))
    if out:
        rows += sample_rows(manifest)
    if manifest.exporter:
        rows.append(("exporter", manifest.exporter))
    rows += [("converted", conversion_note(each)) for each in manifest.control_flow]
    for report in manifest.passes:
        if notes := pass_notes(report, declined=verbose):
            rows.append(("pass", f"{report.name}: {'; '.join(notes)}"))
    if manifest.precision:
        rows += precision_rows(manifest.precision, manifest.slower_layers)
    rows += repair_rows(manifest)
    for check in manifest.accuracy:
        status = status_text(check.status, check_details(check))
        rows.append(("check", Text(f"{check.stage:<10}") + status))
    rows += [*tuning_rows(manifest.tuning), *latency_rows(manifest.latency)]
    rows += traffic_rows(manifest.traffic)
    rows += [("warning", Text(warning, "yellow")) for warning in manifest.warnings]
    if out:
        rows += _file_rows(manifest, out)
    print_rows(screen, f"{manifest.name}: {headline(manifest)}", [*rows, *last])


def _file_rows(manifest: Manifest, out: Path) -> Iterator[Row]:
    for file in manifest.files.values():
        yield "wrote", f"{out / file.name} ({filesize.decimal(file.bytes)})"
    for name in manifest.removed:
        yield "removed", f"{out / name} (left over from an earlier build)"
    copies = [file.name for file in manifest.sample_copies]
    if copies and manifest.recipe.get("data") not in (None, RANDOM):
        where = f"{out} holds copies of your samples in {listed(copies)}"
        yield "note", f"{where}; only `verify` and `compare` need them"


def status_text(status: str, details: str) -> Text:
    return Text.assemble((status, _STATUS_STYLES[status]), f": {details}" if details else "")


def print_error(screen: Console, error: object, name: str | None = None) -> None:
    label = f"error in {name}: " if name else "error: "
    screen.print(Text.assemble((label, "bold red"), printable(str(error))), soft_wrap=True)


def print_warning(screen: Console, warning: str) -> None:
    screen.print(Text.assemble(("warning: ", "yellow"), printable(warning)), soft_wrap=True)


def print_note(screen: Console, note: str) -> None:
    screen.print(Text.assemble(("note: ", "dim"), printable(note)), soft_wrap=True)


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@cache
def show_logs() -> None:
    """Print trtbuild's log messages to standard error, as `-v` asks."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    logging.getLogger("trtbuild").addHandler(handler)
    logging.getLogger("trtbuild").setLevel(logging.INFO)


def _as_text(content: str | Text) -> Text:
    text = Text(content) if isinstance(content, str) else content
    text.plain = printable(text.plain)
    return text


class ProgressBars:
    """Shows the progress of each running recipe.

    A terminal gets a live bar for each recipe. A log file gets a line when a step starts, and
    another at intervals while the step lasts.
    """

    def __init__(self, screen: Console, *, hidden: bool = False) -> None:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
        self._bars = Progress(*columns, TimeElapsedColumn(), console=screen, transient=True)
        self._is_live = screen.is_interactive and not hidden
        self._log = None if self._is_live or hidden else screen
        self._latest: dict[str, tuple[str, TaskID]] = {}
        self._stopped = threading.Event()

    def __enter__(self) -> None:
        if self._is_live:
            self._bars.start()
        elif self._log:
            self._stopped = threading.Event()
            arguments = self._log, self._stopped
            threading.Thread(target=self._log_periodically, args=arguments, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        if self._is_live:
            self._bars.stop()

    def _log_periodically(self, log: Console, stopped: threading.Event) -> None:
        while not stopped.wait(SECONDS_BETWEEN_LINES):
            for task in self._bars.tasks:
                if (seconds := task.elapsed or 0) >= SECONDS_BETWEEN_LINES:
                    steps = f", {task.completed:.0f} of {task.total:.0f}" if task.total else ""
                    log.print(f"{task.description}{steps}, after {seconds:.0f} s")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the bars for the duration of the block, so that other output can be printed."""
        for task in self._bars.tasks:  # On restart, rich would erase the lines that it last drew.
            task.visible = False
        self.__exit__()
        yield
        self.__enter__()
        for task in self._bars.tasks:
            task.visible = True

    def show(self, name: str, activity: str, done: int, total: int) -> None:
        if name not in self._latest or self._latest[name][0] != activity:
            self.remove(name)
            self._latest[name] = activity, self._bars.add_task(f"{name}: {activity}", total=None)
            if self._log:
                self._log.print(f"{name}: {activity}")
        self._bars.update(self._latest[name][1], completed=done, total=total or None)

    def remove(self, name: str) -> None:
        if name in self._latest:
            self._bars.remove_task(self._latest.pop(name)[1])
