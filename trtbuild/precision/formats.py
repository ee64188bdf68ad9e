"""The number formats, by the names that a recipe gives them."""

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
"""The first in which Conv takes bf16, and Q/DQ takes fp16 scales, fp8 or blocks of int4."""


def scale_for(largest: Array | float, precision: Precision) -> Array:
    """Above zero, finite and exact in fp16, so that lowering the graph does not move it."""
    wanted = np.where(largest, largest, 1) / LARGEST_CODE[precision]
    half = np.finfo(np.float16)
    scale = np.clip(wanted, half.smallest_subnormal, half.max / 2).astype(np.float16)
    is_short = scale < wanted * (1 - float(half.eps))  # subnormal numbers are far apart
    return np.asarray(np.where(is_short, np.nextafter(scale, half.max), scale), np.float32)


def quantized(values: Array, scale: Array, precision: Precision) -> Array:
    codes = np.clip(values / scale, *code_range(precision))
    return (codes if precision == Precision.FP8 else np.rint(codes)).astype(DTYPES[precision])


def code_range(precision: Precision) -> tuple[int, int]:
    """With only 16 codes, none is left unused for the sake of symmetry."""
    return -LARGEST_CODE[precision] - (precision == Precision.INT4), LARGEST_CODE[precision]
