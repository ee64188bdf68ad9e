"""Builds the precision report: which nodes run in which precision, and why."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_graphsurgeon as gs

from trtbuild.errors import listed
from trtbuild.graph import cost, walk
from trtbuild.graph.origins import Origins
from trtbuild.graph.sizes import shapes
from trtbuild.precision.calibrate.calibrator import Calibrator
from trtbuild.precision.calibrate.rounding import suits
from trtbuild.precision.formats import DTYPES, PRECISIONS
from trtbuild.precision.layers import quantizable
from trtbuild.precision.rewrite import policy
from trtbuild.precision.rewrite.variants import Fallbacks, Variants
from trtbuild.precision.search.fallback import FallbackSearch
from trtbuild.precision.settings import PrecisionSettings
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import HELD_OUT_EVERY
from trtbuild.records.graph import Origin, TensorSpec
from trtbuild.records.precision import Calibrated, KeptNode, LayerPrecision, PrecisionReport

_ALMOST_NOTHING = 0.1
_CONVERSIONS = ("Cast", "QuantizeLinear", "DequantizeLinear")


def of_graph(
    graph: gs.Graph, settings: PrecisionSettings, inputs: Sequence[TensorSpec], origins: Origins
) -> PrecisionReport:
    """Return a report of each layer's precision and each precision's fraction of the compute."""
    sizes = corner(settings.profiles[0], "opt") if settings.profiles else {}
    trace = shapes.Trace.of(graph, inputs, sizes)
    work = [
        (node, precision, cost.flops(node, trace) * times)
        for node, times in trace.runs(graph)
        if node.op not in _CONVERSIONS and (precision := _precision_of(node))
    ]
    total, amounts = sum(flops for _, _, flops in work) or 1, Counter[Precision]()
    for _, precision, flops in work:
        amounts[precision] += flops
    layers = (
        LayerPrecision(**_named(node, origins), precision=precision, compute_share=flops / total)
        for node, precision, flops in work
        if node.op in cost.MATMULS_AND_CONVS
    )
    fraction, warnings = amounts[settings.precision] / total, []
    if fraction < _ALMOST_NOTHING:
        warnings.append(
            f"ALMOST NOTHING IS IN {settings.precision.upper()}: only {fraction:.1%} of the "
            f"arithmetic, so expect no gain from `precision: {settings.precision}`"
        )
    return PrecisionReport(
        requested=settings.precision,
        compute_share={name: amount / total for name, amount in amounts.most_common() if amount},
        layers=tuple(layers),
        warnings=tuple(warnings),
    )


def passed_through(report: PrecisionReport) -> PrecisionReport:
    """Add a warning that the model was already quantized, and so was left unchanged."""
    note = (
        "the model has Q/DQ nodes already, so it was neither calibrated nor changed; "
        "`precision: fp16` would lower the rest of it"
    )
    return report.model_copy(update={"warnings": (*report.warnings, note)})


def explained(
    report: PrecisionReport,
    variants: Variants,
    fallbacks: Fallbacks,
    search: FallbackSearch | None,
    calibrator: Calibrator,
    calibrated: Calibrated,
) -> PrecisionReport:
    """Complete a report with the nodes kept in higher precision and why, and with any warnings."""
    held, sensitivities = variants.holds(fallbacks), search.sensitivity if search else {}
    kept = (
        KeptNode(**_named(node, variants.origins), **held[node.name]._asdict())
        for node in variants.graph.nodes
        if node.name in held and not variants.origins.get(node.name, Origin()).needs_fp32
    )
    layers = (
        layer.model_copy(update={"sensitivity": sensitivities[layer.node]})
        if math.isfinite(sensitivities.get(layer.node, math.inf))
        else layer
        for layer in report.layers
    )
    clamped = (mask.node.name for mask in variants.clamped(fallbacks) if mask.is_too_large)
    warnings = list(_warnings(variants, calibrator, calibrated))
    if search and (limit := search.budget.shortage):
        warnings.append(
            f"the search used all `verify.{limit}`, so it may have kept too many layers"
        )
    return report.model_copy(
        update={
            "layers": tuple(layers),
            "kept": tuple(kept),
            "clamped_masks": tuple(clamped),
            "calibration": calibrated,
            "trials": search.budget.trials if search else 0,
            "keep": _keep_block(variants, fallbacks) if fallbacks else {},
            "warnings": (*report.warnings, *warnings),
        }
    )


def with_guesses(
    report: PrecisionReport, variants: Variants, searched: Fallbacks
) -> PrecisionReport:
    """Add a warning about nodes that stay in fp32 only because an input has no `range`.

    Such an input is tested with made-up extreme values. `searched` holds the nodes that the
    accuracy search kept in higher precision to pass those tests.
    """
    held = {*variants.held_for_guesses, *searched}
    kept = [each for each in report.kept if each.node in held]
    if not kept:
        return report
    names = listed(dict.fromkeys(each.module or each.node for each in kept), 5)
    fraction = sum(layer.compute_share for layer in report.layers if layer.node in held)
    warning = (
        f"{len(kept)} node(s) with {fraction:.1%} of the compute stay in fp32 in case an input is "
        f"very large or very quiet: {names}. A `range` for each input, or `data`, may free them"
    )
    return report.model_copy(update={"warnings": (*report.warnings, warning)})


def _warnings(variants: Variants, calibrator: Calibrator, calibrated: Calibrated) -> Iterator[str]:
    if not calibrator.settings.precision.is_quantized:
        return
    if variants.float_precision == Precision.FP32:
        yield "for TensorRT 8.6 the rest of the graph stays fp32: build it with --int8 --fp16"
    if variants.precision == Precision.INT4 and calibrator.source.is_random:
        yield (
            "with `data: random` each weight is rounded to its nearest code: this plan can be "
            "timed, but loses far more than one made with real samples"
        )
    wants_samples = calibrator.settings.calibration.rounding == "compensated"
    if calibrated.imported and wants_samples and not calibrated.compensated:
        layers = quantizable(variants.graph, Precision.INT8)
        if any(suits(each, variants.precision) for each in layers):
            yield (
                "`calibration.cache` holds no weights, so with no `data` each is rounded to its "
                "nearest code, which loses more"
            )
    if calibrated.method and calibrator.source.is_random:
        yield "calibrated on random inputs: this plan can be timed, but is not fit for real ones"
    elif calibrated.method and calibrator.checks_on_calibration_samples:
        yield f"with fewer than {HELD_OUT_EVERY} samples, the same ones calibrate and verify"
    if calibrated.imported is not None and calibrated.imported < calibrated.tensors:
        rest = "were measured" if calibrated.method else "are not quantized"
        yield (
            f"`calibration.cache` covers {calibrated.imported} of the {calibrated.tensors} tensors "
            f"to quantize; the others {rest}"
        )


def _keep_block(variants: Variants, fallbacks: Fallbacks) -> dict[str, Precision]:
    """Return a `keep` setting for the recipe that reproduces the search's result, `fallbacks`.

    It names a whole module if all of that module's nodes were kept, and otherwise single nodes.
    """
    block = dict(variants.keep)
    for node in variants.graph.nodes:
        if precision := fallbacks.get(node.name):
            module = variants.origins.get(node.name, Origin()).module
            named = policy.matching(variants.graph, module, variants.origins) if module else []
            lowered = variants.narrow if precision == Precision.FP32 else variants.layers
            others = (each.name for each in named if each.name in lowered)
            is_exact = module and all(fallbacks.get(name) == precision for name in others)
            block[module if is_exact else node.name] = precision
    return block


def _precision_of(node: gs.Node) -> Precision | None:
    if node.op in cost.MATMULS_AND_CONVS:
        dequantizers = [walk.producer(tensor, "DequantizeLinear") for tensor in node.inputs[:2]]
        data, weight = dequantizers[0], dequantizers[-1]
        if weight and walk.is_dtype(weight.inputs[0], DTYPES[Precision.INT4]):
            return Precision.INT4
        if data and weight:
            return PRECISIONS.get(str(walk.dtype_of(data.inputs[0])))
    precision = PRECISIONS.get(str(walk.dtype_of(node.outputs[0])))
    return precision if precision and not precision.is_quantized else None


def _named(node: gs.Node, origins: Origins) -> dict[str, str]:
    return {"node": node.name, "op": node.op, "module": origins.get(node.name, Origin()).module}
