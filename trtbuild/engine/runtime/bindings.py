"""Describes a loaded plan's inputs, outputs and optimization profiles."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import trtbuild.data  # noqa: F401  (This import registers bfloat16 with numpy.)

_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
Shape = tuple[int, ...]
InputShapes = Mapping[str, Sequence[int]]
"""Maps each input's name to its shape or, for a shape tensor, to its values."""


@dataclass(frozen=True)
class Binding:
    name: str
    dtype: np.dtype[Any]
    on_host: bool
    """Whether this is a shape tensor, which TensorRT reads or writes in host memory."""

    @cached_property
    def dtype_name(self) -> str:
        return self.dtype.name  # This is cached, since numpy takes microseconds to compute it.

    def bytes_of(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * self.dtype.itemsize


@dataclass(frozen=True)
class ProfileShapes:
    """The min, opt and max input shapes of one optimization profile."""

    low: InputShapes
    opt: InputShapes
    high: InputShapes

    def holds(self, extents: InputShapes) -> bool:
        return all(
            len(extents[name]) == len(low)
            and all(
                a <= x <= b for a, x, b in zip(low, extents[name], self.high[name], strict=True)
            )
            for name, low in self.low.items()
        )

    @property
    def width(self) -> int:
        """The number of different input shapes in the profile."""
        pairs = (zip(low, self.high[name], strict=True) for name, low in self.low.items())
        return math.prod(b - a + 1 for axes in pairs for a, b in axes)

    def __str__(self) -> str:
        def axes(name: str) -> str:
            pairs = zip(self.low[name], self.high[name], strict=True)
            return ", ".join(str(a) if a == b else f"{a}..{b}" for a, b in pairs)

        return " ".join(f"{name}[{axes(name)}]" for name in self.low)


class Interface:
    def __init__(self, trt: Any, engine: Any) -> None:
        self.inputs: list[Binding] = []
        self.outputs: list[Binding] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = engine.get_tensor_dtype(name).name
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            binding = Binding(name, np.dtype(_NUMPY_NAMES.get(dtype, dtype.lower())), on_host)
            (self.inputs if is_input else self.outputs).append(binding)
        self.on_gpu = [each for each in (*self.inputs, *self.outputs) if not each.on_host]
        aliased = getattr(engine, "get_aliased_input_tensor", lambda _: None)  # New in 10.15.
        self.aliases = {o.name: source for o in self.outputs if (source := aliased(o.name))}
        """Maps each output that is written in place to the input whose memory it shares."""
        self.profiles = [self._bounds(engine, i) for i in range(engine.num_optimization_profiles)]

    def buffer_name(self, name: str) -> str:
        """Return the name under which the GPU buffer of the tensor `name` is stored.

        This is `name` itself, unless the tensor is an output that overwrites an input in place.
        Such an output uses that input's buffer.
        """
        return self.aliases.get(name, name)

    def extents(self, arrays: Mapping[str, Any]) -> InputShapes:
        return {
            each.name: tuple(
                np.ravel(arrays[each.name].tolist()).tolist()
                if each.on_host
                else arrays[each.name].shape
            )
            for each in self.inputs
        }

    def narrowest(self, extents: InputShapes) -> int | None:
        """Return the index of the narrowest profile that covers these input shapes, or None.

        The narrowest profile is the one that allows the fewest shapes. Its kernels are the most
        specialized, and so the fastest.
        """
        fitting = [index for index, bounds in enumerate(self.profiles) if bounds.holds(extents)]
        return min(fitting, key=lambda index: self.profiles[index].width, default=None)

    def describe_mismatch(self, extents: InputShapes) -> str:
        """Return the error message for shapes that are outside every profile."""
        given = " ".join(f"{name}{list(sizes)}" for name, sizes in extents.items())
        ranges = (f"  profile {index}: {bounds}" for index, bounds in enumerate(self.profiles))
        return "\n".join([f"no profile of the plan covers the input shapes {given}", *ranges])

    def _bounds(self, engine: Any, profile: int) -> ProfileShapes:
        corners = {
            each.name: engine.get_tensor_profile_values(profile, each.name)
            if each.on_host
            else engine.get_tensor_profile_shape(each.name, profile)
            for each in self.inputs
        }
        return ProfileShapes(
            *({name: tuple(c[i]) for name, c in corners.items()} for i in range(3))
        )
