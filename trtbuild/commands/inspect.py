"""Implements `trtbuild inspect`, which describes an ONNX file, a plan or this machine."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from trtbuild.commands.tasks import error_boundary
from trtbuild.report import terminal

if TYPE_CHECKING:
    from trtbuild.commands.inspection.machine import MachineFacts
    from trtbuild.commands.inspection.model import ModelSummary
    from trtbuild.commands.inspection.plan import PartsFacts, PlanFacts


def describe(file: Path | None, *, target: str, as_json: bool, verbose: bool) -> None:
    with error_boundary(verbose=verbose):
        facts = _facts(file, target)
    if as_json:
        click.echo(json.dumps(facts.model_dump(mode="json"), indent=2))
    else:
        terminal.print_rows(terminal.console(), str(file or "this machine"), list(facts.rows()))


def _facts(file: Path | None, target: str) -> MachineFacts | ModelSummary | PlanFacts | PartsFacts:
    if file is None:
        from trtbuild.commands.inspection.machine import inspect_machine

        return inspect_machine()
    if file.suffix.lower() == ".onnx":
        from trtbuild.commands.inspection.model import inspect_model

        return inspect_model(file, target)

    from trtbuild.commands.inspection.plan import inspect_build, inspect_plan

    return inspect_build(file) if file.suffix == ".json" else inspect_plan(file)
