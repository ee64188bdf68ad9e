"""The files that `--junit`, `--markdown` and `--report` name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from trtbuild import writing
from trtbuild.errors import RecipeError
from trtbuild.writing import Protected

_FIX = "give the report a file of its own"


def prepare(reports: Sequence[Path], outputs: Iterable[Protected]) -> None:
    """Refuse a report that cannot be written now, rather than after an hour's building.

    `outputs` are the command's other files, which need not exist yet.
    """
    if not reports:
        return
    taken = {output.path.resolve(): output.role for output in outputs}
    for report in reports:
        # `--junit *.yaml`, with its own value forgotten, would take the first recipe.
        if report.suffix.lower() in (".yaml", ".yml", ".onnx", ".json", ".plan"):
            raise RecipeError(f"{report} is no name for a report", fix="name its file first")
        if role := taken.get(report.resolve()):
            raise RecipeError(f"the report {report} would overwrite {role}", fix=_FIX)
        if report.is_file() or not report.exists():  # several may go to one pipe or terminal
            taken[report.resolve()] = "another report"
        if not report.exists():
            writing.require_writable(report.parent, f"the report {report} in", _FIX)
    writing.require_replaceable(reports, _FIX)


def write(report: Path, text: str) -> None:
    writing.write(report, text, _FIX)
