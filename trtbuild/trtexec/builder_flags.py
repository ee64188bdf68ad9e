"""Translates trtexec's builder flags to the keys of a recipe's `builder` section."""

from __future__ import annotations

import re
from typing import Any

from trtbuild.trtexec import flags
from trtbuild.trtexec.arguments import TrtexecArguments, not_a

MIB = 1 << 20
_MAINLINE_ONLY = {
    "version_compatible": ("--versionCompatible", "TensorRT-RTX ships no lean runtime to embed"),
    "timing_cache": ("--timingCacheFile", "TensorRT-RTX times no kernels while it builds"),
    "hardware_compatibility": ("--hardwareCompatibilityLevel", "TensorRT-RTX plans are portable"),
}


def translate_options(arguments: TrtexecArguments, *, for_rtx: bool) -> None:
    values, draft = arguments.values, arguments.draft
    level = arguments.choice("hardwareCompatibilityLevel", *flags.HARDWARE_LEVELS) or "none"
    verbosities = "none", "layer_names_only", "default", "detailed", "verbose"
    capabilities = values.get("computeCapabilities", "current" if "useGpu" in arguments else "")
    cache = values.get("timingCacheFile")
    options: dict[str, Any] = {
        "workspace": _workspace(arguments),
        **{key: flag in arguments for flag, key in flags.BUILDER_SWITCHES.items()},
        "sparsity": _sparsity(arguments),
        "layer_details": arguments.choice("profilingVerbosity", *verbosities) in verbosities[3:],
        "hardware_compatibility": None if level == "none" else flags.HARDWARE_LEVELS[level],
        "compute_capabilities": list(filter(None, capabilities.split(","))),
        "timing_cache": cache and arguments.written(arguments.find(cache)),
        "plugins": [arguments.written(arguments.find(path)) for path in arguments.plugins],
        "dla": _dla(arguments),
    }
    options["strip_weights"] |= bool(arguments.given("weightless", "stripAllWeights"))
    options["refit"] |= "stripAllWeights" in arguments
    builder = draft.section("builder")
    builder |= {key: value for key, value in options.items() if value}
    if "noTF32" in arguments:
        builder["tf32"] = False
    if "heuristic" in arguments:
        builder["optimization_level"] = 2
    for flag, key in flags.BUILDER_NUMBERS.items():
        if (number := arguments.number(flag)) is not None and number != -1:  # -1 means the default.
            builder[key] = number
    if arguments.choice("runtimePlatform", "SameAsBuild", "WindowsAMD64") == "WindowsAMD64":
        arguments.refuse("runtimePlatform", "trtbuild builds only for the current platform")
    if for_rtx:
        for key, (flag, reason) in _MAINLINE_ONLY.items():
            if builder.pop(key, None):
                draft.drop(flag, f"{reason}; `target: tensorrt` takes `builder.{key}`")


def _workspace(arguments: TrtexecArguments) -> str | None:
    sizes = [("workspace", arguments.values["workspace"])] if "workspace" in arguments else []
    for pool, size in arguments.pairs("memPoolSize"):
        if pool == "workspace":
            sizes.append(("memPoolSize", size))
        else:
            arguments.draft.drop(f"--memPoolSize={pool}", "only the workspace can be limited")
    if not sizes:
        return None
    flag, text = sizes[-1]
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmg]?)(i?b)?", text.lower())):
        arguments.refuse(flag, not_a("size", text, "write it like 4096 or 4G"))
        return None
    number, unit, suffix = match.groups()
    size = round(float(number) * 1024 ** (" kmg".index(unit) if unit else 0 if suffix else 2))
    if unit and suffix:
        arguments.draft.warnings.append(
            f"trtexec 10.1 and later read `{text}` as {number} bytes, since only the last letter "
            "is the unit; the recipe has the size that was meant"
        )
    elif unit == "g":
        arguments.draft.warnings.append(f"trtexec 8.6 read `{text}` as {number} MiB, not GiB")
    if size < MIB:
        arguments.draft.drop(f"--{flag}", f"a workspace of {size} bytes is too small")
        return None
    units = ((1024 * MIB, "GiB"), (MIB, "MiB"), (1, "B"))
    return next(f"{size // each}{name}" for each, name in units if size % each == 0)


def _sparsity(arguments: TrtexecArguments) -> bool:
    mode = arguments.choice("sparsity", "disable", "enable", "force")
    if mode == "force":
        arguments.draft.warnings.append(
            "--sparsity=force overwrote the weights, for timing only; `builder.sparsity` keeps them"
        )
    return mode in ("enable", "force")


def _dla(arguments: TrtexecArguments) -> dict[str, Any] | None:
    core = arguments.number("useDLACore")
    if core is None or core < 0:
        arguments.drop(("allowGPUFallback",), "it needs --useDLACore")
        return None
    return {"core": core, "gpu_fallback": "allowGPUFallback" in arguments}
