"""Saves and loads calibration results, as readable JSON that a later build can reuse."""

from __future__ import annotations

import json
import math
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from trtbuild.data import Arrays
from trtbuild.errors import RecipeError
from trtbuild.precision.formats import LARGEST_CODE
from trtbuild.recipe.precision import Precision

KEY = ("calibration", "cache")
_MOST_BYTES = 1 << 28
_TABLES = ("clip", "largest", "smoothing", "means", "lowest", "guessed")


@dataclass
class Ranges:
    """Holds calibration results by tensor name, for the graph after `smoothing` is applied."""

    clip: dict[str, float] = field(default_factory=dict)
    """The magnitude at which a quantized tensor saturates."""
    largest: dict[str, float] = field(default_factory=dict)
    """The largest magnitude seen, which decides whether fp16 can hold the tensor."""
    smoothing: Arrays = field(default_factory=dict)
    """The factor that each channel is divided by before it is quantized."""
    means: Arrays = field(default_factory=dict)
    """The mean of each channel, with which biases are corrected."""
    lowest: dict[str, float] = field(default_factory=dict)
    """The known lower bound of a tensor, such as 0 for a Relu's result."""
    guessed: dict[str, float] = field(default_factory=dict)
    """The largest magnitude if an input with no `range` holds large values."""
    codes: Arrays = field(default_factory=dict)
    """The quantized weights from compensated rounding, by node name. They are not saved."""

    def save(self, path: Path) -> None:
        """Write the ranges as JSON, with one tensor on each line."""
        tables = ['"format": 1']
        for title in _TABLES:
            table = getattr(self, title)
            lines = (f"  {json.dumps(name)}: {_text(values)}" for name, values in table.items())
            tables.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
        path.write_text("{\n" + ",\n".join(tables) + "\n}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Ranges:
        """Read a file that `save` wrote, or a calibration cache of TensorRT 8 or 10."""
        try:
            with path.open("rb") as file:
                content = file.read(_MOST_BYTES)
        except OSError as error:
            raise RecipeError(f"cannot read {path}: {error.strerror}", key=KEY) from error
        text = content.decode(json.detect_encoding(content), errors="replace")
        if text.lstrip().startswith("TRT-"):
            return cls(clip=_tensorrt_cache(text, path))
        try:
            stored = _Stored.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            raise RecipeError(
                f"{path} is neither a file of ranges nor a TensorRT calibration cache: "
                + ": ".join([*map(str, problem["loc"]), problem["msg"]]),
                fix="a calibration cache begins with a line like `TRT-8601-EntropyCalibration2`",
                key=KEY,
            ) from None
        smoothing, means = (
            {name: np.array(values, np.float32) for name, values in table.items()}
            for table in (stored.smoothing, stored.means)
        )
        return cls(stored.clip, stored.largest, smoothing, means, stored.lowest, stored.guessed)


_Magnitude = Annotated[float, Field(ge=0)]


class _Stored(BaseModel, allow_inf_nan=False):
    format: Literal[1]
    clip: dict[str, _Magnitude] = {}
    largest: dict[str, _Magnitude] = {}
    smoothing: dict[str, list[Annotated[float, Field(gt=1e-9, lt=1e9)]]] = {}
    means: dict[str, list[float]] = {}
    lowest: dict[str, float] = {}
    guessed: dict[str, _Magnitude] = {}


def _text(values: object) -> str:
    if isinstance(values, np.ndarray):
        return f"[{', '.join(map(_text, values.tolist()))}]"
    return f"{values:.5g}"


def _tensorrt_cache(text: str, path: Path) -> dict[str, float]:
    """Parse a TensorRT calibration cache, whose lines are `name: float32 scale in hex`."""
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    clip = {}
    for number, line in lines[1:]:
        if not (match := re.fullmatch(r"(.+):\s*([0-9a-fA-F]{1,8})", line)):
            raise RecipeError(
                f"{path}:{number}: this line of the calibration cache is malformed; expected a "
                "line like `tensor_name: 3c010204` (a scale in hex)",
                key=KEY,
            )
        (scale,) = struct.unpack(">f", bytes.fromhex(match[2].zfill(8)))
        if 0 < scale < math.inf:  # Other values mark tensors that TensorRT could not measure.
            clip[match[1].strip()] = scale * LARGEST_CODE[Precision.INT8]
    return clip
