"""The `trtbuild` command: parses, calls the library, renders, exits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

import trtbuild
from trtbuild.commands.options import force_option, recipe_options, sizes


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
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
    """Write NAME.onnx, patched for the target and checked against the model.

    \b
    Example:
      trtbuild export model.yaml --set target=tensorrt-10.3
    """
    _run(partial(trtbuild.export, force=force), shared, writes=True)


@main.command()
@recipe_options
@force_option
@click.option("--tune", is_flag=True, help="Time variants on the GPU, and keep the fastest.")
def build(force: bool, tune: bool, **shared: Any) -> None:
    """Export, write NAME.plan, and check the plan if there is a GPU.

    \b
    Example:
      trtbuild build model.yaml --set precision=fp16
    """
    _run(partial(trtbuild.build, force=force, tune=tune), shared, writes=True)


@main.command()
@recipe_options
@click.option("--plan", type=click.Path(path_type=Path), help="A plan that was built elsewhere.")
def verify(plan: Path | None, **shared: Any) -> None:
    """Run the plan on the GPU, and compare it with onnxruntime.

    \b
    Example:
      trtbuild verify model.yaml --plan other.plan
    """
    _run(partial(trtbuild.verify, plan=plan), shared, writes=False)


@main.command()
@recipe_options
@click.option(
    "--shape",
    "shapes",
    type=sizes,
    metavar="NAME=SIZE,...",
    multiple=True,
    help="A shape to time.  [default: each profile's opt]",
)
@click.option("--layers", is_flag=True, help="Time each layer, and name its modules.")
def bench(shapes: tuple[dict[str, int], ...], layers: bool, **shared: Any) -> None:
    """Measure the plan's latency, throughput and memory on the GPU.

    \b
    Example:
      trtbuild bench model.yaml --shape batch=4,sequence=256 --layers
    """
    _run(partial(trtbuild.bench, shapes=shapes, layers=layers), shared, writes=False)


def _run(action: Callable[..., Any], shared: dict[str, Any], *, writes: bool) -> None:
    from trtbuild.commands.batch import Batch
    from trtbuild.report.terminal import print_summary

    batch = Batch(**shared)
    batch.run(
        partial(action, out=batch.out, cache_dir=batch.cache_dir),
        partial(print_summary, out=batch.out if writes else None, verbose=batch.verbose),
    )
