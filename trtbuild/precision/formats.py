"""Defines the dtype, range and minimum opset of each precision, and quantizes arrays."""

from __future__ import annotations

import numpy as np

from trtbuild.data import Array
from trtbuild.recipe.precision import Precision

DTYPES = {
    Precision.FP32: "float32",
    Precision.FP16: "float16",
    Precision.BF16: "bfloat16",
    Precision.INT8: "int8",
    Precision.FP8: "float8_e4m3fn",
    Precision.INT4: "int4",
}
PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}
LARGEST_CODE = {Precision.INT8: 127, Precision.FP8: 448, Precision.INT4: 7}
OPSETS = {Precision.BF16: 22, Precision.INT8: 19, Precision.FP8: 19, Precision.INT4: 21}
"""The first opset in which Conv takes bf16, or Q/DQ takes fp16 scales, fp8 or int4 blocks."""


def scale_for(largest: Array | float, precision: Precision) -> Array:
    """Return the quantization scale for a magnitude. It is positive, finite and exact in fp16."""
    wanted = np.where(largest, largest, 1) / LARGEST_CODE[precision]
    half = np.finfo(np.float16)
    scale = np.clip(wanted, half.smallest_subnormal, half.max / 2).astype(np.float16)
    is_short = scale < wanted * (1 - float(half.eps))  # A subnormal scale may round far down.
    return np.asarray(np.where(is_short, np.nextafter(scale, half.max), scale), np.float32)


def quantized(values: Array, scale: Array, precision: Precision) -> Array:
    codes = np.clip(values / scale, *code_range(precision))
    return (codes if precision == Precision.FP8 else np.rint(codes)).astype(DTYPES[precision])


def code_range(precision: Precision) -> tuple[int, int]:
    """Return the lowest and highest quantized value. Only int4 is asymmetric, to use all 16."""
    highest = LARGEST_CODE[precision]
    return (-highest - 1 if precision == Precision.INT4 else -highest), highest
