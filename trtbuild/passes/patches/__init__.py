"""Rewrites the ops that a target would reject or build wrongly. Each file has one family of ops."""

from trtbuild.passes.framework import Pass, rewriting
from trtbuild.passes.patches import (
    arithmetic,
    attributes,
    bitwise,
    branches,
    contrib_attention,
    contrib_ops,
    convolution,
    expand_attention,
    fixed_lengths,
    fourier,
    functions,
    grids,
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
        "unfuse",
        "Replaces onnxruntime's fused `com.microsoft` contrib ops with standard ops",
        rewriting(*contrib_ops.RULES, *contrib_attention.RULES),
    ),
    Pass(
        "branches",
        "Removes an If, and makes a Squeeze's axes explicit, if the profiles fix the outcome",
        branches.resolve,
    ),
    Pass(
        "sequences", "Replaces Sequence and Optional ops by ops on their tensors", sequences.resolve
    ),
    Pass(
        "expand_attention",
        "Expands `Attention` nodes into MatMul and Softmax, which every target can build",
        expand_attention.expand,
    ),
    Pass(
        "inline_functions",
        "Replaces ops that the target rejects or misreads by their ONNX function bodies",
        functions.inline,
    ),
    Pass(
        "fixed_lengths",
        "Pads NonMaxSuppression (NMS), and the data-dependent shapes around it, to fixed shapes",
        fixed_lengths.patch,
        needed_by=lambda target: not target.has("data_dependent_shapes"),
    ),
    Pass(
        "regions",
        "Writes RoiAlign and DeformConv as gathers and matmuls, where their plugins are missing",
        regions.patch,
    ),
    Pass(
        "quantized",
        "Turns QLinear, Integer and dynamically quantized ops, and asymmetric Q/DQ, into "
        "symmetric Q/DQ or float arithmetic",
        quantized.patch,
    ),
    Pass(
        "masking",
        "Turns masked assignment into Where: RTX lacks NonZero, and a CUDA graph cannot capture it",
        masking.patch,
    ),
    Pass(
        "scatter",
        "Rewrites scatters with a reduction or with more indices than slots, and TensorScatter",
        scatter.patch,
    ),
    Pass("bitwise", "Computes bitwise ops and shifts by integer arithmetic", bitwise.patch),
    Pass(
        "arithmetic",
        "Rewrites Log1p, Expm1, CumProd, Det, Mod of floats, batch statistics, and ops that "
        "lack a bool or 8-bit form",
        arithmetic.patch,
    ),
    Pass(
        "pooling",
        "Rewrites pools with dilations, indices or `ceil_mode`, LpPool and MaxUnpool",
        pooling.patch,
    ),
    Pass(
        "convolution",
        "Rewrites Col2Im, a ConvTranspose with both strides and dilations, and a 1-D Conv to "
        "which a number is added",
        convolution.patch,
    ),
    Pass(
        "resize",
        "Rewrites antialiased, cropping, symmetric and aspect-keeping Resize as weighted gathers",
        resize.patch,
    ),
    Pass("fourier", "Computes DFT and STFT as matmuls", fourier.patch),
    Pass(
        "grids",
        "Rewrites AffineGrid, and the forms of GridSample that the target lacks",
        grids.patch,
    ),
    Pass(
        "topk",
        "Turns a sliced sort into a smaller TopK, and splits a TopK with K over 3840 into rounds",
        topk.patch,
    ),
    Pass(
        "attributes",
        "Makes explicit what the parser misreads: the defaults of Trilu, Slice and Loop, and the "
        "`layout` of recurrent ops",
        attributes.patch,
    ),
    Pass(
        "parser_forms",
        "Rewrites the other forms that the target's parser refuses or misreads",
        parser_forms.patch,
    ),
)
