"""Reads or generates input samples, validates them, and resizes them to the shapes under test."""

from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the name `bfloat16`)
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
