"""On a GPU, keeps int8 or fp8 only in the layers where it measures faster than fp16.

Quantizing a layer's input costs a kernel or a slower epilogue, which a small layer cannot repay.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import progress
from trtbuild.errors import AccuracyError, ModelError, first_line
from trtbuild.pipeline.optimize import tuning
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.recipe.precision import Precision
from trtbuild.records import Record
from trtbuild.records.latency import MIN_SPEEDUP
from trtbuild.records.manifest import Manifest
from trtbuild.records.precision import LayerPrecision, SlowerLayers

if TYPE_CHECKING:
    from trtbuild.engine.worker.timing import ProfiledLayer

_LEAST_GAIN_MS = 0.02  # A smaller difference is within the cost of launching a plan.
Regions = tuple[SlowerLayers, ...]
Times = tuple[float, float]


class _Chosen(Record):
    slower: Regions


def where_they_pay(pipeline: Pipeline) -> Pipeline:
    """Return the fastest pipeline that passes: all in 8 bits, in some regions, or in none."""
    recipe, context, report = pipeline.recipe, pipeline.context, pipeline.lowered.record.precision
    is_asked = recipe.precision in (Precision.INT8, Precision.FP8) and recipe.calibration.if_faster
    # A model that came with Q/DQ nodes has no calibrated tensors, and keeps its quantization.
    if not (is_asked and context.gpu and report and report.calibration.tensors):
        return pipeline

    def make(_: Path) -> _Chosen:
        progress.step(f"timing {recipe.precision} against fp16")
        try:
            return _Chosen(slower=_slower_regions(pipeline, report.layers))
        except (AccuracyError, ModelError):  # `compared_with_fp16` reports an fp16 plan's failure.
            return _Chosen(slower=())

    key = pipeline.planned.digest, pipeline.lowered.files, recipe.criteria, context.gpu
    slower = context.cache.stage("eight bits", key, _Chosen, make).record.slower
    return replace(pipeline, slower=slower) if slower else pipeline


def compared_with_fp16(pipeline: Pipeline, manifest: Manifest) -> Manifest:
    """Add a quantized plan's latency to its manifest, and a warning if it does not beat fp16.

    The manifest is returned unchanged with no GPU, and for a plan that is not quantized or whose
    layers were already chosen by their speed.
    """
    precision = pipeline.recipe.precision
    if not precision.is_quantized or pipeline.context.gpu is None or pipeline.slower:
        return manifest
    manifest = manifest.model_copy(update={"latency": tuning.cached_timings(pipeline)})
    try:
        fp16 = tuning.mean_ms(tuning.cached_timings(_in_fp16(pipeline)))
    except (AccuracyError, ModelError) as error:
        return manifest.with_warning(f"no fp16 plan to compare its speed with: {first_line(error)}")
    if fp16 / (own := tuning.mean_ms(manifest.latency)) >= MIN_SPEEDUP:
        return manifest
    return manifest.with_warning(
        f"{precision} is not faster than fp16 on this GPU: {own:.3f} ms against {fp16:.3f} ms"
    )


def regions(
    layers: Sequence[LayerPrecision],
    precision: Precision,
    quantized: Sequence[ProfiledLayer],
    in_fp16: Sequence[ProfiledLayer],
) -> Iterator[SlowerLayers]:
    """Yield each region's time in the two plans. A region is one layer of each repeated block."""
    own, other = (_time_by_layer(layers, kernels) for kernels in (quantized, in_fp16))
    alike = defaultdict(list)
    for layer in (each for each in layers if each.precision == precision):
        role = re.sub(r"(?<![^.])\d+(?![^.])", "*", layer.module) or layer.op
        alike[role, layer.compute_share].append(layer.node)
    for (role, _), nodes in alike.items():
        yield SlowerLayers(
            modules=role,
            nodes=tuple(nodes),
            quantized_ms=sum(own[name] for name in nodes),
            fp16_ms=sum(other[name] for name in nodes),
        )


def _time_by_layer(
    layers: Sequence[LayerPrecision], kernels: Sequence[ProfiledLayer]
) -> Mapping[str, float]:
    """Return each layer's time, with that of the kernels before it, which convert its input."""
    names, times, pending = {each.node for each in layers}, Counter[str](), 0.0
    for kernel in kernels:
        pending += kernel.ms
        # A pass names the nodes that it adds after the one that they replace.
        held = {n if n in names else n.rpartition("/")[0] for n in kernel.nodes} & names
        if held:
            times.update(dict.fromkeys(held, pending / len(held)))
            pending = 0
    return times


def to_leave_in_fp16(every: Regions, race: Callable[[Regions, Regions], Times]) -> Regions:
    """Return the regions that the fastest plan leaves in fp16.

    `race` times two plans, each given by the regions that it leaves in fp16.
    """
    slower = tuple(each for each in every if each.quantized_ms > each.fp16_ms)
    best = every
    # Eight bits cost accuracy, so a mixed plan must beat the one in fp16.
    if slower and slower != every:
        mixed_ms, fp16_ms = race(slower, every)
        best = slower if mixed_ms * MIN_SPEEDUP <= fp16_ms else every
    best_ms, quantized_ms = race(best, ())
    return best if quantized_ms >= max(best_ms * MIN_SPEEDUP, best_ms + _LEAST_GAIN_MS) else ()


def _slower_regions(pipeline: Pipeline, layers: Sequence[LayerPrecision]) -> Regions:
    from trtbuild.pipeline.optimize import timing

    fp16, scratch = _in_fp16(pipeline), pipeline.context.cache.scratch()
    shapes = tuning.shapes_to_time(pipeline.part.settings.profiles)
    detailed = (each.variant({"builder.layer_details": True}) for each in (pipeline, fp16))
    kernels = (timing.profile(each.runnable, shapes[:1], scratch).layers[0] for each in detailed)
    every = tuple(regions(layers, pipeline.recipe.precision, *kernels))

    def race(*plans: Regions) -> Times:
        one, other = (fp16 if each == every else replace(pipeline, slower=each) for each in plans)
        own, theirs = zip(*timing.race(one.runnable, other.runnable, shapes, scratch), strict=True)
        return sum(own), sum(theirs)

    return to_leave_in_fp16(every, race) if every else ()


def _in_fp16(pipeline: Pipeline) -> Pipeline:
    return replace(pipeline.variant({"precision": Precision.FP16}), slower=())
