"""Renders `--report`: one HTML page that needs no other file, no network and no JavaScript."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import filesize

from trtbuild.profiles.optimization import describe
from trtbuild.profiles.points import Point
from trtbuild.records.accuracy import OutputCheck
from trtbuild.records.build_view import BuildView
from trtbuild.records.labels import class_names
from trtbuild.records.manifest import Manifest
from trtbuild.report import wording
from trtbuild.report.latency import against_torch, tuning_rows
from trtbuild.report.outcome import Outcome, stage_times
from trtbuild.report.precision import precision_rows
from trtbuild.report.repairs import repair_rows

_DECADES = 8  # An error bar runs from 1e-8 to 1.


@dataclass(frozen=True)
class ErrorGrid:
    """The HTML report's table of numerical errors, by input shape and by build stage."""

    stages: list[str]
    rows: dict[tuple[str, str], dict[str, OutputCheck | None]]
    """Maps (shape label, sizes) to the worst output at each stage, or None if none was compared."""


def render(outcomes: Sequence[Outcome]) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"size": filesize.decimal, "sizes": describe, "on_log_scale": on_log_scale}
    templates.filters["against_torch"] = against_torch
    page = templates.get_template("page.html").render(
        outcomes=outcomes,
        wording=wording,
        BuildView=BuildView,
        class_names=class_names,
        error_grid=error_grid,
        precision_rows=precision_rows,
        repair_rows=repair_rows,
        stage_times=stage_times,
        tuning_rows=tuning_rows,
    )
    return wording.printable(page)


def error_grid(manifest: Manifest) -> ErrorGrid:
    """Return the table of numerical errors for each input shape and each stage of a build.

    Each cell shows the worst output: the one whose error is the largest fraction of its tolerance.
    """
    stages = [check for check in manifest.accuracy if check.worst_error is not None]
    grid = ErrorGrid([check.stage for check in stages], {})
    for check in stages:
        for case in check.cases:
            label = Point(case.kind, case.profile, case.sizes).label
            row = grid.rows.setdefault((label, describe(case.sizes)), {})
            outputs = filter(None, [row.get(check.stage), *case.outputs])
            measured = [output for output in outputs if output.error is not None]
            row[check.stage] = max(measured, key=_fraction_of_tolerance, default=None)
    return grid


def on_log_scale(error: float) -> float:
    """Map an error between 1e-8 and 1 to a position between 0 and 1 on a logarithmic scale."""
    return min(max(1 + math.log10(error) / _DECADES, 0), 1) if error > 0 else 0


def _fraction_of_tolerance(output: OutputCheck) -> float:
    return (output.error or 0) / (output.tolerance or 1)
