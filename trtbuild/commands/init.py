"""Implements `trtbuild init`, which writes a first recipe for a model or a trtexec command."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from trtbuild import writing
from trtbuild.commands.starters import starter
from trtbuild.errors import RecipeError
from trtbuild.pipeline.artifacts.overwriting import weights_beside
from trtbuild.recipe.paths import path_in
from trtbuild.recipe.yaml.document import Document
from trtbuild.recipe.yaml.draft import Draft
from trtbuild.recipe.yaml.json_schema import SCHEMA_FILE, schema_text
from trtbuild.recipe.yaml.loading import parse_override
from trtbuild.recipe.yaml.validation import validate
from trtbuild.report import terminal
from trtbuild.trtexec.reader import read_command

MAX_INPUT_BYTES = 1 << 26  # A whole verbose trtexec log may be piped in.
_FIX = "choose another with -o"


@writing.guarded()
def write_recipe(
    model: str | None,
    line: str | None,
    *,
    output: Path | None,
    settings: Sequence[str],
    target: str,
    force: bool,
) -> None:
    """Draft a recipe for `model` or for the trtexec command `line`, and save or print it."""
    folder = output.parent if output else Path()
    if output and output.suffix.lower() == ".onnx":
        raise RecipeError(
            f"`-o {output}` names an ONNX file, but `init` writes a recipe, not the model itself",
            fix="give -o a path that ends in .yaml",
        )
    overrides = dict(map(parse_override, settings))
    if wrong := [key for key in overrides if line is not None or not key.startswith("model.")]:
        raise RecipeError(
            f"`init` cannot set `{wrong[0]}`: --set takes the keys that load a torch model",
            fix="give a key such as `--set model.args.depth=4`, or edit the recipe afterwards",
        )
    if line is not None:
        command = _standard_input() if line == "-" else line
        draft = read_command(command, folder, Path(model) if model else None, target)
    else:
        assert model
        draft = starter(model, folder, target, overrides)
    name = re.sub(r"[^\w.+-]+", "_", draft.values["name"]).strip("._")[:100] or "model"
    draft.values["name"] = name
    validate(Document(draft.values, {(): "the recipe for this"}))
    output = output or Path(f"{name}.yaml")
    if output.stem == name:
        del draft.values["name"]
    if str(output) == "-":
        click.echo(draft.text(), nl=False)
    else:
        writing.protect(lambda: _input_files(draft, folder, line))
        _save(output, f"# yaml-language-server: $schema={SCHEMA_FILE}\n{draft.text()}", force=force)
        click.echo(f"wrote {output}; next: trtbuild build {shlex.quote(output.as_posix())}")
    for warning in draft.warnings:
        terminal.print_warning(terminal.console(stderr=True), warning)


def _input_files(draft: Draft, folder: Path, line: str | None) -> Iterator[writing.Protected]:
    """Yield the files that this command reads, which the new recipe must not overwrite."""
    if line == "-":
        yield writing.Protected(Path("/dev/stdin"), "the command to translate")
    kind, name = next(iter(draft.values["model"].items()))
    model = folder / path_in(name)
    yield writing.Protected(model, "the model")
    if kind == "onnx":
        yield from weights_beside(model)


def _standard_input() -> str:
    content = sys.stdin.buffer.read(MAX_INPUT_BYTES)
    return content.decode(json.detect_encoding(content), errors="replace")


def _save(path: Path, text: str, *, force: bool) -> None:
    writing.write(path, text, _FIX if force else f"{_FIX}, or pass --force", replace=force)
    if not (schema := path.with_name(SCHEMA_FILE)).exists():
        writing.write(schema, schema_text(), _FIX)
