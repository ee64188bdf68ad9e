"""Rewrites the ops that a target would reject or build wrongly. Each file has one family of ops."""

from trtbuild.passes.framework import Pass, rewriting
from trtbuild.passes.patches import (
    arithmetic,
    attributes,
    bitwise,
    branches,
    contrib_attention,
    contrib_ops,
    contrib_quantized,
    convolution,
    expand_attention,
    fixed_lengths,
    fourier,
    functions,
    grids,
    loops,
    masking,
    parser_forms,
    pooling,
    quantized,
    regions,
    resize,
    scatter,
    sequences,
    topk,
)

PASSES = (
    Pass(
        "unfuse", rewriting(*contrib_ops.RULES, *contrib_attention.RULES, *contrib_quantized.RULES)
    ),
    Pass("branches", branches.resolve),
    Pass("unroll_loops", loops.unroll),
    Pass("sequences", sequences.resolve),
    Pass("expand_attention", expand_attention.expand),
    Pass("inline_functions", functions.inline),
    Pass(
        "fixed_lengths",
        fixed_lengths.patch,
        needed_by=lambda target: not target.has("data_dependent_shapes"),
    ),
    Pass("regions", regions.patch),
    Pass("quantized", quantized.patch),
    Pass("masking", masking.patch),
    Pass("scatter", scatter.patch),
    Pass("bitwise", bitwise.patch),
    Pass("arithmetic", arithmetic.patch),
    Pass("pooling", pooling.patch),
    Pass("convolution", convolution.patch),
    Pass("resize", resize.patch),
    Pass("fourier", fourier.patch),
    Pass("grids", grids.patch),
    Pass("topk", topk.patch),
    Pass("attributes", attributes.patch),
    Pass("parser_forms", parser_forms.patch),
)
