"""Defines the command-line arguments and options that several commands share."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]


class _UsablePath(click.Path):
    """A path that need not exist, but that the system can look up, unlike a link to itself."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            Path(value).stat()
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
                self.fail(f"cannot use {value}: {error.strerror}", param, ctx)
        return super().convert(value, param, ctx)


PATH = _UsablePath(path_type=Path)
FILE = _UsablePath(dir_okay=False, path_type=Path)
FOLDER = _UsablePath(file_okay=False, path_type=Path)


def parse_sizes(text: str) -> dict[str, int]:
    """Parse a shape such as `batch=4,sequence=256`."""
    pairs = [re.fullmatch(r"\s*(\S.*?)\s*[=:]\s*(\d+)\s*", part) for part in text.split(",")]
    if not all(pairs):
        raise click.BadParameter(
            f"`{text}` is not a valid shape; write it like batch=4,sequence=256"
        )
    return {pair[1]: int(pair[2]) for pair in pairs if pair}


def parse_fraction(text: str) -> float:
    """Parse a fraction such as `5%` or `0.05`."""
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+(?:[eE]-?\d+)?)\s*(%?)\s*", text)):
        raise click.BadParameter(f"`{text}` is not a valid fraction; write it like 5% or 0.05")
    if not found[2] and float(found[1]) > 1:
        raise click.BadParameter(f"`{text}` could mean {found[1]}% or {found[1]} times; add the %")
    return float(found[1]) / (100 if found[2] else 1)


def _together(*decorators: Decorator) -> Decorator:
    """Combine several click decorators into one."""

    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _complete_key(_context: Any, _option: Any, typed: str) -> list[str]:
    from trtbuild.recipe.yaml.validation import known_keys

    return [f"{key}=" for key in known_keys() if key.startswith(typed)]


def _report(flag: str, name: str, what: str) -> Decorator:
    return click.option(flag, name, type=FILE, help=f"Write {what}.")


json_option = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Show the libraries' logs and tracebacks."
)
report_options = _together(
    _report("--junit", "junit", "the checks as JUnit XML"),
    _report("--markdown", "markdown", "a summary in Markdown"),
)
force_option = click.option("--force", is_flag=True, help="Rerun every stage, ignoring the cache.")
target_option = click.option(
    "--target",
    metavar="NAME",
    default="auto",
    help="rtx, tensorrt, or a release such as tensorrt-10.3.  [default: what is installed]",
)

recipe_options = _together(
    click.argument("paths", metavar="RECIPE...", nargs=-1, required=True, type=PATH),
    click.option(
        "--out", type=FOLDER, default="build", show_default=True, help="The output folder."
    ),
    click.option(
        "--set",
        "settings",
        metavar="KEY=VALUE",
        multiple=True,
        shell_complete=_complete_key,
        help="Override a recipe key, such as builder.workspace=2GiB.",
    ),
    click.option(
        "--only", metavar="NAME", multiple=True, help="Run only recipes with this name or glob."
    ),
    click.option("--list", "list_only", is_flag=True, help="Print the recipes' names, and stop."),
    click.option(
        "-j",
        "--jobs",
        metavar="N",
        type=click.IntRange(1),
        default=1,
        help="Run N recipes in parallel.",
    ),
    click.option(
        "--cache-dir",
        type=FOLDER,
        help="Where stage results are cached.  [default: the user's cache folder]",
    ),
    report_options,
    _report("--report", "html", "a self-contained HTML page"),
    json_option,
    verbose_option,
    click.option("-q", "--quiet", is_flag=True, help="Print errors only."),
)
