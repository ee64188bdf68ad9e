"""Implements `trtbuild record` and `trtbuild run`, which both run the user's program."""

from __future__ import annotations

import shlex
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from trtbuild import progress, writing
from trtbuild.commands.tasks import error_boundary
from trtbuild.errors import ModelError, RecipeError, TrtbuildError, listed, require
from trtbuild.recipe import secrets
from trtbuild.recipe.schema.fields import absolute
from trtbuild.recipe.schema.program import ModuleName, python_arguments
from trtbuild.report import terminal
from trtbuild.tracking.program import INTERRUPTED, Program

if TYPE_CHECKING:
    from trtbuild.programs.recording.record import Row
    from trtbuild.programs.swapping.run import SwappedRun
    from trtbuild.programs.swapping.swap import Usage


@writing.guarded()
def record(words: Sequence[str], output: Path, modules: Sequence[str], *, verbose: bool) -> int:
    """Run a program, write recipes for its modules, print a table, and return the exit code."""
    program, screen, log = _program(words), terminal.console(), terminal.console(stderr=True)
    try:
        only = [ModuleName.parse(each) for each in modules]
    except ValueError as error:
        raise RecipeError(f"`--module`: {error}") from None
    with error_boundary(verbose=verbose):
        from trtbuild.programs.recording.record import SMALLEST_SHARE, recording

        with recording(program, output, only) as (found, status):
            if status not in (0, INTERRUPTED):  # Ctrl-C is how a server or a video loop ends.
                _report_failure(program, status, "so no recipe was written")
                return status
            sys.stdout.flush()
            bars = terminal.ProgressBars(log)
            with (
                bars,
                progress.listening(partial(bars.show, "record")),
                redirect_stdout(sys.stderr),
            ):
                rows = list(found.write_recipes())
    _print_recorded(screen, rows)
    if small := found.too_small():
        terminal.print_note(screen, f"under {SMALLEST_SHARE:.0%}, and so in torch: {listed(small)}")
    if not (recipes := [path.as_posix() for row in rows for path in row.recipes]):
        raise ModelError(
            f"no module that takes {SMALLEST_SHARE:.0%} of the time or more can run as a plan",
            fix="see the notes above, or name a smaller module with `--module`",
        )
    if secrets.hidden_in_command(program.words) != list(program.words):
        terminal.print_note(
            screen,
            "the recipes leave out a secret in the command line; `build` says how to give it",
        )
    screen.print(f"next: trtbuild build {shlex.join(recipes)}", soft_wrap=True)
    return 0


def _print_recorded(screen: Console, rows: Sequence[Row]) -> None:
    cells, staying = [], defaultdict(list)
    for row in rows:
        recipes = " ".join(map(str, row.recipes)) or "in torch"
        cells.append((row.name, f"{row.share:.0%}", row.calls, row.shapes or "", recipes))
        if row.obstacle:
            staying[row.obstacle].append(row.name)
    terminal.print_table(screen, ("module", "share", "calls", "shapes", "recipe"), cells)
    for obstacle, names in staying.items():
        verb = "stays in torch: it" if len(names) == 1 else "stay in torch: each"
        terminal.print_note(screen, f"{listed(names, 3)} {verb} {obstacle}")
    for note in (note for row in rows for note in row.notes):
        terminal.print_note(screen, note)


def run(
    words: Sequence[str],
    out: Path,
    only: Sequence[str],
    *,
    check: bool,
    emulate: bool,
    fallback: bool,
    keep_weights: bool,
    verbose: bool,
) -> int:
    """Run a program with its plans in place, print a table, and return the exit code."""
    program, log = _program(words), terminal.console(stderr=True)
    with error_boundary(verbose=verbose):
        from trtbuild.programs.swapping.run import SwappedRun, plans_for

        plans = plans_for(program, out, only, emulate=emulate)
        needs_weights = keep_weights or check or fallback or emulate
        swapped = SwappedRun(plans, check=check, fallback=fallback, offload=not needs_weights)
        status = swapped.run(program)
    sys.stdout.flush()
    if swapped.fallbacks or any(swap and swap.usage for swap in swapped.swaps.values()):
        times = ("ms", "torch ms") if check else ()
        headings = ("module", "ran in", "calls", "compared", "worst error", *times)
        terminal.print_table(log, headings, [row[: len(headings)] for row in _rows(swapped)])
    for note in swapped.notes:
        terminal.print_note(log, note)
    if swapped.errors:
        raise swapped.errors[0]
    if status not in (0, INTERRUPTED):
        _report_failure(program, status, "and its own output is above")
    return status


def _rows(swapped: SwappedRun) -> Iterator[tuple[object, ...]]:
    used = set()
    for name, swap in swapped.swaps.items():
        if swap is None:
            continue
        for plan, usage in swap.usage.items():
            used.add(plan)
            error = f"{usage.worst_error:.2g}"
            yield (
                name,
                f"{plan.label} {plan.path.stem}",
                usage.calls,
                usage.checked,
                error,
                *_times(usage),
            )
        if swapped.fallbacks[name]:
            yield name, "torch (fallback)", swapped.fallbacks[name]
    for plan in swapped.plans:
        if plan not in used:
            yield plan.recipe.model.module, f"{plan.label} {plan.path.stem}", 0
    for class_name, calls in (+swapped.in_torch).most_common():
        yield class_name, "torch", calls


def _times(usage: Usage) -> list[str]:
    """Return the median milliseconds of a plan's calls, and of the same calls in torch."""
    return [f"{1000 * statistics.median(each):.3g}" for each in zip(*usage.seconds, strict=True)]


def _program(words: Sequence[str]) -> Program:
    require("torch", "torch", "onnxscript", "safetensors")
    try:
        first, *rest = python_arguments(list(words))
    except ValueError as error:
        raise RecipeError(str(error)) from None
    if first != "-m":  # A command that pip has installed is a Python script too.
        script = Path(first) if Path(first).exists() else Path(shutil.which(first) or first)
        first = absolute(str(script))
    secrets.hidden_in_command([first, *rest])  # This registers the secrets, to redact them later.
    return Program((first, *rest), Path.cwd())


def _report_failure(program: Program, status: int, outcome: str) -> None:
    error = TrtbuildError(f"{program.name} failed with exit code {status}, {outcome}")
    terminal.print_error(terminal.console(stderr=True), error)
