"""Translates trtexec's shapes, which are given per input, to a recipe's named dimensions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from trtbuild.errors import suggest
from trtbuild.graph.io.outline import Outline
from trtbuild.graph.sizes.dimension_guesses import axis_name, unique_axis_name
from trtbuild.records.graph import TensorSpec
from trtbuild.trtexec.arguments import TrtexecArguments, not_a
from trtbuild.trtexec.flags import BOUNDS

Shapes = dict[str, tuple[int, ...]]
Range = tuple[int, ...]
"""The sizes of one axis: its min, opt and max in the first profile, then in the next ones."""
# For each of min, opt and max: the order in which trtexec falls back on the three shape flags.
_FALLBACK_ORDER = ((0, 1, 2), (1, 2, 0), (2, 1, 0))


def translate_shapes(arguments: TrtexecArguments, outline: Outline | None) -> None:
    specs = {spec.name: spec for spec in outline.declared()} if outline else {}
    ranges = _ranges(arguments, outline)
    names = _DimensionNames(specs)
    inputs: dict[str, Any] = {}
    for name in sorted({**specs, **ranges}, key=lambda name: name not in ranges):
        spec, axes = specs.get(name), ranges.get(name)
        if spec and axes is not None and outline and name in outline.unranked:
            spec = spec.model_copy(update={"shape": (None,) * len(axes)})
        if spec and axes is None:
            axes = _default_ranges(spec, names, arguments)
        assert axes is not None
        declared = spec.shape if spec else (None,) * len(axes)
        if _fits(declared, axes):
            shape = list(names.for_axes(name, declared, axes))
            if spec is None or tuple(shape) != specs[name].shape:
                inputs[name] = {"shape": shape}
        elif spec and _is_shape_tensor(spec, len(axes)):
            inputs[name] = {"values": list(names.for_values(name, axes))}
        else:
            arguments.refusals.append(f"shapes: they do not fit the model's input {spec}")
    draft = arguments.draft
    draft.values["inputs"] = inputs
    draft.comments["inputs"] = "Axes that share a name always have the same size."
    draft.values["profiles"] = [
        {name: _span(sizes[at : at + 3]) for name, sizes in names.ranges.items()}
        for at in range(0, 3 * max(len(arguments.bounds), 1), 3)
        if names.ranges
    ]
    draft.comments["profiles"] = "The min, opt and max size of each dimension."


def sizes_by_dimension(
    arguments: TrtexecArguments, flag: str, outline: Outline | None
) -> dict[str, int]:
    """Return the shapes in a flag such as --optShapesCalib as {dimension name: size}.

    The names are those that `translate_shapes` gave to the dynamic axes.
    """
    named = {spec.name: spec.shape for spec in outline.declared()} if outline else {}
    for name, given in arguments.draft.values["inputs"].items():
        named[name] = given.get("values") or given["shape"]
    return {
        dimension: size
        for name, shape in _shapes(arguments, flag, arguments.values[flag], outline).items()
        for dimension, size in zip(named.get(name, ()), shape, strict=False)
        if isinstance(dimension, str)
    }


class _DimensionNames:
    """Names the dynamic axes. Two axes share a name only if their ranges match in every profile."""

    def __init__(self, specs: dict[str, TensorSpec]) -> None:
        self.ranges: dict[str, Range] = {}
        self._reserved = {name for spec in specs.values() for name in spec.dimensions}

    def for_axes(self, tensor: str, declared: Any, axes: list[Range]) -> Iterator[int | str]:
        largest = [max(sizes) for sizes in axes]
        for axis, (size, sizes) in enumerate(zip(declared, axes, strict=True)):
            if not isinstance(size, str) and len(set(sizes)) == 1:
                yield sizes[0]
            else:
                wanted = size or axis_name(tensor, largest, axis)
                is_taken = not size and wanted in self._reserved and wanted not in self.ranges
                yield self._claim(None if is_taken else wanted, tensor, axis, sizes)

    def for_values(self, tensor: str, axes: list[Range]) -> Iterator[int | str]:
        for index, sizes in enumerate(axes):
            yield sizes[0] if len(set(sizes)) == 1 else self._claim(None, tensor, index, sizes)

    def _claim(self, name: str | None, tensor: str, axis: int, sizes: Range) -> str:
        if name is None or self.ranges.get(name, sizes) != sizes:
            name = unique_axis_name(tensor, axis, self.ranges.keys() | self._reserved)
        self.ranges[name] = sizes
        return name


def _ranges(arguments: TrtexecArguments, outline: Outline | None) -> dict[str, list[Range]]:
    groups = arguments.bounds or {0: {}}
    if sorted(groups) != list(range(len(groups))):
        arguments.refuse("profile", "the indices must count up from 0")
    fixed = _shapes(arguments, "shapes", arguments.values.get("shapes", ""), outline)
    corners: list[Shapes] = []
    for _, group in sorted(groups.items()):
        given = [_shapes(arguments, flag, group.get(flag, ""), outline) for flag in BOUNDS]
        corners += [fixed | given[c] | given[b] | given[a] for a, b, c in _FALLBACK_ORDER]
    if fixed and arguments.bounds and all(name in given[0] | given[1] | given[2] for name in fixed):
        arguments.drop(("shapes",), "`trtbuild bench --shape` times one shape")
    ranges = {}
    for name in {name: 0 for corner in corners for name in corner}:
        shapes = [corner.get(name) for corner in corners]
        if None in shapes:
            arguments.refuse("profile", f"`{name}` needs a shape in every profile")
        elif len({len(shape or ()) for shape in shapes}) > 1:
            arguments.refusals.append(f"shapes: the shapes given for `{name}` differ in rank")
        else:
            ranges[name] = list(zip(*filter(None, shapes), strict=True))
    return ranges


def _shapes(arguments: TrtexecArguments, flag: str, text: str, outline: Outline | None) -> Shapes:
    known = [spec.name for spec in outline.inputs] if outline else []
    exact: Shapes = {}
    matched: Shapes = {}
    for name, value in arguments.pairs(flag, text):
        if not re.fullmatch(r"scalar|\d{1,10}([xX\xd7]\d{1,10})*", value):
            arguments.refuse(flag, not_a("shape", value, "write it like 1x3x224x224"))
            continue
        shape = tuple(map(int, re.findall(r"\d+", value)))
        if name in known or (outline is None and "*" not in name):
            exact[name] = shape
        elif outline is None:
            arguments.refuse(flag, f"`{name}` needs the model; pass the ONNX file to `init`")
        elif names := [each for each in known if matches(name, each)]:
            matched |= dict.fromkeys(names, shape)
        else:
            arguments.refuse(flag, f"the model has no input `{name}`; {suggest(name, known)}")
    return matched | exact


def matches(pattern: str, name: str) -> bool:
    """Return whether `name` matches a trtexec pattern, where only the first `*` is a wildcard."""
    head, star, tail = pattern.partition("*")
    return name.startswith(head) and name[len(head) :].endswith(tail) if star else name == pattern


def _default_ranges(
    spec: TensorSpec, names: _DimensionNames, arguments: TrtexecArguments
) -> list[Range]:
    """Return the size range of each axis of an input that the trtexec command gives no shape for.

    A dynamic axis gets the range of another input's axis of the same name, and otherwise size 1.
    """
    count = 3 * max(len(arguments.bounds), 1)
    if any(not isinstance(size, int) and size not in names.ranges for size in spec.shape):
        arguments.draft.warnings.append(
            f"the command gives no shape for {spec}, so it is fixed at 1s, as trtexec does"
        )
    return [
        (size,) * count if isinstance(size, int) else names.ranges.get(size or "", (1,) * count)
        for size in spec.shape
    ]


def _fits(declared: Any, axes: list[Range]) -> bool:
    return len(declared) == len(axes) and all(
        not isinstance(size, int) or set(sizes) == {size}
        for size, sizes in zip(declared, axes, strict=True)
    )


def _is_shape_tensor(spec: TensorSpec, count: int) -> bool:
    """Return whether an input could be a shape tensor of `count` elements.

    For a shape tensor, trtexec's shape flags give its values and not its shape.
    """
    sizes = [size for size in spec.shape if isinstance(size, int)]
    is_vector = len(sizes) == len(spec.shape) <= 1
    return spec.dtype in ("int32", "int64") and is_vector and math.prod(sizes) == count


def _span(sizes: Range) -> int | list[int]:
    return sizes[0] if len(set(sizes)) == 1 else list(sizes)
