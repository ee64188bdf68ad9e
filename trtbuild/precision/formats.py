"""The number formats, by the names that a recipe gives them."""

from __future__ import annotations

import numpy as np

from trtbuild.data import Array

DTYPES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "int8": "int8",
    "fp8": "float8_e4m3fn",
    "int4": "int4",
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
LARGEST_CODE = {"int8": 127, "fp8": 448, "int4": 7}
OPSETS = {"bf16": 22, "int8": 19, "fp8": 19, "int4": 21}
"""The first in which Conv takes bf16, and Q/DQ takes fp16 scales, fp8 or blocks of int4."""


def scale_for(largest: Array | float, precision: str) -> Array:
    """Above zero, finite and exact in fp16, so that lowering the graph does not move it."""
    wanted = np.where(largest, largest, 1) / LARGEST_CODE[precision]
    half = np.finfo(np.float16)
    scale = np.clip(wanted, half.smallest_subnormal, half.max / 2).astype(np.float16)
    is_short = scale < wanted * (1 - float(half.eps))  # subnormal numbers are far apart
    return np.asarray(np.where(is_short, np.nextafter(scale, half.max), scale), np.float32)


def quantized(values: Array, scale: Array, precision: str) -> Array:
    codes = np.clip(values / scale, *code_range(precision))
    return (codes if precision == "fp8" else np.rint(codes)).astype(DTYPES[precision])


def code_range(precision: str) -> tuple[int, int]:
    """With only 16 codes, none is left unused for the sake of symmetry."""
    return -LARGEST_CODE[precision] - (precision == "int4"), LARGEST_CODE[precision]
