"""Ways in which converters damage a graph. Each kind yields every place where it applies."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.emulation import session_for_tensors
from trtbuild.data import Arrays
from trtbuild.graph import walk
from trtbuild.graph.io import skeleton
from trtbuild.graph.ops import Ops

Change = Callable[[Ops, gs.Tensor], gs.Tensor]
Damage = tuple[str, Callable[[], gs.Graph]]
"""A description, and a function that makes the damaged graph."""

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Victim:
    def __init__(
        self, graph: gs.Graph, inputs: Arrays, state: Sequence[str], rng: np.random.Generator
    ) -> None:
        """`inputs` are of the opt shape, as a converter's example would be."""
        self.graph, self.state, self.rng = graph, state, rng
        made = [t for node in graph.nodes for t in node.outputs if t.name and walk.dtype_of(t)]
        self.values = inputs | session_for_tensors(graph, [tensor.name for tensor in made])(inputs)
        self.reads = {tensor.name: {tensor.name} for tensor in graph.inputs}
        """For each tensor, the inputs whose values it depends on."""
        for node in graph.nodes:
            operands = node.inputs if node.op != "Shape" else ()
            found = set().union(*(self.reads.get(tensor.name, ()) for tensor in operands))
            self.reads |= {tensor.name: found for tensor in node.outputs}
        self.made = made
        self.activations = [t for t in made if walk.is_float(t) and self.reads[t.name]]

    def shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        return np.shape(self.values[tensor.name])

    def editing(self, node: gs.Node, what: str, edit: Callable[[Ops, gs.Node], None]) -> Damage:
        def make() -> gs.Graph:
            graph = skeleton.copy(self.graph)
            edit(Ops(graph, "fault"), next(each for each in graph.nodes if each.name == node.name))
            walk.tidy(graph)
            return graph

        return f"{node.op} `{node.name}`: {what}", make

    def on_result(self, tensor: gs.Tensor, what: str, change: Change) -> Damage:
        def edit(op: Ops, node: gs.Node) -> None:
            index = [each.name for each in node.outputs].index(tensor.name)
            result, node.outputs[index] = node.outputs[index], gs.Variable("sound", tensor.dtype)
            op.replace(result, change(op, node.outputs[index]))

        return self.editing(tensor.inputs[0], what, edit)

    def on_operand(self, node: gs.Node, index: int, what: str, change: Change) -> Damage:
        def edit(op: Ops, twin: gs.Node) -> None:
            twin.inputs[index] = change(op, twin.inputs[index])

        return self.editing(node, what, edit)

    def on_constant(self, node: gs.Node, index: int, what: str, values: np.ndarray) -> Damage:
        dtype = node.inputs[index].values.dtype
        return self.on_operand(node, index, what, lambda op, _: op.constant(values, dtype))

    def on_attribute(self, node: gs.Node, name: str, value: object) -> Damage:
        return self.editing(node, f"{name} {value}", lambda _, n: n.attrs.update({name: value}))

    def constants(self, *ops: str) -> Iterator[tuple[gs.Node, int, np.ndarray]]:
        for node in (each for each in self.graph.nodes if each.op in ops):
            for index, tensor in enumerate(node.inputs):
                if isinstance(tensor, gs.Constant):
                    yield node, index, tensor.values


def _filled(op: Ops, like: gs.Tensor, value: int) -> gs.Tensor:
    return op.Expand(op.constant(value, walk.dtype_of(like)), op.Shape(like))


def _rolled(op: Ops, x: gs.Tensor, axis: int) -> gs.Tensor:
    return op.Concat(op.Slice(x, [1], [1 << 30], [axis]), op.Slice(x, [0], [1], [axis]), axis=axis)


def axis_swapped(victim: Victim) -> Iterator[Damage]:
    def swapped(op: Ops, x: gs.Tensor, order: list[int]) -> gs.Tensor:
        return op.Reshape(op.Transpose(x, perm=order), op.Shape(x))

    for tensor in victim.activations:
        axes = [axis for axis, size in enumerate(victim.shape(tensor)) if size > 1]
        if tensor.inputs[0].op in ("Softmax", "LogSoftmax"):
            yield from (victim.on_attribute(tensor.inputs[0], "axis", axis) for axis in axes[:-1])
        if tensor.inputs[0].op in ("Concat", "Reshape", "Transpose", *_LAYERS) and len(axes) > 1:
            order = list(range(len(victim.shape(tensor))))
            order[axes[-2]], order[axes[-1]] = axes[-1], axes[-2]
            yield victim.on_result(tensor, f"axes as {order}", partial(swapped, order=order))
    for node, index, weight in victim.constants(*_LAYERS):
        if weight.ndim > 1 and weight.shape[-1] == weight.shape[-2] > 1:
            yield victim.on_constant(node, index, "weight transposed", weight.swapaxes(-1, -2))


def bias_dropped(victim: Victim) -> Iterator[Damage]:
    for node, index, values in victim.constants("Add", "Sub", "GRU", "LSTM", *_LAYERS):
        is_bias = node.op in ("Add", "Sub") or index == (2 if node.op in _LAYERS else 3)
        if is_bias and values.dtype.kind == "f" and values.any():
            yield victim.on_constant(node, index, "no bias", np.zeros_like(values))


def mask_dropped(victim: Victim) -> Iterator[Damage]:
    for node in victim.graph.nodes:
        for index, tensor in enumerate(node.inputs):
            values = victim.values.get(tensor.name)
            if node.op in ("Where", "Mul", "Attention") and np.unique(values).tolist() == [0, 1]:
                keeps = int(node.op != "Where" or not isinstance(node.inputs[1], gs.Constant))
                yield victim.on_operand(node, index, "no mask", partial(_filled, value=keeps))


def channel_scaled(victim: Victim) -> Iterator[Damage]:
    for tensor in (each for each in victim.activations if len(victim.shape(each)) > 1):
        shape = victim.shape(tensor)
        fixed = [a for a, size in enumerate(tensor.shape or ()) if isinstance(size, int) and a]
        if fixed:
            factor = float(victim.rng.choice([0, 0.5, 0.8, 1.25, 2, -1]))
            channel = int(victim.rng.integers(shape[axis := fixed[0]]))
            gains = np.where(np.arange(shape[axis]) == channel, factor, 1).astype(tensor.dtype)
            gains = gains.reshape(-1, *[1] * (len(shape) - axis - 1))
            what = f"channel {channel} of axis {axis} times {factor}"
            yield victim.on_result(tensor, what, lambda op, x, gains=gains: op.Mul(x, gains))


def size_frozen(victim: Victim) -> Iterator[Damage]:
    for tensor in victim.made:
        values = victim.values[tensor.name]
        if not victim.reads[tensor.name] and values.dtype.kind == "i" and values.size <= 4:
            yield victim.on_result(
                tensor, f"always {values}", lambda op, _, v=values: op.constant(v)
            )
        elif tensor.inputs[0].op == "ReduceMean":  # a sum that is divided by the example's count
            node = tensor.inputs[0]
            count = victim.values[node.inputs[0].name].size // values.size

            def frozen(op: Ops, x: gs.Tensor, count: int = count) -> gs.Tensor:
                sizes = (op.cast(op.Size(t), np.float32) for t in (x.inputs[0].inputs[0], x))
                return op.Mul(x, op.cast(op.Div(op.Div(*sizes), float(count)), x.dtype))

            yield victim.on_result(tensor, f"always of {count} elements", frozen)


def rows_mixed(victim: Victim) -> Iterator[Damage]:
    changes: dict[str, Change] = {
        "rows rolled": partial(_rolled, axis=0),
        "the first row for all": lambda op, x: op.Expand(op.Slice(x, [0], [1], [0]), op.Shape(x)),
        "rows leak": lambda op, x: op.Add(op.Mul(x, 0.9), op.Mul(_rolled(op, x, 0), 0.1)),
    }
    for tensor in victim.activations:
        if victim.shape(tensor)[:1] > (1,):
            what = str(victim.rng.choice(list(changes)))
            yield victim.on_result(tensor, what, changes[what])


def input_ignored(victim: Victim) -> Iterator[Damage]:
    for tensor in victim.graph.inputs:
        for node in (each for each in tensor.outputs if each.op != "Shape"):
            index = [each is tensor for each in node.inputs].index(True)
            for value in (0, 1):
                what = f"`{tensor.name}` taken for {value}"
                yield victim.on_operand(node, index, what, partial(_filled, value=value))


def slice_off_by_one(victim: Victim) -> Iterator[Damage]:
    for node in victim.graph.nodes:
        if node.op == "Gather" and walk.is_float(node.outputs[0]):
            yield victim.on_operand(node, 1, "index less one", lambda op, x: op.Sub(x, 1))
        elif node.op in ("Slice", "Split") and node.outputs[0] in victim.activations:
            shapes = zip(*map(victim.shape, (node.inputs[0], node.outputs[0])), strict=True)
            for axis in [axis for axis, (whole, part) in enumerate(shapes) if whole != part]:
                yield victim.on_operand(node, 0, "starts one late", partial(_rolled, axis=axis))
        elif node.op == "Range":
            yield victim.on_result(node.outputs[0], "counts from 1", lambda op, x: op.Add(x, 1))
        elif node.op in ("Less", "LessOrEqual") and not walk.is_float(node.inputs[1]):
            yield victim.on_operand(node, 1, "one too far", lambda op, x: op.Add(x, 1))
        elif node.op == "Conv" and (pads := list(node.attrs.get("pads", [0])))[0]:
            pads[0], pads[len(pads) // 2] = pads[0] - 1, pads[len(pads) // 2] + 1
            yield victim.on_attribute(node, "pads", pads)


def layer_coarse(victim: Victim) -> Iterator[Damage]:
    def quantized(op: Ops, x: gs.Tensor, top: float, steps: int) -> gs.Tensor:
        levels = op.Round(op.Div(op.Clip(x, -top, top), top / steps))
        return op.Mul(levels, top / steps)

    for tensor in victim.activations:
        top = float(np.abs(victim.values[tensor.name]).max())
        if tensor.inputs[0].op in ("Mul", "Softmax", *_LAYERS) and 0 < top < 1e4:
            steps, reach = int(victim.rng.choice([7, 31, 127])), victim.rng.choice([0.5, 1, 4])
            what = f"{steps} steps up to {reach} of its range"
            yield victim.on_result(tensor, what, partial(quantized, top=reach * top, steps=steps))
    for node, index, weight in victim.constants(*_LAYERS):
        if weight.ndim > 1:
            step = np.abs(weight).max() / 7
            yield victim.on_constant(node, index, "4-bit weight", np.round(weight / step) * step)


def range_end_lost(victim: Victim) -> Iterator[Damage]:
    for node in victim.graph.nodes:
        if node.op == "Clip" and len(node.inputs) == 3 and isinstance(node.inputs[2], gs.Constant):
            yield victim.on_constant(node, 2, "no upper bound", np.array(6e4))
        table = walk.constant(node.inputs[0]) if node.op == "Gather" else None
        if table is not None and table.ndim == 2 and victim.reads.get(node.inputs[1].name):
            last = len(table) - 2
            yield victim.on_operand(node, 1, "last row lost", lambda op, x, n=last: op.Min(x, n))
    for tensor in victim.activations:
        if tensor.inputs[0].op in _LAYERS:
            top = float(np.quantile(victim.values[tensor.name], 0.98))
            yield victim.on_result(tensor, f"at most {top:.3g}", lambda op, x, t=top: op.Min(x, t))


def inputs_exchanged(victim: Victim) -> Iterator[Damage]:
    def exchanged(first: int, second: int) -> gs.Graph:
        graph = skeleton.copy(victim.graph)
        one, other = graph.inputs[first], graph.inputs[second]
        one.name, other.name = other.name, one.name
        return graph

    for (i, one), (j, other) in itertools.combinations(enumerate(victim.graph.inputs), 2):
        if (one.shape, one.dtype) == (other.shape, other.dtype):
            yield f"`{one.name}` and `{other.name}` exchanged", partial(exchanged, i, j)


def wrong_at_some_sizes(victim: Victim) -> Iterator[Damage]:
    first = victim.graph.inputs[0]
    axes = [axis for axis, size in enumerate(first.shape) if isinstance(size, str)]
    opt = victim.values[first.name].size
    tests: dict[str, Change] = {}
    if axes:
        tests["above opt"] = lambda op, x: op.Greater(op.Size(x), 2 * opt)
        tests["at a size of 1"] = lambda op, x: op.Equal(op.size(x, axes[0]), 1)
    if len(axes) > 1:
        tests["at equal sizes"] = lambda op, x: op.Equal(op.size(x, axes[0]), op.size(x, axes[1]))

    def halved_if(op: Ops, x: gs.Tensor, test: Change) -> gs.Tensor:
        return op.Where(test(op, op.graph.inputs[0]), op.Mul(x, 0.5), x)

    for tensor in victim.activations:
        if tensor.inputs[0].op in _LAYERS:
            for what, test in tests.items():
                yield victim.on_result(tensor, f"halved {what}", partial(halved_if, test=test))


def state_leaks(victim: Victim) -> Iterator[Damage]:
    for tensor in (each for each in victim.graph.inputs if each.name in victim.state):
        for node, factor in itertools.product(list(tensor.outputs), (0.9999, 0.999, 0.9)):
            index = [each is tensor for each in node.inputs].index(True)
            what = f"`{tensor.name}` times {factor}"
            yield victim.on_operand(node, index, what, lambda op, x, f=factor: op.Mul(x, f))


def one_integer_wrong(victim: Victim) -> Iterator[Damage]:
    for tensor in victim.made:
        values, width = victim.values[tensor.name], (tensor.shape or [None])[-1]
        if values.dtype.kind == "i" and victim.reads[tensor.name] and isinstance(width, int):
            last = (np.arange(width) == width - 1).astype(values.dtype)
            yield victim.on_result(tensor, "last one off", lambda op, x, n=last: op.Add(x, n))


def quantization_scale_wrong(victim: Victim) -> Iterator[Damage]:
    for node, index, scale in victim.constants("QuantizeLinear", "DequantizeLinear"):
        if index == 1:
            factor = float(victim.rng.choice([0.125, 0.5, 2, 16]))
            yield victim.on_constant(node, 1, f"scale times {factor}", factor * scale)
            if scale.size > 1:
                yield victim.on_constant(node, 1, "scales reversed", scale[::-1])


KINDS = (
    axis_swapped,
    bias_dropped,
    mask_dropped,
    channel_scaled,
    size_frozen,
    rows_mixed,
    input_ignored,
    slice_off_by_one,
    layer_coarse,
    range_end_lost,
    inputs_exchanged,
    wrong_at_some_sizes,
    state_leaks,
    one_integer_wrong,
    quantization_scale_wrong,
)
