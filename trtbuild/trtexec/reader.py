"""Converts a trtexec command to a draft recipe, for `trtbuild init --trtexec`."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

from trtbuild.graph.io.outline import read_outline
from trtbuild.recipe.yaml.draft import Draft
from trtbuild.targets.target import installed_release, resolve
from trtbuild.trtexec.arguments import TrtexecArguments
from trtbuild.trtexec.builder_flags import translate_options
from trtbuild.trtexec.dimension_steps import add_steps
from trtbuild.trtexec.precision_flags import translate_precision
from trtbuild.trtexec.shape_flags import translate_shapes
from trtbuild.trtexec.shell import find_command


def read_command(
    text: str, folder: Path = Path(), model: Path | None = None, target: str = "auto"
) -> Draft:
    """Return a draft recipe for the trtexec command in `text`.

    `folder` is where the recipe will be saved. `model`, if given, overrides --onnx.
    """
    arguments = TrtexecArguments(find_command(text), folder)
    values, draft = arguments.values, arguments.draft
    if model is None and "onnx" not in arguments:
        arguments.refuse("onnx", "it is missing; add it, or pass the ONNX file to `init`")
        arguments.raise_refusals()
    path = model or arguments.find(values["onnx"])
    outline = read_outline(path) if model or os.path.isfile(path) else None  # noqa: PTH113
    if outline is None:
        draft.warnings.append(
            f"there is no {path} here, so the shapes are unchecked; fix `model.onnx`, or pass the "
            "ONNX file to `init`"
        )
    plan = PureWindowsPath(values.get("saveEngine", "")).stem
    draft.values["name"] = plan if plan and not {"$", "%"} & set(plan) else path.stem
    draft.values["model"] = {"onnx": arguments.written(path)}
    translate_shapes(arguments, outline)
    translate_precision(arguments, outline)
    translate_options(arguments, for_rtx=_choose_target(arguments, target))
    arguments.raise_refusals()
    if outline:
        add_steps(draft, path, outline)
    return draft


def _choose_target(arguments: TrtexecArguments, target: str) -> bool:
    """Set the draft's `target`, and return whether it builds for TensorRT-RTX."""
    draft = arguments.draft
    if target == "auto":
        if arguments.command.is_rtx or arguments.given("computeCapabilities", "useGpu"):
            target = "rtx"
        elif arguments.values.get("useDLACore", "-1") != "-1":
            target = "tensorrt"
    is_rtx = resolve(target).flavor == "rtx"
    if target != "auto":
        draft.values["target"] = target
        return is_rtx
    is_rtx = is_rtx and installed_release("rtx") is not None
    if is_rtx:
        draft.warnings.append(
            "this machine builds with TensorRT-RTX, whose plans mainline TensorRT cannot load; "
            "for a mainline plan, run `init` with --target tensorrt"
        )
    return is_rtx
