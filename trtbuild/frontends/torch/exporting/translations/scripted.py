"""Exports adaptive average pooling in scripted modules, whose calls Python cannot intercept."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from onnx import TensorProto

from trtbuild.frontends.torch import private


@contextmanager
def translating_scripts(opset: int) -> Iterator[None]:
    with ExitStack() as registered:
        for rank in (1, 2):
            name = f"aten::adaptive_avg_pool{rank}d"
            torch.onnx.register_custom_op_symbolic(name, partial(_adaptive_average, rank), opset)
            registered.callback(torch.onnx.unregister_custom_op_symbolic, name, opset)
        yield


def _adaptive_average(rank: int, g: Any, x: Any, output_size: Any) -> Any:
    """Emit ONNX nodes for adaptive average pooling, as one MatMul for each pooled axis."""

    def constant(value: Any) -> Any:
        return g.op("Constant", value_t=torch.tensor(value))

    def indices(size: Any, axis: int) -> Any:
        return g.op("Unsqueeze", g.op("Range", zero, size, one), constant([axis]))

    def is_before(index: Any, scale: Any, other: Any, other_scale: Any) -> Any:
        past_other = g.op("Mul", g.op("Add", other, one), other_scale)
        return g.op("Less", g.op("Mul", index, scale), past_other)

    fixed = private.constant_or_value(output_size, "is")
    if isinstance(fixed, list) and set(fixed) == {1}:
        return g.op("GlobalAveragePool", x)
    zero, one = constant(0), constant(1)
    for axis, side in ((-1, 0), (-2, 1))[:rank]:
        old, new = (g.op("Gather", of, constant(axis)) for of in (g.op("Shape", x), output_size))
        window, position = indices(new, side), indices(old, 1 - side)
        inside = g.op(
            "And", is_before(window, old, position, new), is_before(position, new, window, old)
        )
        weights = g.op("Cast", inside, to_i=TensorProto.FLOAT)
        weights = g.op("Div", weights, g.op("ReduceSum", weights, constant([side])))
        weights = g.op("CastLike", weights, x)
        x = g.op("MatMul", weights, x) if side else g.op("MatMul", x, weights)
    return x
