"""The summary of a build, errors and the progress bar. Names are printed as text, never markup."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import filesize
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from trtbuild import progress
from trtbuild.errors import TrtbuildError
from trtbuild.profiles.optimization import describe
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.manifest import Manifest
from trtbuild.report.latency import latency_rows, tuning_rows
from trtbuild.report.precision import precision_rows

_STATUS_STYLES = {"passed": "green", "failed": "red", "not run": "yellow"}
Row = tuple[str, str | Text]


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 10_000  # a log wraps its own lines
    made.file = made.file  # stays on this stream while the model's prints are redirected
    return made


def print_rows(screen: Console, title: str, rows: list[Row]) -> None:
    screen.print(Text(title, style="bold"))
    if not screen.is_terminal:
        for label, content in rows:
            screen.print(f"  {label:<10} {content}")
        return
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", min_width=10)
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(Text(label), Text(content) if isinstance(content, str) else content)
    screen.print(Padding(table, (0, 0, 0, 2), expand=False))


def print_summary(screen: Console, manifest: Manifest, out: Path | None, *, verbose: bool) -> None:
    """`out` is where the files were written, if any were."""
    title = f"{manifest.name}: {manifest.recipe['precision']} for {manifest.target}"
    rows: list[Row] = [("input", str(spec)) for spec in manifest.bindings.inputs]
    rows += [("output", str(spec)) for spec in manifest.bindings.outputs]
    for index, profile in enumerate(manifest.profiles):
        origin = "" if profile.specializes is None else f" (exact, from {profile.specializes})"
        rows.append((f"profile {index}", describe(profile.dimensions) + origin))
    if manifest.exporter:
        rows.append(("exporter", manifest.exporter))
    for report in manifest.passes:
        notes = ["skipped"] if report.skipped else list(report.changes)
        notes += [f"left alone, since {each}" for each in report.declined if verbose]
        if notes:
            rows.append(("pass", f"{report.name}: {'; '.join(notes)}"))
    if manifest.precision:
        rows += precision_rows(manifest.precision)
    rows += [("check", _check_line(check)) for check in manifest.accuracy]
    rows += [*tuning_rows(manifest.tuning), *latency_rows(manifest.latency)]
    rows += [("warning", Text(warning, style="yellow")) for warning in manifest.warnings]
    for file in manifest.files.values() if out else ():
        rows.append(("wrote", f"{Path(out or '', file.name)} ({filesize.decimal(file.bytes)})"))
    print_rows(screen, title + (f" on {manifest.gpu.name}" if manifest.gpu else ""), rows)


def print_error(screen: Console, error: TrtbuildError) -> None:
    screen.print(Text.assemble(("error: ", "bold red"), str(error)), soft_wrap=True)


@contextmanager
def showing_progress(screen: Console, name: str) -> Iterator[None]:
    """A bar on a terminal; elsewhere one line for each new activity."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
    bar = Progress(*columns, TimeElapsedColumn(), console=screen, transient=True)
    task, latest = bar.add_task(name, total=None), ""

    def show(activity: str, done: int, total: int) -> None:
        nonlocal task, latest
        if activity != latest:
            bar.remove_task(task)
            task, latest = bar.add_task(f"{name}: {activity}", total=None), activity
            if not screen.is_terminal:
                screen.print(f"{name}: {activity}")
        bar.update(task, completed=done, total=total or None)

    if screen.is_terminal:
        bar.start()
    try:
        with progress.listening(show):
            yield
    finally:
        if screen.is_terminal:
            bar.stop()


def _check_line(check: StageCheck) -> Text:
    valued = [case for case in check.cases if case.method == "values"]
    details = [f"{len(valued)} run(s)"] if valued else []
    if check.worst_error is not None:
        details.append(f"worst error {check.worst_error:.2g}")
    for sizes in dict.fromkeys(describe(c.sizes) for c in check.cases if c.method == "shapes"):
        how = "ran, but has no reference" if check.stage == "engine" else "by shape inference only"
        details.append(f"{sizes} {how}")
    if check.stage == "engine" and check.status == "not run":
        details.append("the plan was not run")
    details += [check.note] if check.note else []
    status = (check.status, _STATUS_STYLES[check.status])
    return Text.assemble(f"{check.stage:<10}", status, f": {'; '.join(details)}" if details else "")
