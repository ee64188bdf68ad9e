"""Samples: read or generated, checked against the inputs, and streamed."""

from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the name `bfloat16`)
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
