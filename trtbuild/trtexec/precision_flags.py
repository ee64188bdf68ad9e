"""The precision flags. They allowed TensorRT a type; a recipe puts it in the graph."""

from __future__ import annotations

import glob
import os

from trtbuild.graph.io.outline import Outline
from trtbuild.recipe.schema.fields import dtype_name
from trtbuild.trtexec import flags
from trtbuild.trtexec.arguments import TrtexecArguments
from trtbuild.trtexec.shape_flags import matches, sizes_by_dimension

_ABOVE = {"fp32": (), "fp16": ("fp32",), "bf16": ("fp32",), "int8": ("fp32", "fp16")}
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
        arguments.drop(overridden, "without effect beside --stronglyTyped; see `precision`")
    else:
        precision = _precision(arguments, outline)
        draft.values["precision"] = None if precision == "fp32" else precision
        _keep(arguments, precision, outline)
    _bindings(arguments, outline)


def _precision(arguments: TrtexecArguments, outline: Outline | None) -> str:
    is_quantized = outline is not None and outline.is_quantized
    has_own = "the model's own Q/DQ nodes say what is quantized"
    lacks_own = "it needs Q/DQ nodes in the model; `precision: fp8` and `data` would add them"
    arguments.drop(("fp8", "int4"), has_own if is_quantized else lacks_own)
    if arguments.given("int8", "best") and not is_quantized:
        _calibration(arguments, outline)
        return "int8"
    arguments.drop(("int8", *flags.CALIBRATION), has_own if is_quantized else "it needs --int8")
    if arguments.given("fp16", "best"):
        arguments.drop(("bf16",), "a recipe has one `precision`")
        return "fp16"
    return "bf16" if "bf16" in arguments else "fp32"


def _calibration(arguments: TrtexecArguments, outline: Outline | None) -> None:
    draft, calibration = arguments.draft, arguments.draft.section("calibration")
    draft.comments["precision"] = "What is not quantized runs in fp16."
    arguments.drop(("bf16",), "a recipe has one `precision`")
    arguments.drop(flags.CALIBRATION[2:], "only the opt shape matters to calibration")
    if "optShapesCalib" in arguments:
        calibration["profile"] = sizes_by_dimension(arguments, "optShapesCalib", outline)
    cache = arguments.find(arguments.values["calib"]) if "calib" in arguments else None
    if cache and (os.path.isfile(cache) or outline is None):  # noqa: PTH113 (which never raises)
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
            higher = [each for each in _ABOVE[precision] if each in types.lower().split("+")]
            if not higher:
                draft.drop(f"{pattern}:{types}", f"`keep` only holds layers above {precision}")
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
                arguments.refuse(flag, "it needs the model; name its file after `init`")
            bindings["float32"] = "float16"
        else:
            specs = outline.inputs if flag.startswith("input") else outline.outputs
            if len(dtypes) not in (1, len(specs)):
                arguments.refuse(flag, f"it has {len(dtypes)} entries for {len(specs)} tensors")
            for spec, dtype in zip(specs, dtypes * len(specs), strict=False):
                # One entry for all tensors is not meant to make floats of indices.
                is_same_kind = ("float" in dtype) == ("float" in spec.dtype)
                is_meant = len(dtypes) == len(specs) or is_same_kind
                if dtype and dtype != spec.dtype and is_meant:
                    bindings[spec.name] = dtype


def _dtypes(arguments: TrtexecArguments, flag: str) -> list[str]:
    """One for each entry; empty where the entry has none, as on TensorRT 11."""
    dtypes = []
    for entry in filter(None, arguments.values.get(flag, "").lower().split(",")):
        kind, _, layouts = entry.rpartition(":")
        dtypes.append(dtype_name(kind))
        if "chw" not in layouts.split("+"):
            arguments.refuse(flag, f"a plan's bindings are linear (chw), never `{layouts}`")
        elif kind and dtypes[-1] not in _BINDABLE:
            arguments.refuse(flag, f"a plan's bindings are never `{kind}`")
    return dtypes
