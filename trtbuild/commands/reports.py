"""The files that `--junit`, `--markdown` and `--report` name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtbuild.errors import RecipeError


def prepare(report: Path) -> None:
    # `--junit *.yaml`, with its own value forgotten, would take the first recipe.
    if report.suffix.lower() in (".yaml", ".yml", ".onnx", ".json", ".plan"):
        raise RecipeError(f"{report} is no name for a report", fix="name its file first")
    with writing(report):
        report.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def writing(report: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecipeError(f"cannot write the report {report}: {error.strerror}") from error
