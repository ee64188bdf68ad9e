"""The arguments and options that the commands on recipes share."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]


def sizes(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(\S.*?)\s*[=:]\s*(\d+)\s*", part) for part in text.split(",")]
    if not all(pairs):
        raise ValueError(f"`{text}` is no shape; write it like batch=4,sequence=256")
    return {pair[1]: int(pair[2]) for pair in pairs if pair}


def _together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


recipe_options = _together(
    click.argument(
        "paths", metavar="RECIPE...", nargs=-1, required=True, type=click.Path(path_type=Path)
    ),
    click.option(
        "--out",
        type=click.Path(file_okay=False, path_type=Path),
        default="build",
        show_default=True,
        help="The output folder.",
    ),
    click.option(
        "--set",
        "settings",
        metavar="KEY=VALUE",
        multiple=True,
        help="Override a recipe key, such as builder.workspace=2GiB.",
    ),
    click.option(
        "--cache-dir",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where finished stages are kept.  [default: the user's cache folder]",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the results as JSON."),
    click.option("-v", "--verbose", is_flag=True, help="Show the libraries' logs and tracebacks."),
    click.option("-q", "--quiet", is_flag=True, help="Print errors only."),
)

force_option = click.option("--force", is_flag=True, help="Redo every stage, cached or not.")
