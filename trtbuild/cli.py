"""Defines the `trtbuild` command line. Each command calls the library and prints the result."""

from __future__ import annotations

import errno
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

import trtbuild
from trtbuild.commands.cli_options import (
    FILE,
    FOLDER,
    PATH,
    force_option,
    json_option,
    parse_fraction,
    parse_sizes,
    recipe_options,
    report_options,
    target_option,
    verbose_option,
)
from trtbuild.errors import MachineError, RecipeError, TrtbuildError

_PASSES_ON = {"allow_interspersed_args": False}  # Options after PROGRAM belong to the program.


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    """Flush standard output at the end, and turn a full disk or a refused path into our errors."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            sys.stdout = io.StringIO()  # Otherwise Python retries the flush when it exits.
            raise MachineError(f"cannot write the output: {error.strerror}") from error
        if error.filename:
            raise RecipeError(f"{error.filename}: {error.strerror}") from error
        raise


class _Commands(click.Group):
    """Prints trtbuild's errors without a traceback, and exits with each error's code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _explaining_os_errors():
                return super().invoke(ctx)
        except TrtbuildError as error:
            from trtbuild.report import terminal

            terminal.print_error(terminal.console(stderr=True), error)
            sys.exit(error.exit_code)
        except KeyboardInterrupt:  # click would exit with 1, our code for a wrong result.
            click.echo("interrupted", err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(trtbuild.__version__)
def main() -> None:
    """From a PyTorch or ONNX model to a fast, verified TensorRT plan.

    \b
    Example:
      trtbuild build configs/example.yaml
    """


@main.command()
@recipe_options
@force_option
def export(force: bool, **shared: Any) -> None:
    """Export the model to NAME.onnx, without building a plan.

    The graph is patched for the target TensorRT release, and its outputs are checked against the
    source model's.

    \b
    Example:
      trtbuild export model.yaml --set target=tensorrt-10.3
    """
    _run("export", shared, force=force)


@main.command()
@recipe_options
@force_option
@click.option("--tune", is_flag=True, help="Time variants on the GPU, and keep the fastest.")
@click.option("--check", is_flag=True, help="Validate the recipes, and build nothing.")
def build(force: bool, tune: bool, check: bool, **shared: Any) -> None:
    """Export the model, build NAME.plan, and check the plan if there is a GPU.

    \b
    Example:
      trtbuild build model.yaml --set precision=fp16
      trtbuild build recipes/*.yaml -j 4 --junit checks.xml --report report.html
    """
    _run("check" if check else "build", shared, force=force, tune=tune)


@main.command()
@recipe_options
@click.option("--plan", type=PATH, help="A plan that was built elsewhere.")
def verify(plan: Path | None, **shared: Any) -> None:
    """Run the plan on the GPU, and compare it with onnxruntime.

    You can give a build's manifest (NAME.json) in place of a recipe. Then only the build's output
    folder is needed, and not the source model.

    \b
    Example:
      trtbuild verify build/*.json
      trtbuild verify model.yaml --plan other.plan
    """
    _run("verify", shared, plan=plan)


@main.command()
@recipe_options
@click.option(
    "--shape",
    "shapes",
    type=parse_sizes,
    metavar="NAME=SIZE,...",
    multiple=True,
    help="A shape to time.  [default: each profile's opt]",
)
@click.option("--layers", is_flag=True, help="Rank the layers by time lost, and say why.")
@click.option(
    "--against", type=click.Choice(["torch"]), help="Also time the model, eager and compiled."
)
@click.option(
    "--calls",
    type=click.IntRange(0),
    default=2000,
    show_default=True,
    help="Calls of mixed shapes to make through Engine, unless --shape is given.",
)
def bench(
    shapes: tuple[dict[str, int], ...], layers: bool, against: str | None, calls: int, **shared: Any
) -> None:
    """Measure the plan's latency, throughput and memory on the GPU.

    \b
    Example:
      trtbuild bench model.yaml --shape batch=4,sequence=256 --layers
    """
    _run("bench", shared, shapes=shapes, layers=layers, calls=calls, against=against)


@main.command()
@recipe_options
@click.option("--triton", type=FOLDER, help="The Triton model repository to write into.")
@click.option("--deepstream", type=FOLDER, help="The folder for DeepStream's nvinfer.")
@click.option("--labels", type=FILE, help="Class names, one a line.  [default: the source's]")
def package(
    triton: Path | None, deepstream: Path | None, labels: Path | None, **shared: Any
) -> None:
    """Write a built plan and its config for Triton or DeepStream.

    You can give a build's manifest (NAME.json) in place of a recipe. If the folder already holds a
    different plan, the new one is added as the next model version.

    \b
    Example:
      trtbuild package model.yaml --triton models
      trtbuild package build/detector.json --deepstream nvinfer
    """
    if not (triton or deepstream):
        raise click.UsageError("give --triton DIR, --deepstream DIR or both")
    if triton and deepstream and triton.resolve() == deepstream.resolve():
        raise click.UsageError("give --triton and --deepstream a folder each, not the same one")
    _run("package", shared, triton=triton, deepstream=deepstream, labels=labels)


@main.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@click.option("--accept-drift", is_flag=True, help="Report changed outputs without failing.")
@click.option(
    "--max-slowdown",
    type=parse_fraction,
    metavar="SHARE",
    default="10%",
    show_default=True,
    help="How much slower the new plan may be.",
)
@report_options
@json_option
@verbose_option
def compare(old: Path, new: Path, **options: Any) -> None:
    """Fail if a new build breaks an old one's callers, changes its outputs, or is slower.

    OLD and NEW are the manifests (NAME.json) of two builds, each in its build's output folder. Only
    the speed comparison needs a GPU.

    \b
    Example:
      trtbuild compare released/model.json build/model.json --markdown changes.md
    """
    from trtbuild.commands.compare import gate

    sys.exit(gate(old, new, **options))


@main.command()
@click.argument("model", required=False)
@click.option(
    "--trtexec", "line", metavar="LINE", help="A trtexec command, or - for standard input."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="The recipe to write, or - for standard output.  [default: NAME.yaml]",
)
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="A key under `model` to load it with, such as model.args.depth=4.",
)
@target_option
@click.option("--force", is_flag=True, help="Overwrite the recipe if it exists.")
def init(model: str | None, line: str | None, **options: Any) -> None:
    """Write a recipe for a model, or for a trtexec command.

    MODEL is an ONNX file, FILE.py:NAME, a file that torch saved, a hub name, or a checkpoint's
    folder. With --trtexec, MODEL replaces the command's --onnx. The command is never run.

    \b
    Example:
      trtbuild init model.onnx
      trtbuild init nets/model.py:Net --set model.args.depth=4
      trtbuild init sentence-transformers/all-MiniLM-L6-v2
      trtbuild init --trtexec 'trtexec --onnx=model.onnx --fp16 --shapes=x:8x3x224x224'
      trtbuild init --trtexec - < build.sh
    """
    if not model and line is None:
        raise click.UsageError("give an ONNX file or another model, or --trtexec LINE")

    from trtbuild.commands.init import write_recipe

    write_recipe(model, line, **options)


@main.command(context_settings=_PASSES_ON)
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "-o", "--output", type=FOLDER, default="recipes", show_default=True, help="The recipes' folder."
)
@click.option(
    "--module",
    "modules",
    metavar="NAME",
    multiple=True,
    help="Record only this module, such as Encoder or Encoder.backbone.",
)
@verbose_option
def record(program: tuple[str, ...], **options: Any) -> None:
    """Run a Python program, and write a recipe and samples for each of its costly torch modules.

    PROGRAM is a script or `-m MODULE`, and its arguments. Recording again widens the recipes'
    profiles, and never overwrites a recipe that was edited.

    \b
    Example:
      trtbuild record -- generate.py --prompt "a cat"
      trtbuild build recipes/*.yaml
    """
    from trtbuild.commands import programs

    sys.exit(programs.record(program, **options))


@main.command(context_settings=_PASSES_ON)
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--out", type=FOLDER, default="build", show_default=True, help="The builds' folder.")
@click.option(
    "--only", metavar="NAME", multiple=True, help="Use only builds with this name or glob."
)
@click.option(
    "--check", is_flag=True, help="Also make each call in torch, and compare and time both."
)
@click.option("--emulate", is_flag=True, help="Run the ONNX graphs on the CPU, not the plans.")
@click.option(
    "--fallback", is_flag=True, help="Make a call that no plan takes in torch, and count it."
)
@click.option("--keep-weights", is_flag=True, help="Leave the swapped modules' weights on the GPU.")
@verbose_option
def run(program: tuple[str, ...], **options: Any) -> None:
    """Run an unchanged Python program, with plans in place of the modules that were built.

    \b
    Example:
      trtbuild run -- generate.py --prompt "a dog"
      trtbuild run --check --emulate -- generate.py
    """
    from trtbuild.commands import programs

    sys.exit(programs.run(program, **options))


@main.command()
@click.argument("file", required=False, type=FILE)
@target_option
@json_option
@verbose_option
def inspect(file: Path | None, **options: Any) -> None:
    """Describe an ONNX file, a plan or, with no file, this machine.

    \b
    Example:
      trtbuild inspect model.onnx --target tensorrt-10.3
      trtbuild inspect build/model.plan
    """
    from trtbuild.commands.inspect import describe

    describe(file, **options)


@main.command()
@target_option
@click.option("--device", type=click.IntRange(0), default=0, help="The index of the GPU.")
@json_option
@verbose_option
def selftest(**options: Any) -> None:
    """Build and check small models on this machine, and print a table for a bug report.

    \b
    Example:
      trtbuild selftest > selftest.md
    """
    from trtbuild.commands.selftest import report

    sys.exit(report(**options))


@main.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for an editor's completion.

    \b
    Example:
      trtbuild schema > recipe.schema.json
    """
    from trtbuild.recipe.yaml.json_schema import schema_text

    click.echo(schema_text(), nl=False)


def _run(command: str, shared: dict[str, Any], **options: Any) -> None:
    """Run a command on every recipe that the command line names, and exit with its status."""
    from trtbuild.commands.actions import perform
    from trtbuild.commands.batch import Batch

    action = partial(perform, command, cache_dir=shared["cache_dir"], **options)
    named = [value for value in options.values() if isinstance(value, Path)]
    sys.exit(Batch(**shared).run(command, action, named))
