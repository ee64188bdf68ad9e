"""Works around a TensorRT bug at a single node, by replacing the node with an equivalent.

There are four workarounds: `barrier` and `copy` prevent kernel fusion after the node, `rewrite`
computes it with other ops, and `fp32` runs it in fp32. None changes the function or lowers its
precision.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.graph.projections import Projection
from trtbuild.graph.sizes import shapes
from trtbuild.passes.accumulation import narrow_result
from trtbuild.passes.barriers import copied
from trtbuild.passes.speed.fuse_attention import as_matmuls
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.targets.table import HALF

_QDQ = ("QuantizeLinear", "DequantizeLinear")
_MOVING = ("Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze")
_NO_ARITHMETIC = (*_MOVING, *_QDQ, "Cast", "ConstantOfShape", "Shape", "Transpose", "Unsqueeze")
_MOST_GROUPS = 64


@dataclass(frozen=True)
class Form:
    fits: Callable[[gs.Node], bool]
    apply: Callable[[gs.Node, Ops], None]


def repair(graph: gs.Graph, forms: Mapping[str, RepairForm]) -> list[str]:
    """Apply workarounds for TensorRT bugs to individual nodes, in the order given.

    `forms` maps a node's name to a key of `FORMS`. Return the names of the nodes that
    do not exist, or that their workaround does not apply to.
    """
    unused = []
    for name, form in forms.items():
        node = next((each for each in graph.nodes if each.name == name), None)
        if node is None or not FORMS[form].fits(node):
            unused.append(name)
            continue
        FORMS[form].apply(node, Ops(graph, f"{name}/{form}"))
    walk.tidy(graph)
    shapes.infer(graph)
    return unused


def _can_have_a_barrier(node: gs.Node) -> bool:
    """Return whether a barrier against kernel fusion can be put after this node.

    Scalars and vectors are excluded because they may be used to compute a shape. Q/DQ nodes and
    weights are excluded because they must feed their layer directly.
    """
    result = node.outputs[0]
    reads_data = any(isinstance(each, gs.Variable) for each in node.inputs)
    is_a_float_map = walk.is_float(result) and len(result.shape or ()) > 1
    return reads_data and is_a_float_map and node.op not in (*_QDQ, "TensorScatter")


def _add_barrier(node: gs.Node, op: Ops) -> None:
    """Stop TensorRT from fusing a node with its consumers.

    The output x is replaced by Min(x, ReduceMax(x)), which equals x. ReduceMax needs all of x
    before any consumer can start, so they cannot share a kernel with the node.
    """
    result, before = _detach_result(node)
    op.replace(result, op.Min(before, op.ReduceMax(before)))


def _add_copy(node: gs.Node, op: Ops) -> None:
    """Stop all fusion after a node, even with the reduction that a barrier itself has."""
    result, before = _detach_result(node)
    op.replace(result, copied(op, before))


def _detach_result(node: gs.Node) -> tuple[gs.Tensor, gs.Tensor]:
    """Give a node a new output, and return the tensor that its consumers read and the new one."""
    result = node.outputs[0]
    before = node.outputs[0] = gs.Variable(f"{result.name}/unfused", result.dtype, result.shape)
    return result, before


def _can_be_widened(node: gs.Node) -> bool:
    is_quantized = any(walk.producer(each, *_QDQ) for each in node.inputs)
    is_narrow = walk.is_dtype(node.outputs[0], *HALF)
    is_fixed = node.op in (*_NO_ARITHMETIC, "Attention", "TensorScatter") or walk.bodies(node)
    return is_narrow and not is_quantized and not is_fixed and not node.op.startswith("Random")


def _widen(node: gs.Node, op: Ops) -> None:
    node.inputs = [
        op.cast(each, np.float32) if walk.is_dtype(each, *HALF) else each for each in node.inputs
    ]
    for index, result in enumerate(list(node.outputs)):
        if walk.is_dtype(result, *HALF):
            narrow_result(node, op, index)


def _can_be_rewritten(node: gs.Node) -> bool:
    if any(walk.producer(each, *_QDQ) for each in node.inputs):
        return False
    if node.op in ("Einsum", "MatMul"):
        return len(node.inputs[0].shape or ()) > 1 and _matrix(node) is not None
    if node.op == "Conv":
        has_constants = all(isinstance(each, gs.Constant) for each in node.inputs[1:])
        return has_constants and 1 < node.attrs.get("group", 1) <= _MOST_GROUPS
    return node.op == "Attention"


def _rewrite(node: gs.Node, op: Ops) -> None:
    form = {"Attention": as_matmuls, "Conv": _conv_by_group}.get(node.op, _matmul_as_conv)
    op.replace(node.outputs[0], form(node, op))


def _matrix(node: gs.Node) -> np.ndarray | None:
    """Return a linear layer's constant weight as [in, out], or None for any other node.

    The constant may be behind a Cast, such as the one that the `wide_sums` pass adds.
    """
    if (layer := Projection.of(node)) is None:
        return None
    cast = walk.producer(node.inputs[1], "Cast")
    values = walk.constant(cast.inputs[0] if cast else node.inputs[1])
    return values if values is None or layer.output_axis else values.T


def _matmul_as_conv(node: gs.Node, op: Ops) -> gs.Tensor:
    data, matrix = node.inputs[0], _matrix(node)
    assert matrix is not None
    kernel = np.ascontiguousarray(matrix.T, walk.dtype_of(data))[:, :, None, None]
    result = op.Conv(op.Reshape(data, [-1, len(matrix), 1, 1]), kernel)
    leading = op.Slice(op.Shape(data), [0], [-1])
    return op.Reshape(result, op.shape(leading, len(kernel)))


def _conv_by_group(node: gs.Node, op: Ops) -> gs.Tensor:
    groups, (data, *constants) = node.attrs["group"], node.inputs
    slices = op.Split(data, np.full(groups, constants[0].shape[1]), outputs=groups, axis=1)
    operands = zip(slices, *(np.split(each.values, groups) for each in constants), strict=True)
    return op.Concat(*(op.Conv(*each, **node.attrs | {"group": 1}) for each in operands), axis=1)


FORMS: dict[RepairForm, Form] = {
    "barrier": Form(_can_have_a_barrier, _add_barrier),
    "copy": Form(_can_have_a_barrier, _add_copy),
    "rewrite": Form(_can_be_rewritten, _rewrite),
    "fp32": Form(_can_be_widened, _widen),
}
"""The workarounds, keyed by their names in a recipe. The cheapest at run time comes first."""
