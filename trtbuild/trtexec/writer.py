"""Writes a trtexec command that builds the exported ONNX file where trtbuild is not installed."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from trtbuild.profiles.buckets import list_buckets
from trtbuild.profiles.optimization import corner, plan_profiles, with_constants_fixed
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import Target, resolve
from trtbuild.trtexec import flags

_FORMATS = {"float32": "fp32", "float16": "fp16", "int32": "int32"}


class Inexpressible(Exception):
    """Raised when no trtexec command can build a recipe. The message says why."""


def command_line(recipe: Recipe, manifest: Manifest, out: Path) -> str:
    """Return the trtexec command for an exported graph, quoted for a POSIX shell."""
    target = resolve(manifest.target)
    words = [
        "tensorrt_rtx" if target.flavor == "rtx" else "trtexec",
        f"--onnx={(out / manifest.files['onnx'].name).as_posix()}",
        f"--saveEngine={(out / f'{manifest.name}.plan').as_posix()}",
        *_types(manifest, target, for_dla=recipe.builder.dla is not None),
        *_profiles(recipe, manifest, target),
        *_options(recipe.builder),
        *_attention(manifest, target),
        "--skipInference",
    ]
    return shlex.join(words)


def _types(manifest: Manifest, target: Target, *, for_dla: bool) -> Iterator[str]:
    if target.has("strongly_typed_dla" if for_dla else "strong_typing"):
        if target.has("weak_typing"):
            yield "--stronglyTyped"
        return
    if for_dla and not target.has("weakly_typed_dla"):
        raise Inexpressible(f"{target} has no DLA")
    if for_dla and manifest.arithmetic in ("bf16", "fp8", "int4"):
        raise Inexpressible(f"a DLA has no {manifest.arithmetic}")
    # A weakly typed build needs flags that allow the graph's types and pin its fp32 layers.
    yield from {"fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}.get(manifest.arithmetic, [])
    kept = manifest.precision.kept if manifest.precision else ()
    if layers := [f"{_name(each.node)}:fp32" for each in kept if each.precision == "fp32"]:
        yield from ("--precisionConstraints=obey", f"--layerPrecisions={','.join(layers)}")
    for side, specs in (("input", manifest.bindings.inputs), ("output", manifest.bindings.outputs)):
        dtypes = [spec.dtype for spec in specs]
        if "float16" in dtypes and set(dtypes) <= _FORMATS.keys():
            yield f"--{side}IOFormats={','.join(f'{_FORMATS[each]}:chw' for each in dtypes)}"


def _attention(manifest: Manifest, target: Target) -> Iterator[str]:
    """Yield the flag that lets Attention nodes build on a GPU with no fused kernel for them."""
    is_fused = any(each.name == "fuse_attention" and each.changes for each in manifest.passes)
    if is_fused and target.flavor != "rtx" and target.since(10, 16):
        yield "--decomposableAttentions=*"


def _profiles(recipe: Recipe, manifest: Manifest, target: Target) -> Iterator[str]:
    inputs = with_constants_fixed(manifest.bindings.inputs, recipe.profiles)
    bounded = [spec for spec in inputs if spec.dimensions or spec.values]
    # `auto` chooses buckets by timing, which trtexec cannot do, so only listed ones are kept.
    listed = "off" if recipe.builder.buckets == "auto" else recipe.builder.buckets
    buckets = list_buckets(listed, recipe.profiles, ())
    planned = plan_profiles(
        recipe.profiles,
        buckets,
        specialize=bool(recipe.builder.specialize),
        repeat=recipe.builder.repeat_ranges,
    )
    profiles = [each.dimensions for each in planned] or [{}]
    if not bounded:
        return
    if len(profiles) > 1 and not target.since(10):
        raise Inexpressible("trtexec 8.6 takes one profile")
    for index, profile in enumerate(profiles):
        if len(profiles) > 1:
            yield f"--profile={index}"
        for flag in flags.BOUNDS:
            sizes = corner(profile, flag[:3])
            yield f"--{flag}={','.join(_shape(spec, sizes) for spec in bounded)}"


def _shape(spec: TensorSpec, sizes: dict[str, int]) -> str:
    numbers = spec.values_at(sizes) if spec.values else spec.shape_at(sizes)
    return f"{_name(spec.name)}:{'x'.join(map(str, numbers))}"


def _name(name: str) -> str:
    if "," in name or not name.isprintable():
        raise Inexpressible(f"trtexec cannot read the name {name!r}")
    return f"'{name}'" if ":" in name or "'" in name else name


def _options(options: Builder) -> Iterator[str]:
    given = options.model_dump(exclude_defaults=True)
    if options.workspace:  # Only MiB without a unit means the same in every trtexec release.
        yield f"--memPoolSize=workspace:{options.workspace / (1 << 20):.7f}".rstrip("0").rstrip(".")
    yield from (f"--{flag}" for flag, key in flags.BUILDER_SWITCHES.items() if key in given)
    yield from (f"--{f}={given[key]}" for f, key in flags.BUILDER_NUMBERS.items() if key in given)
    if not options.tf32:
        yield "--noTF32"
    if options.sparsity:
        yield "--sparsity=enable"
    if options.layer_details:
        yield "--profilingVerbosity=detailed"
    for level, name in flags.HARDWARE_LEVELS.items():
        if given.get("hardware_compatibility") == name:
            yield f"--hardwareCompatibilityLevel={level}"
    if "current" in options.compute_capabilities:
        yield "--useGpu"
    elif options.compute_capabilities:
        yield f"--computeCapabilities={','.join(options.compute_capabilities).replace('.', '')}"
    if options.timing_cache:
        yield f"--timingCacheFile={_portable(options.timing_cache)}"
    yield from (f"--staticPlugins={_portable(library)}" for library in options.plugins)
    if options.dla:
        yield f"--useDLACore={options.dla.core}"
        if options.dla.gpu_fallback:
            yield "--allowGPUFallback"


def _portable(path: Path) -> str:
    """Return a path for the command line: `./relative` if under the working directory.

    The `./` is needed because dlopen looks for a bare file name on the library search path.
    """
    here = Path.cwd()
    return (
        f"./{path.relative_to(here).as_posix()}" if path.is_relative_to(here) else os.fspath(path)
    )
