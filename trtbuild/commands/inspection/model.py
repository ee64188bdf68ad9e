"""Describes an ONNX file for `trtbuild inspect`.

It reports the contents, how trtbuild would rewrite the graph, and which nodes TensorRT rejects.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Literal

from rich import filesize

from trtbuild.cache.store import Cache
from trtbuild.diagnosis.building import parser_blockers
from trtbuild.errors import TrtbuildError, listed
from trtbuild.graph.io import files
from trtbuild.graph.io.outline import Outline, read_outline
from trtbuild.graph.sizes.dimension_guesses import guess_profile
from trtbuild.passes.framework import Context
from trtbuild.passes.registry import PASSES
from trtbuild.passes.runner import run_passes
from trtbuild.profiles.signature import refine
from trtbuild.recipe import load_recipe
from trtbuild.records import Record
from trtbuild.records.graph import PassReport
from trtbuild.records.manifest import Bindings
from trtbuild.report.wording import pass_notes
from trtbuild.targets.target import Target, require_installed, resolve


class Rejection(Record):
    op: str
    node: str
    cause: str
    fix: str


class ModelSummary(Record):
    kind: Literal["onnx"] = "onnx"
    bytes: int
    producer: str
    opset: int
    parameters: int
    ops: dict[str, int]
    bindings: Bindings
    target: str
    passes: tuple[PassReport, ...] | None = None
    rejected: tuple[Rejection, ...] | None = None
    """The nodes of the original file that TensorRT's parser rejects. None if it did not run."""
    still_rejected: tuple[Rejection, ...] | None = None
    """The nodes that the parser still rejects after the passes have run."""
    warnings: tuple[str, ...] = ()

    def rows(self) -> Iterator[tuple[str, str]]:
        yield "size", f"{filesize.decimal(self.bytes)}, {self.parameters:,} parameters"
        yield (
            "opset",
            f"{self.opset}, written by {self.producer}" if self.producer else str(self.opset),
        )
        yield from (("input", str(spec)) for spec in self.bindings.inputs)
        yield from (("output", str(spec)) for spec in self.bindings.outputs)
        counts = (f"{count} {op}" for op, count in self.ops.items())
        yield "nodes", f"{sum(self.ops.values())}: {listed(counts, 12)}"
        yield "target", self.target
        yield from _parser_rows("original", self.rejected, advise=False)
        for report in self.passes or ():
            if notes := pass_notes(report, declined=self.still_rejected != ()):
                yield "pass", f"{report.name}: {'; '.join(notes)}"
        yield from _parser_rows("patched", self.still_rejected, advise=True)
        yield from (("warning", warning) for warning in self.warnings)


def _parser_rows(
    label: str, found: tuple[Rejection, ...] | None, *, advise: bool
) -> Iterator[tuple[str, str]]:
    if not found:
        yield label, "not parsed" if found is None else "the parser accepts it"
        return
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in found:
        alike.setdefault((each.op, each.cause, each.fix), []).append(f"`{each.node}`")
    for (op, cause, fix), nodes in alike.items():
        text = f"rejects {op} {listed(nodes, 3)}: {cause}"
        yield label, f"{text}\nfix: {fix}" if advise else text


def inspect_model(path: Path, target_name: str) -> ModelSummary:
    target = resolve(load_recipe(path, {"name": "model", "target": target_name}).target)
    outline = read_outline(path)
    parts = [path, *(path.parent / name for name in outline.external_files)]
    warnings: list[str] = []
    passes = rejected = still_rejected = None
    with Cache() as cache:
        patched = cache.scratch() / "patched.onnx"
        parse = partial(_rejections, target=target, scratch=patched.parent, warnings=warnings)
        try:
            passes = _patch(path, outline, target, patched)
        except TrtbuildError as error:
            warnings.append(f"the passes did not run: {error.what}")
        try:
            require_installed(target)
            rejected = parse(path)
            still_rejected = None if passes is None else parse(patched)
        except TrtbuildError as error:
            warnings.append(f"TensorRT's parser could not be run: {error.what}")
    return ModelSummary(
        bytes=sum(part.stat().st_size for part in parts if part.is_file()),
        producer=outline.producer,
        opset=outline.opset,
        parameters=outline.parameters,
        ops=dict(outline.ops.most_common()),
        bindings=Bindings(inputs=tuple(outline.declared()), outputs=outline.outputs),
        target=str(target),
        passes=passes,
        rejected=rejected,
        still_rejected=still_rejected,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _patch(path: Path, outline: Outline, target: Target, patched: Path) -> tuple[PassReport, ...]:
    """Apply trtbuild's graph rewrites to an ONNX file, save it as `patched`, and report on each.

    There is no recipe, so the optimization profile is guessed as `trtbuild init` would guess it.
    """
    inputs, profile = guess_profile(outline)
    recipe = load_recipe(path, {"name": "model", "inputs": inputs, "profiles": [profile]})
    graph, specs = files.load(path), refine(outline.declared(), recipe.inputs)
    for tensor, spec in zip(graph.inputs, specs, strict=True):
        tensor.shape = list(spec.shape)
    reports = run_passes(graph, PASSES, Context(target, specs, recipe.profiles))
    files.save(graph, patched)
    return tuple(reports)


def _rejections(
    path: Path, target: Target, scratch: Path, warnings: list[str]
) -> tuple[Rejection, ...]:
    found = parser_blockers(path, target, scratch)
    if not found.is_complete:
        warnings.append("the parser may reject more than is listed")
    return tuple(Rejection.model_validate(asdict(blocker)) for blocker in found.blockers)
