"""Guesses names and ranges for dynamic dimensions when the user has given none."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from trtbuild.errors import RecipeError, listed
from trtbuild.graph.io.outline import Outline
from trtbuild.recipe.dim_expressions import names_in

_SPATIAL = ("depth", "height", "width")


def axis_name(tensor: str, shape: Sequence[object], axis: int) -> str:
    """Return the conventional name of an input axis, such as `batch`, `sequence` or `height`."""
    if axis == 0:
        return "batch"
    if len(shape) == 2 or (len(shape) == 3 and axis == 1):
        return "sequence"
    if len(shape) in (4, 5):
        channels_last = shape[-1] in (1, 3, 4) and shape[1] not in (1, 3, 4)
        spatial = range(1, len(shape) - 1) if channels_last else range(2, len(shape))
        if axis in spatial:
            return _SPATIAL[axis - spatial.stop]
    return unique_axis_name(tensor, axis)


def unique_axis_name(tensor: str, axis: int, taken: Collection[object] = ()) -> str:
    name = re.sub(r"\W+", "_", f"{tensor}_{axis}")
    name = f"input_{name}" if name[0].isdigit() else name
    while name in taken:
        name += "_"
    return name


def guess_profile(outline: Outline) -> tuple[dict[str, Any], dict[str, Any]]:
    """Guess the `inputs` section and one profile of a recipe for an ONNX file."""
    if outline.unranked:
        raise RecipeError(
            f"the ONNX file gives no shape for {listed(sorted(outline.unranked))}",
            fix="give one with --trtexec 'trtexec --shapes=NAME:1x3x224x224'",
        )
    inputs: dict[str, Any] = {}
    profile: dict[str, Any] = {}
    is_batched = any(spec.shape and type(spec.shape[0]) is not int for spec in outline.declared())
    for spec in outline.declared():
        shape = list(spec.shape)
        # If another input is batched, [fixed, dynamic, fixed] is an RNN state: [layers, batch,
        # width].
        is_state = is_batched and [type(size) is int for size in shape] == [True, False, True]
        for axis, size in enumerate(spec.shape):
            role = "batch" if is_state else axis_name(spec.name, spec.shape, axis)
            if size is None:
                shape[axis] = size = unique_axis_name(spec.name, axis) if role in shape else role
            for name in names_in(size, ()):
                profile.setdefault(name, _sizes("batch" if "batch" in name.lower() else role))
        if None in spec.shape:
            inputs[spec.name] = {"shape": shape}
    return inputs, profile


def _sizes(role: str) -> Any:
    if role == "batch":
        return [1, 4, 8]
    if role in _SPATIAL:  # Most CNNs downsample by 32.
        return {"min": 64, "opt": 224, "max": 512, "step": 32}
    return [16, 128, 512]
