"""Translates trtexec's precision flags to a recipe's `precision`, `keep` and `bindings`."""

from __future__ import annotations

import glob
import os

from trtbuild.graph.io.outline import Outline
from trtbuild.recipe.schema.fields import dtype_name
from trtbuild.trtexec import flags
from trtbuild.trtexec.arguments import TrtexecArguments
from trtbuild.trtexec.shape_flags import matches, sizes_by_dimension

_HIGHER_PRECISIONS = {"fp32": (), "fp16": ("fp32",), "bf16": ("fp32",), "int8": ("fp32", "fp16")}
_BINDABLE = ("float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")


def translate_precision(arguments: TrtexecArguments, outline: Outline | None) -> None:
    draft = arguments.draft
    if removed := arguments.given(*flags.REMOVED_IN_11):
        draft.warnings.append(
            f"TensorRT 11 removed {', '.join(removed)}; the recipe puts the precision into the "
            "graph, which works on every release"
        )
    if "stronglyTyped" in arguments:
        draft.drop("--stronglyTyped", "every build is strongly typed")
        overridden = (*flags.PRECISIONS, *flags.CALIBRATION, *flags.LAYER_TYPES)
        arguments.drop(overridden, "it has no effect with --stronglyTyped; see `precision`")
    else:
        precision = _precision(arguments, outline)
        draft.values["precision"] = None if precision == "fp32" else precision
        _keep(arguments, precision, outline)
    _bindings(arguments, outline)


def _precision(arguments: TrtexecArguments, outline: Outline | None) -> str:
    is_quantized = outline is not None and outline.is_quantized
    already_quantized = "the model's own Q/DQ nodes say what is quantized"
    not_quantized = "it needs Q/DQ nodes in the model; `precision: fp8` and `data` would add them"
    arguments.drop(("fp8", "int4"), already_quantized if is_quantized else not_quantized)
    if arguments.given("int8", "best") and not is_quantized:
        _calibration(arguments, outline)
        return "int8"
    arguments.drop(
        ("int8", *flags.CALIBRATION), already_quantized if is_quantized else "it needs --int8"
    )
    if arguments.given("fp16", "best"):
        arguments.drop(("bf16",), "a recipe has one `precision`")
        return "fp16"
    return "bf16" if "bf16" in arguments else "fp32"


def _calibration(arguments: TrtexecArguments, outline: Outline | None) -> None:
    draft, calibration = arguments.draft, arguments.draft.section("calibration")
    draft.comments["precision"] = "Layers that are not quantized run in fp16."
    arguments.drop(("bf16",), "a recipe has one `precision`")
    arguments.drop(flags.CALIBRATION[2:], "only the opt shape matters to calibration")
    if "optShapesCalib" in arguments:
        calibration["profile"] = sizes_by_dimension(arguments, "optShapesCalib", outline)
    cache = arguments.find(arguments.values["calib"]) if "calib" in arguments else None
    if cache and (os.path.isfile(cache) or outline is None):  # noqa: PTH113 (os.path never raises.)
        calibration["cache"] = arguments.written(cache)
        return
    cause = (
        f"there is no {cache}" if cache else f"{arguments.given('best', 'int8')[0]} has no --calib"
    )
    draft.warnings.append(
        f"{cause}, so trtexec's int8 scales were not calibrated, and its plan was good for timing "
        "only; add `data` with real samples, which this recipe needs before it builds"
    )


def _keep(arguments: TrtexecArguments, precision: str, outline: Outline | None) -> None:
    if arguments.choice("precisionConstraints", "none", "prefer", "obey") in (None, "none"):
        arguments.drop(flags.LAYER_TYPES, "trtexec ignored layer types without obey or prefer")
        return
    draft, keep = arguments.draft, arguments.draft.section("keep")
    arguments.drop(flags.LAYER_TYPES[:1], "`keep` is always obeyed")
    for flag in flags.LAYER_TYPES[1:]:
        for pattern, types in arguments.pairs(flag):
            higher = [
                each for each in _HIGHER_PRECISIONS[precision] if each in types.lower().split("+")
            ]
            if not higher:
                draft.drop(
                    f"{pattern}:{types}", f"`keep` takes only precisions higher than {precision}"
                )
            elif outline and not any(matches(pattern, name) for name, _ in outline.nodes):
                draft.drop(f"{pattern}:{types}", "the model has no such node")
            else:
                key = "*".join(map(glob.escape, pattern.split("*", 1)))
                keep[key] = "fp32" if keep.get(key) == "fp32" else higher[0]


def _bindings(arguments: TrtexecArguments, outline: Outline | None) -> None:
    bindings = arguments.draft.section("bindings")
    sides = {flag: _dtypes(arguments, flag) for flag in ("inputIOFormats", "outputIOFormats")}
    for flag, dtypes in sides.items():
        if not any(dtypes):
            arguments.drop((flag,), "bindings are always linear")
        elif outline is None:
            if not all(each == ["float16"] for each in sides.values()):
                arguments.refuse(flag, "it needs the model; pass the ONNX file to `init`")
            bindings["float32"] = "float16"
        else:
            specs = outline.inputs if flag.startswith("input") else outline.outputs
            if len(dtypes) not in (1, len(specs)):
                arguments.refuse(flag, f"it has {len(dtypes)} entries for {len(specs)} tensors")
            for spec, dtype in zip(specs, dtypes * len(specs), strict=False):
                # A single entry applies to all tensors, but must not turn indices into floats.
                is_same_kind = ("float" in dtype) == ("float" in spec.dtype)
                applies = len(dtypes) == len(specs) or is_same_kind
                if dtype and dtype != spec.dtype and applies:
                    bindings[spec.name] = dtype


def _dtypes(arguments: TrtexecArguments, flag: str) -> list[str]:
    """Return the dtypes listed in --inputIOFormats or --outputIOFormats, with "" where omitted."""
    dtypes = []
    for entry in filter(None, arguments.values.get(flag, "").lower().split(",")):
        kind, _, layouts = entry.rpartition(":")
        dtypes.append(dtype_name(kind))
        if "chw" not in layouts.split("+"):
            arguments.refuse(flag, f"a plan's bindings must be linear (chw), not `{layouts}`")
        elif kind and dtypes[-1] not in _BINDABLE:
            arguments.refuse(flag, f"a plan's bindings cannot be `{kind}`")
    return dtypes
