"""Stops TensorRT-RTX from confusing linear layers that have one input size and different widths.

If two such matmuls have weights of [in, out], one of them may give garbage for up to 1.5% of all
row counts. Those are scattered, so checks at a few shapes rarely meet one. It is most likely if the
widths differ by a power of two, and has been seen if they differ by two such powers, as in 64 + 32.

With weights of [out, in] it does not happen, and the layers are as fast. But RTX chooses the layout
itself for layers that it merges, and for weight-only quantization. Those get spare columns instead.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.projections import Projection, WeightTransposer, projections, write_transposed
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context

Group = list[Projection]


def avoid(graph: gs.Graph, context: Context) -> None:
    # Padding comes first, since a bf16 weight is not recognized once it is transposed.
    for step in (_pad_weights, _transpose_weights):
        step(graph, context)
        if context.changes:
            walk.tidy(graph)
            shapes.infer(graph)


def _pad_weights(graph: gs.Graph, context: Context) -> None:
    """Add spare columns to the layers whose layout RTX chooses, if their widths may be confused."""
    found = list(projections(graph))
    spare = _spare_columns(filter(_is_rearranged, _merged(each for _, each in found)))
    for scope, layer in found:
        if not (count := spare.get(layer.node.name)):
            continue
        if not layer.can_have_spare_columns:
            context.decline(layer.node, "it has computed scales, or blocks along its output axis")
            continue
        op, result = Ops(scope, layer.node.name), _narrowed_result(layer.node, scope)
        op.replace(result, layer.with_spare_columns(op, count, walk.dtype_of(result)))
        context.changes["spare columns added"] += 1


def _narrowed_result(node: gs.Node, scope: gs.Graph) -> gs.Variable:
    """Return a layer's result, after the Cast that ends an fp32 sum, if it has one.

    TensorRT fuses that Cast into the matmul's kernel, so no Slice may come between them.
    """
    result = node.outputs[0]
    if len(node.inputs) > 2 or len(result.outputs) != 1 or result.name in walk.exposed(scope):
        return result
    reader = result.outputs[0]
    is_narrowing = reader.op == "Cast" and walk.is_dtype(reader.outputs[0], "float16")
    return reader.outputs[0] if is_narrowing and any(reader is n for n in scope.nodes) else result


def _transpose_weights(graph: gs.Graph, context: Context) -> None:
    """Store the weights as [out, in], wherever layers of one input size differ in width."""
    found, transposed = list(projections(graph)), WeightTransposer()
    widths: dict[int, set[int]] = defaultdict(set)
    for group in _merged(each for _, each in found):
        own = [each.out_features for each in group]
        widths[group[0].in_features] |= {*own, sum(own)}
    for scope, layer in found:
        is_safe = layer.output_axis == 0 or len(widths[layer.in_features]) == 1
        if is_safe or layer.is_weight_only:
            continue
        node, op = layer.node, Ops(scope, f"{layer.node.name}/transposed")
        weight = transposed(node.inputs[1], op)
        if node.op == "Gemm":
            node.inputs[1], node.attrs["transB"] = weight, 1
        else:
            write_transposed(node, weight, op)
        context.changes["weights transposed"] += 1


def _spare_columns(groups: Iterable[Group]) -> dict[str, int]:
    """Return, by node name, the fewest columns to add so that no two widths may be confused."""
    taken: dict[int, set[int]] = defaultdict(set)
    spare: dict[str, int] = {}
    # The first groups keep their width. A Slice could keep attention from being fused.
    for group in sorted(groups, key=lambda each: (_is_qkv(each), len(each)), reverse=True):
        others = taken[group[0].in_features]
        for count in itertools.count(0, _aligned_columns(group[0])):
            width = sum(each.out_features + count for each in group)
            if not any(_may_be_confused(width, other) for other in others):
                break
        others.add(width)
        spare |= {each.node.name: count for each in group}
    return spare


def _aligned_columns(layer: Projection) -> int:
    """Return how many columns to add at a time, so that the rows stay aligned for tensor cores."""
    if (rounded := walk.producer(layer.node.inputs[1], "DequantizeLinear")) is None:
        return 8
    return 32 if walk.is_dtype(rounded.inputs[0], "int4") else 16


def _merged(layers: Iterable[Projection]) -> list[Group]:
    """Group the linear layers that RTX runs as one matmul: those of one input and one dtype."""
    groups = defaultdict(list)
    for each in layers:
        runs_alone = each.is_weight_only and not walk.is_dtype(each.weight, "int4")
        groups[each.node.name if runs_alone else (each.data.name, each.weight.dtype)].append(each)
    return list(groups.values())


def _is_rearranged(group: Group) -> bool:
    """Return whether RTX lays out a group's weights in its own way, however they are stored."""
    return len(group) > 1 or _is_qkv(group) or group[0].is_weight_only


def _is_qkv(group: Group) -> bool:
    return sum(each.out_features for each in group) == 3 * group[0].in_features


def _may_be_confused(one: int, other: int) -> bool:
    """Return whether two widths differ by a power of two, or by the sum or difference of two."""
    gap = abs(one - other)
    lowest_bit = gap & -gap
    return gap.bit_count() in (1, 2) or (gap + lowest_bit).bit_count() == 1
