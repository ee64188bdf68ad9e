"""Implements `trtbuild selftest`, and prints its results."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from functools import partial

import click

from trtbuild.commands.inspection.machine import inspect_machine
from trtbuild.commands.selftest_models import SelftestResult, selftest
from trtbuild.commands.tasks import error_boundary


def report(*, target: str, device: int, as_json: bool, verbose: bool) -> int:
    """Run the self-test, print the results as Markdown or JSON, and return the exit code."""
    echo = partial(click.echo, file=sys.stdout)
    results: list[SelftestResult] = []
    with error_boundary(verbose=verbose), redirect_stdout(sys.stderr):
        machine = inspect_machine()
        for result in selftest(target, device):
            if not as_json and not results:
                echo("".join(f"- {label}: {text}\n" for label, text in machine.system_rows()))
                echo("| Model | Precision | Result | Error | Note |\n|---|---|---|---|---|")
            results.append(result)
            if not as_json:
                error = "" if result.error is None else f"{result.error:.1e}"
                cells = [result.model, result.precision, result.status, error, result.note]
                echo(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |")
    if as_json:
        tests = [result.model_dump() for result in results]
        echo(json.dumps({"machine": machine.model_dump(), "tests": tests}, indent=2))
    return max(result.exit_code for result in results)
