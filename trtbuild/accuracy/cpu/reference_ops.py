"""Corrects bugs in the ops of ONNX's reference evaluator."""

from __future__ import annotations

from typing import Any

from onnx.reference.ops.op_average_pool import AveragePool_19

from trtbuild.data import Array


class AveragePool(AveragePool_19):
    """Turns `auto_pad` into explicit pads, since onnx 1.23 ignores dilations in `auto_pad`."""

    op_domain = ""

    def _run(self, x: Array, **attrs: Any) -> Any:  # type: ignore[override]
        if (mode := attrs.get("auto_pad") or "NOTSET") != "NOTSET":
            kernel = attrs["kernel_shape"]
            strides, dilations = (attrs[k] or [1] * len(kernel) for k in ("strides", "dilations"))
            axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
            totals = [
                0 if mode == "VALID" else max((taps - 1) * dilation - (size - 1) % stride, 0)
                for size, taps, stride, dilation in axes
            ]
            before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
            after = [total - each for total, each in zip(totals, before, strict=True)]
            attrs |= {"auto_pad": "NOTSET", "pads": before + after, "ceil_mode": 0}
        return super()._run(x, **attrs)
