"""Places Q/DQ pairs where TensorRT fuses them into int8 and fp8 kernels.

A layer's data and weight are quantized. Its bias and its result are not, so that the activation
and the next layer's Q fuse into it.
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


def quantize(
    graph: gs.Graph,
    layers: Sequence[Layer],
    held: Collection[str],
    ranges: Ranges,
    precision: str,
    *,
    float_weights: bool,
) -> None:
    """`float_weights` leaves the rounding of weights to TensorRT, as 8.6 wants."""
    skips = residual_inputs(layers)
    rounded: dict[str, gs.Tensor] = {}

    def round_input(node: gs.Node, index: int) -> None:
        tensor = node.inputs[index]
        if tensor.name not in rounded:
            op = Ops(graph, f"{tensor.name}/{precision}")
            scale = formats.scale_for(ranges.clip[tensor.name], precision)
            zero = np.zeros((), formats.DTYPES[precision])
            codes = op.QuantizeLinear(tensor, scale, zero)
            rounded[tensor.name] = op.DequantizeLinear(codes, scale, zero)
        node.inputs[index] = rounded[tensor.name]

    for layer in layers:
        _round_weight(graph, layer, ranges.means.get(layer.data.name), precision, float_weights)
        round_input(layer.node, 0)
    for add, index in skips:
        if add.name not in held and add.inputs[index].name in ranges.clip:
            round_input(add, index)
    walk.tidy(graph)


def residual_inputs(layers: Sequence[Layer]) -> list[tuple[gs.Node, int]]:
    """Each Add, with its skip input, that then fuses into the convolution on its other input.

    A float skip would force that convolution to write floats. Around a product no such fusion
    exists, and rounding a transformer's residual stream only harms it.
    """
    inputs = {layer.data.name for layer in layers}
    found: dict[str, tuple[gs.Node, int]] = {}
    for layer in sorted(layers, key=_is_projection):
        branch = layer.node.outputs[0]
        if layer.node.op != "Conv" or [user.op for user in branch.outputs] != ["Add"]:
            continue
        add = branch.outputs[0]
        index = int(add.inputs[0] is branch)
        skip, total = add.inputs[index], add.outputs[0]
        results = [total, *(user.outputs[0] for user in total.outputs if user.op == "Relu")]
        if _is_like(skip, branch) and inputs & {tensor.name for tensor in (skip, *results)}:
            found.setdefault(add.name, (add, index))
    return list(found.values())


def _is_projection(layer: Layer) -> bool:
    """Of two convolutions that are added, the one that reads a block's input is the skip."""
    return sum(user.op == "Conv" for user in layer.data.outputs) > 1


def _is_like(skip: gs.Tensor, branch: gs.Tensor) -> bool:
    if not isinstance(skip, gs.Variable) or len(skip.shape or ()) != len(branch.shape or [None]):
        return False
    pairs = zip(skip.shape, branch.shape, strict=True)
    return all((one == 1) == (other == 1) for one, other in pairs)


def _round_weight(
    graph: gs.Graph, layer: Layer, mean: Array | None, precision: str, as_floats: bool
) -> None:
    weight, axis = layer.weight, layer.output_axis
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scale = formats.scale_for(np.abs(weight).max(others, keepdims=True), precision)
    codes = formats.quantized(weight, scale, precision)
    op = Ops(graph, f"{layer.node.name}/weight")
    if mean is not None and layer.node.op != "ConvTranspose":
        error = layer.grouped(weight - codes.astype(np.float32) * scale).sum(3, keepdims=True)
        _add_to_bias(
            op, layer.node, (error * layer.by_input(mean.astype(np.float32))).sum(2).ravel()
        )
    parameters = scale.ravel(), np.zeros(scale.size, codes.dtype)
    source = op.QuantizeLinear(weight, *parameters, axis=axis) if as_floats else codes
    layer.node.inputs[1] = op.DequantizeLinear(source, *parameters, axis=axis)


def _add_to_bias(op: Ops, node: gs.Node, shift: Array) -> None:
    """Rounding a weight shifts the mean of its result, and the layer's bias can take that back."""
    if node.op == "MatMul":
        users = node.outputs[0].outputs
        if (
            len(users) != 1
            or users[0].op != "Add"
            or any(node.outputs[0] is t for t in op.graph.outputs)
        ):
            return
        node, index = users[0], int(users[0].inputs[0] is node.outputs[0])
    elif (node.attrs.get("alpha", 1), node.attrs.get("beta", 1)) != (1, 1):
        return
    elif walk.optional(node, index := 2) is None:
        node.inputs = [*node.inputs[:2], op.constant(np.zeros_like(shift))]
    if (bias := walk.constant(node.inputs[index])) is not None:
        node.inputs[index] = op.constant(bias + shift)
