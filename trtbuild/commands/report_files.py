"""Checks and writes the report files that `--junit`, `--markdown` and `--report` name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from trtbuild import writing
from trtbuild.errors import RecipeError
from trtbuild.writing import Protected

_FIX = "choose another path for the report"


def prepare(reports: Sequence[Path], outputs: Iterable[Protected]) -> None:
    """Raise if one of the `reports` paths cannot be written, before a long build is wasted.

    A report must also not overwrite any of `outputs`, the other files that the command will write.
    Those need not exist yet.
    """
    if not reports:
        return
    taken = {output.path.resolve(): output.role for output in outputs}
    for report in reports:
        # If its value is forgotten, as in `--junit *.yaml`, the option takes the first recipe.
        if report.suffix.lower() in (".yaml", ".yml", ".onnx", ".json", ".plan"):
            raise RecipeError(
                f"cannot write a report to {report}, which looks like a recipe or a build file",
                fix="put the report's path right after the option, as in `--junit report.xml`",
            )
        if role := taken.get(report.resolve()):
            raise RecipeError(f"the report {report} would overwrite {role}", fix=_FIX)
        if report.is_file() or not report.exists():  # Reports may share a pipe or terminal.
            taken[report.resolve()] = "another report"
        if not report.exists():
            writing.require_writable(report.parent, f"the report {report} in", _FIX)
    writing.require_replaceable(reports, _FIX)


def write(report: Path, text: str) -> None:
    writing.write(report, text, _FIX)
