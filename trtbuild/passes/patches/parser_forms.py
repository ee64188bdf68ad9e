"""Rewrites op variants that TensorRT's ONNX parser rejects or misreads.

`targets/table.py` lists these variants, and this pass handles those that no other pass does. It
runs before the graph is converted to fp16 or int8, so that calibration sees the new tensors. A
variant that is a problem only after that conversion is therefore rewritten in advance, whatever its
current dtype.
"""

from __future__ import annotations

import string
from collections.abc import Callable
from functools import reduce, wraps

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import target_limits, walk
from trtbuild.graph.formula import END, Formula
from trtbuild.passes.framework import (
    Context,
    Decline,
    Replacement,
    Rewrite,
    Rule,
    require_constant,
    rewriting,
    rule,
)
from trtbuild.targets.table import FORMS, HALF


def fixes(*names: str, ahead: bool = False) -> Callable[[Rewrite], Rule]:
    """Turn a function into a rewrite rule for op variants that TensorRT's parser mishandles.

    `names` are keys of `FORMS` in `targets/table.py`. The rule runs only if the target release has
    the problem, and only on matching nodes. With `ahead`, it runs on every node of those op types,
    because a node may start to match once the graph is converted to fp16 or int8.
    """
    ops = {op: name for name in names for op in FORMS[name].ops.split()}

    def guarded(rewrite: Rewrite) -> Rule:
        @wraps(rewrite)
        def where_needed(node: gs.Node, op: Formula, context: Context) -> Replacement:
            name, target = ops[node.op], context.target
            if ahead:
                needed = target.has_fault(name)
            else:
                needed = FORMS[name] in target_limits.faults(node, target)
            return rewrite(node, op, context) if needed else None

        return Rule(tuple(ops), where_needed)

    return guarded


@rule(*{op for row in FORMS.values() if row.in_fp32 for op in row.ops.split()})
def computed_in_fp32(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Wrap an fp16 or bf16 node in casts to fp32, if TensorRT handles that op only in fp32."""
    if not any(row.in_fp32 for row in target_limits.faults(node, context.target)):
        return None
    wide = (op.cast(t, np.float32) if walk.is_dtype(t, *HALF) else t for t in node.inputs)
    return [
        op.cast(new, walk.dtype_of(old)) if walk.is_dtype(old, *HALF) else new
        for old, new in zip(node.outputs, op.clone(node, *wide), strict=True)
    ]


@fixes("empty_last_input")
def empty_input_dropped(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.clone(node, *node.inputs[:-1])


@fixes("half_without_state", "half_lstm_without_state", ahead=True)
def explicit_initial_state(node: gs.Node, op: Formula, context: Context) -> Replacement:
    states = (5, 6) if node.op == "LSTM" else (5,)
    if node.attrs.get("layout") or all(walk.optional(node, i) is not None for i in states):
        return None
    steps, _, recurrence = node.inputs[:3]
    shape = op.shape(op.size(recurrence, 0), op.size(steps, 1), op.size(recurrence, 2))
    inputs = [walk.optional(node, index) for index in range(max(len(node.inputs), states[-1] + 1))]
    zeros = op.Expand(op.like(steps, 0), shape)
    return op.clone(
        node, *(zeros if t is None and i in states else t for i, t in enumerate(inputs))
    )


@fixes("half_scaled_gemm", ahead=True)
def factors_outside_gemm(node: gs.Node, op: Formula, context: Context) -> Replacement:
    alpha, beta = (node.attrs.get(name, 1) for name in ("alpha", "beta"))
    bias = walk.optional(node, 2)
    if alpha == 1 and (beta == 1 or bias is None):
        return None
    biases = [] if bias is None else [bias if beta == 1 else op.Mul(bias, beta)]
    if alpha == 1:
        return op.clone(node, *node.inputs[:2], *biases, beta=None)
    (product,) = op.clone(node, *node.inputs[:2], alpha=None, beta=None)
    return reduce(op.Add, biases, op.Mul(product, alpha))


@fixes("named_scatter_mode")
def default_reduction_left_out(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.clone(node, reduction=None)


@fixes("linear_sampling", ahead=True)
def default_mode_left_out(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Remove a GridSample's `mode` attribute if it is bilinear, which is the default.

    Opset 20 renames `bilinear` to `linear`, which TensorRT's parser misreads as `nearest`.
    """
    return op.clone(node, mode=None) if "linear" in node.attrs.get("mode", "") else None


@fixes("unnamed_kernel_shape", ahead=True)
def explicit_kernel_shape(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Give a Conv an explicit `kernel_shape` attribute.

    Parsers before TensorRT 10.4 need it if the weights are not a constant, as is the case after
    quantization, when they come from a DequantizeLinear.
    """
    if "kernel_shape" in node.attrs:
        return None
    if not walk.is_static(kernel := context.shape(node.inputs[1])[2:]):
        raise Decline("the kernel size is dynamic")
    return op.clone(node, kernel_shape=kernel)


@fixes("log_sum_exp")
def log_sum_exp_below_its_maximum(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, *given = node.inputs
    axes = node.attrs.get("axes") or [
        a for t in given if t.name for a in require_constant(t, "list of axes")
    ]
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return op.Identity(tensor)
    axes = axes or list(range(context.rank(tensor)))
    if not axes:
        return op.Identity(tensor)
    peak = op.ReduceMax(tensor, axes=axes)
    # This avoids inf - inf, which is NaN.
    peak = op.Where(op.Less(op.Abs(peak), np.inf), peak, 0.0)
    result = op.Add(_log_of_sum(op, op.Sub(tensor, peak), axes), peak)
    return result if node.attrs.get("keepdims", 1) else op.Squeeze(result, axes=axes)


@fixes("log_softmax")
def log_softmax_as_a_difference(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, axes = node.inputs[0], [node.attrs.get("axis", -1)]
    shifted = op.Sub(tensor, op.ReduceMax(tensor, axes=axes))
    return op.Sub(shifted, _log_of_sum(op, shifted, axes))


def _log_of_sum(op: Formula, exponents: gs.Tensor, axes: list[int]) -> gs.Tensor:
    """Return log(sum(exp(x))), summed in fp32 because a 16-bit sum may overflow."""
    total = op.ReduceSum(op.Exp(op.cast(exponents, np.float32)), axes=axes)
    return op.cast(op.Log(total), walk.dtype_of(exponents) or np.float32)


@fixes("mixed_power")
def power_in_one_dtype(node: gs.Node, op: Formula, context: Context) -> Replacement:
    power = op.Pow(*(op.cast(tensor, np.float32) for tensor in node.inputs))
    return op.cast(power, walk.dtype_of(node.inputs[0]))


@fixes("integer_power")
def integer_power_by_squaring(node: gs.Node, op: Formula, context: Context) -> Replacement:
    base, exponent = node.inputs[0], walk.scalar(node.inputs[1])
    if exponent is None or exponent < 0 or exponent % 1:
        raise Decline("the exponent is not one constant, non-negative integer")
    result = op.like(base, np.ones(node.inputs[1].shape))
    for digit in f"{int(exponent):b}":
        result = op.Mul(result, result)
        result = op.Mul(result, base) if digit == "1" else result
    return result if exponent else op.Expand(result, op.Shape(base))


@fixes("negative_pads")
def negative_pads_as_a_slice(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, pads, *others = node.inputs
    before, after = np.reshape(require_constant(pads, "list of pads"), (2, -1))
    given = walk.optional(node, 3)
    axes = list(range(len(before))) if given is None else require_constant(given, "list of axes")
    starts, ends = np.maximum(-before, 0), np.where(after < 0, after, END)
    grown = op.like(pads, np.maximum([*before, *after], 0))

    def cropped(tensor: gs.Tensor) -> gs.Tensor:
        return op.Slice(tensor, starts, ends, axes, np.ones_like(starts))

    if not grown.values.any():
        return cropped(tensor)
    if node.attrs.get("mode", "constant") == "constant":  # Pad first: the crop may include padding.
        return cropped(*op.clone(node, tensor, grown, *others))
    return op.clone(node, cropped(tensor), grown, *others)


@fixes("slice_without_axes")
def explicit_sliced_axes(node: gs.Node, op: Formula, context: Context) -> Replacement:
    starts, steps = node.inputs[1], walk.optional(node, 4)
    if not walk.is_static(shape := context.shape(starts)):
        raise Decline("the number of sliced axes is dynamic")
    axes, ones = op.like(starts, range(shape[0])), op.like(starts, np.ones(shape))
    return op.clone(node, *node.inputs[:3], axes, ones if steps is None else steps)


@fixes("unnamed_channel_axis")
def explicit_channel_axis(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.clone(node, axis=1)


@fixes("unnamed_sampling_ratio")
def explicit_sampling_ratio(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.clone(node, sampling_ratio=0)


@fixes("odd_global_norm")
def global_norm_as_a_sum(node: gs.Node, op: Formula, context: Context) -> Replacement:
    tensor, power = op.cast(node.inputs[0], np.float32), node.attrs["p"]
    axes = list(range(2, context.rank(node.inputs[0])))
    total = op.ReduceSum(op.Pow(op.Abs(tensor), float(power)), axes=axes)
    return op.cast(op.Pow(total, 1 / power), walk.dtype_of(node.inputs[0]))


@fixes("capital_labels")
def labels_in_lower_case(node: gs.Node, op: Formula, context: Context) -> Replacement:
    """Rename the labels of an Einsum to lower case, since TensorRT rejects capital letters.

    Their alphabetical order is kept, because it sets the output axes of an equation without `->`.
    """
    labels = sorted(set(filter(str.isalpha, equation := node.attrs["equation"])))
    if len(labels) > len(string.ascii_lowercase):
        raise Decline("the Einsum has more than 26 distinct labels")
    renamed = dict(zip(labels, string.ascii_lowercase, strict=False))
    return op.clone(node, equation="".join(renamed.get(each, each) for each in equation))


@fixes("dynamic_identity_matrix")
def identity_matrix_from_ranges(node: gs.Node, op: Formula, context: Context) -> Replacement:
    rows, columns = (op.arange(op.size(node.inputs[0], axis)) for axis in (0, 1))
    diagonal = op.Equal(op.Unsqueeze(op.Add(rows, node.attrs.get("k", 0)), [1]), columns)
    return op.cast(diagonal, walk.dtype_of(node.outputs[0]))


@fixes("extremes_of_a_vector")
def vector_as_one_row(node: gs.Node, op: Formula, context: Context) -> Replacement:
    return op.Squeeze(op.clone(node, op.Unsqueeze(node.inputs[0], [0]), axis=1)[0], [0])


patch = rewriting(
    vector_as_one_row,
    empty_input_dropped,
    explicit_initial_state,
    factors_outside_gemm,
    default_reduction_left_out,
    default_mode_left_out,
    explicit_kernel_shape,
    log_sum_exp_below_its_maximum,
    log_softmax_as_a_difference,
    power_in_one_dtype,
    integer_power_by_squaring,
    negative_pads_as_a_slice,
    explicit_sliced_axes,
    explicit_channel_axis,
    explicit_sampling_ratio,
    global_norm_as_a_sum,
    labels_in_lower_case,
    identity_matrix_from_ranges,
    computed_in_fp32,
)
