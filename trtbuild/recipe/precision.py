"""Defines the precisions that a graph can compute in, and their order."""

from __future__ import annotations

from enum import Enum


class Precision(str, Enum):
    """A number format. Members are ordered from highest to lowest, and compare equal to strings."""

    EXACT = "exact"
    """Integer arithmetic, which rounds nothing. A recipe cannot ask for it."""
    FP32 = "fp32"
    TF32 = "tf32"
    """fp32 whose matmuls round their operands, as on a GPU. `builder.tf32` allows it."""
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"
    INT4 = "int4"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def is_quantized(self) -> bool:
        return self in (Precision.INT8, Precision.FP8, Precision.INT4)


def lowest(*precisions: Precision) -> Precision:
    return max(precisions, key=list(Precision).index, default=Precision.EXACT)
