"""Inserts Q/DQ pairs at the places where TensorRT fuses them into its kernels.

A layer's input and weight are quantized. Its bias and output are not, so that the activation and
the next layer's Q fuse into it. In int4 only the weight is quantized.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.precision import formats
from trtbuild.precision.calibrate.ranges import Ranges
from trtbuild.precision.layers import Layer
from trtbuild.precision.rewrite import unsigned
from trtbuild.recipe.precision import Precision

_MAX_SKIP_RATIO = 2  # A skip input may have at most this multiple of the range of the sum.


def quantize(
    graph: gs.Graph,
    layers: Sequence[Layer],
    held: Collection[str],
    ranges: Ranges,
    precision: Precision,
    *,
    float_weights: bool,
) -> None:
    """Quantize these layers in place.

    With `float_weights`, weights stay floats behind a Q node, as TensorRT 8.6 requires.
    """
    if precision == Precision.INT4:
        for layer in layers:
            _round_in_blocks(graph, layer, ranges.codes.get(layer.node.name))
        walk.tidy(graph)
        return
    places = [(layer.node, 0) for layer in layers]
    places += [
        (add, index)
        for add, index in residual_inputs(layers)
        if add.name not in held and _is_skip_range_acceptable(add, index, ranges)
    ]
    scales = {
        n.inputs[i].name: formats.scale_for(ranges.clip[n.inputs[i].name], precision)
        for n, i in places
    }
    means = {layer.node.name: ranges.means.get(layer.data.name) for layer in layers}
    rectified = _unsigned(graph, places, ranges) if precision == Precision.INT8 else []
    for tensor, found in rectified:
        clip = ranges.clip[tensor.name] * unsigned.HEADROOM / 2
        scales[f"{tensor.name}/shifted"] = scale = formats.scale_for(clip, precision)
        _shift(graph, tensor, found, shift := float(scale) * unsigned.HALF)
        means |= {
            r.name: mean - shift for r in found.readers if (mean := means[r.name]) is not None
        }
    for layer in layers:
        codes = ranges.codes.get(layer.node.name)
        _round_weight(graph, layer, codes, means[layer.node.name], precision, float_weights)
    rounded: dict[str, gs.Tensor] = {}
    for node, index in places:
        if (tensor := node.inputs[index]).name not in rounded:
            op = Ops(graph, f"{tensor.name}/{precision}")
            parameters = scales[tensor.name], np.zeros((), formats.DTYPES[precision])
            rounded[tensor.name] = op.DequantizeLinear(
                op.QuantizeLinear(tensor, *parameters), *parameters
            )
        node.inputs[index] = rounded[tensor.name]
    walk.tidy(graph)


def _is_skip_range_acceptable(add: gs.Node, index: int, ranges: Ranges) -> bool:
    """Return whether the skip connection into a residual Add can be quantized accurately.

    If its range is far larger than that of the Add's result, it would add too much noise.
    """
    clips = [ranges.clip[each.name] for each in _sum_and_relus(add) if each.name in ranges.clip]
    skip_clip = ranges.clip.get(add.inputs[index].name)
    is_read_anyway = any(user.op == "Conv" for user in add.inputs[index].outputs)
    return skip_clip is not None and (
        is_read_anyway or skip_clip <= _MAX_SKIP_RATIO * max(clips, default=skip_clip)
    )


def _unsigned(
    graph: gs.Graph, places: Sequence[tuple[gs.Node, int]], ranges: Ranges
) -> list[tuple[gs.Tensor, unsigned.Rectified]]:
    reads = {(node.name, node.inputs[index].name) for node, index in places}
    tensors = {
        n.inputs[i].name: n.inputs[i] for n, i in places if n.inputs[i].name in ranges.lowest
    }
    fixed = walk.exposed(graph)
    return [
        (tensor, found)
        for tensor in tensors.values()
        if (found := unsigned.find(tensor, lambda n, t: (n.name, t.name) in reads, fixed))
    ]


def _shift(graph: gs.Graph, tensor: gs.Tensor, found: unsigned.Rectified, shift: float) -> None:
    """Shift a Relu's output down by `shift`, so that it uses the negative int8 values too.

    Only the biases of the convolutions around it change, as `unsigned.py` describes.
    """
    op = Ops(graph, f"{tensor.name}/shift")
    for node, amount in [(found.writer, -shift), *((each, shift) for each in found.residual_convs)]:
        _add_to_bias(op, node, np.full(len(node.inputs[1].values), amount, np.float32))
    for node in found.readers:
        _add_to_bias(
            op, node, shift * Layer(node).by_input_and_output(node.inputs[1].values).sum(0)
        )
    found.relu.op = "Identity"
    changed = (*found.writer.outputs, *found.relu.inputs, *found.relu.outputs, tensor)
    for each in {id(each): each for each in changed}.values():
        each.name += "/shifted"


def _round_in_blocks(graph: gs.Graph, layer: Layer, codes: Array | None) -> None:
    scales, axis = layer.scales(Precision.INT4), 1 - layer.output_axis
    scales = np.ascontiguousarray(scales.T if axis else scales)
    if codes is None:
        codes = formats.quantized(
            layer.weight, scales.repeat(layer.block or 1, axis), Precision.INT4
        )
    layer.node.inputs[1] = Ops(graph, f"{layer.node.name}/weight").DequantizeLinear(
        codes.astype(formats.DTYPES[Precision.INT4], copy=False),
        scales,
        axis=axis,
        block_size=layer.block,
    )


def residual_inputs(layers: Sequence[Layer]) -> list[tuple[gs.Node, int]]:
    """Return each residual Add that can fuse into a convolution, with its skip input's index.

    The skip must be quantized too, or the convolution has to write floats. Matmuls have no such
    fusion, so a transformer's residual stream is left unquantized.
    """
    inputs = {layer.data.name for layer in layers}
    found: dict[str, tuple[gs.Node, int]] = {}
    for layer in sorted(layers, key=_is_projection):
        branch = layer.node.outputs[0]
        if layer.node.op != "Conv" or [user.op for user in branch.outputs] != ["Add"]:
            continue
        add = branch.outputs[0]
        index = int(add.inputs[0] is branch)
        skip = add.inputs[index]
        if _has_same_broadcast_shape(skip, branch) and inputs & {
            t.name for t in (skip, *_sum_and_relus(add))
        }:
            found.setdefault(add.name, (add, index))
    return list(found.values())


def _sum_and_relus(add: gs.Node) -> list[gs.Tensor]:
    total = add.outputs[0]
    return [total, *(user.outputs[0] for user in total.outputs if user.op == "Relu")]


def _is_projection(layer: Layer) -> bool:
    """Return whether a convolution shares its input with another, as a projection shortcut does."""
    return sum(user.op == "Conv" for user in layer.data.outputs) > 1


def _has_same_broadcast_shape(skip: gs.Tensor, branch: gs.Tensor) -> bool:
    if not isinstance(skip, gs.Variable) or len(skip.shape or ()) != len(branch.shape or [None]):
        return False
    pairs = zip(skip.shape, branch.shape, strict=True)
    return all((one == 1) == (other == 1) for one, other in pairs)


def _round_weight(
    graph: gs.Graph,
    layer: Layer,
    codes: Array | None,
    mean: Array | None,
    precision: Precision,
    as_floats: bool,
) -> None:
    weight, axis = layer.weight, layer.output_axis
    scale = layer.scales(precision).reshape([-1 if a == axis else 1 for a in range(weight.ndim)])
    floats = weight if codes is None else codes * scale
    codes = formats.quantized(weight, scale, precision) if codes is None else codes
    op = Ops(graph, f"{layer.node.name}/weight")
    if mean is not None and layer.node.op != "ConvTranspose":
        error = layer.grouped(weight - codes.astype(np.float32) * scale).sum(3, keepdims=True)
        _add_to_bias(
            op, layer.node, (error * layer.by_input(mean.astype(np.float32))).sum(2).ravel()
        )
    parameters = scale.ravel(), np.zeros(scale.size, codes.dtype)
    source = op.QuantizeLinear(floats, *parameters, axis=axis) if as_floats else codes
    layer.node.inputs[1] = op.DequantizeLinear(source, *parameters, axis=axis)


def _add_to_bias(op: Ops, node: gs.Node, shift: Array) -> None:
    """Add `shift` to a layer's bias. Do nothing if the layer has no bias that can take it."""
    if node.op == "MatMul":
        users = node.outputs[0].outputs
        is_output = any(node.outputs[0] is tensor for tensor in op.graph.outputs)
        if len(users) != 1 or users[0].op != "Add" or is_output:
            return
        node, index = users[0], int(users[0].inputs[0] is node.outputs[0])
    elif (node.attrs.get("alpha", 1), node.attrs.get("beta", 1)) != (1, 1):
        return
    elif walk.optional(node, index := 2) is None:
        node.inputs = [*node.inputs[:2], op.constant(np.zeros_like(shift))]
    if (bias := walk.constant(node.inputs[index])) is not None:
        node.inputs[index] = op.constant(bias + shift)
