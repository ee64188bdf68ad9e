"""From the pixels that a caller sends to one input of the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array
from trtbuild.errors import RecipeError
from trtbuild.frontends.wrapping import frames
from trtbuild.graph import walk
from trtbuild.graph.formula import Formula
from trtbuild.recipe.pixels import FRAME, layout_of
from trtbuild.recipe.processing import Preprocess
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class Preparation:
    model: TensorSpec
    given: Preprocess

    def __post_init__(self) -> None:
        spec, key = self.model, ("preprocess", self.model.name)
        if len(spec.shape) != 4 or not isinstance(self.channels, int):
            raise RecipeError(
                f"`preprocess` takes a batch of pictures with fixed channels, and has {spec}",
                key=key,
            )
        if "float" not in spec.dtype:
            raise RecipeError(f"`preprocess` makes floats, and the model takes {spec}", key=key)
        for name in ("mean", "std"):
            if (count := len(getattr(self.given, name))) not in (1, self.channels):
                raise RecipeError(
                    f"`{name}` has {count} numbers for {self.channels} channel(s)", key=(*key, name)
                )
        if self._swaps_channels and self.channels not in (1, 3):
            raise RecipeError(f"{spec} is neither RGB nor BGR", key=(*key, "channel_order"))
        for own, wanted in zip(self.sides, self.given.size or (), strict=False):
            if isinstance(own, int) and own != wanted:
                raise RecipeError(
                    f"this gives {list(self.given.size or ())}, and the model takes {spec}",
                    fix=f"write {list(self.sides)}",
                    key=key,
                )

    @property
    def channels(self) -> int:
        return self.model.shape[self._model_layout.index("c")]  # type: ignore[return-value]

    @property
    def sides(self) -> tuple[int | str | None, ...]:
        return tuple(self.model.shape[self._model_layout.index(axis)] for axis in "hw")

    @property
    def fixed_dimensions(self) -> dict[Any, int]:
        """The model's own height and width, where the plan's resizing decides them."""
        pairs = zip(self.sides, self.given.size or (), strict=False)
        return {name: size for name, size in pairs if isinstance(name, str)}

    @property
    def sent(self) -> TensorSpec:
        sides = FRAME if self.given.size else self.sides
        sizes = dict(zip("nchw", (self.model.shape[0], self.channels, *sides), strict=True))
        dtype = self.given.dtype or self.model.dtype
        return TensorSpec(
            name=self.model.name,
            dtype=dtype,
            shape=tuple(sizes[axis] for axis in self._layout),
            range=None if dtype == "uint8" else (0, 255 if self.given.scale < 1 else 1),
        )

    def placements(self, sent: Array) -> list[frames.Placement]:
        height, width = (sent.shape[self._layout.index(axis)] for axis in "hw")
        return frames.placements(self.given, (height, width))

    def __call__(self, sent: Array) -> Array:
        given, pixels = self.given, sent.astype(np.float32)
        for axis, place, size in (
            zip("hw", self.placements(sent), given.size, strict=True) if given.size else ()
        ):
            pixels = frames.resampled(pixels, self._layout.index(axis), place, size, given.fill)
        pixels = np.einsum(f"{self._layout}->nhwc", pixels)[
            ..., :: -1 if self._swaps_channels else 1
        ]
        values = (pixels * given.scale - np.array(given.mean)) / np.array(given.std)
        return np.einsum(f"nhwc->{self._model_layout}", values).astype(self.model.dtype, order="C")

    def prepend(self, op: Formula, sent: gs.Variable, inner: gs.Variable) -> list[frames.Placement]:
        """Computes the model's input `inner` from `sent`."""
        pixels, places = op.cast(sent, np.float32), []
        if size := self.given.size:
            axes = [self._layout.index(axis) for axis in "hw"]
            places = frames.placements_in(op, self.given, [op.size(sent, axis) for axis in axes])
            fill = None if self.given.resize and not self.given.crop else self.given.fill
            for axis, place, side in zip(axes, places, size, strict=True):
                pixels = frames.resampled_in(op, pixels, axis, place, side, fill)
        if self._layout != self._model_layout:
            pixels = op.Transpose(pixels, perm=[self._layout.index(a) for a in self._model_layout])
        op.replace(inner, op.cast(self._normalized(op, pixels, inner), self.model.dtype))
        return places

    @property
    def _model_layout(self) -> str:
        return layout_of(self.model.shape)

    @property
    def _layout(self) -> str:
        return self.given.layout or self._model_layout

    @property
    def _swaps_channels(self) -> bool:
        return self.given.channel_order != self.given.model_channel_order

    def _normalized(self, op: Formula, pixels: gs.Tensor, inner: gs.Variable) -> gs.Tensor:
        """As `(pixels - centre) * gain`, of which a first convolution takes what it can."""
        given, ones, axis = self.given, np.ones(self.channels), self._model_layout.index("c")
        gain, centre = ones * given.scale / given.std, ones * given.mean / given.scale
        order = np.arange(self.channels)[:: -1 if self._swaps_channels else 1]

        def by_channel(values: Array) -> Array:
            return values.astype(np.float32).reshape([-1] + [1] * (3 - axis))

        readers = [user for user in inner.outputs if user.op != "Shape"]
        is_output = any(inner is each for each in op.graph.outputs)
        if not is_output and all(_is_a_plain_convolution(each, inner) for each in readers):
            # Padding stands for the mean colour, which a folded mean would turn black.
            centre_folds = not any(map(walk.pads, readers))
            for each in readers:
                _fold(op, each, gain, centre * centre_folds, order)
            is_centred = centre_folds or not centre.any()
            return pixels if is_centred else op.Sub(pixels, by_channel(centre[order]))
        pixels = op.Gather(pixels, order, axis=axis) if self._swaps_channels else pixels
        pixels = op.Sub(pixels, by_channel(centre)) if centre.any() else pixels
        return op.Mul(pixels, by_channel(gain))


def _is_a_plain_convolution(node: gs.Node, data: gs.Tensor) -> bool:
    return (
        node.op == "Conv"
        and node.attrs.get("group", 1) == 1
        and all(isinstance(each, gs.Constant) for each in node.inputs[1:] if each.name)
        and walk.is_dtype(data, np.float32)
    )


def _fold(op: Formula, node: gs.Node, gain: Array, centre: Array, order: Array) -> None:
    weight = node.inputs[1].values * gain[:, None, None]
    given = walk.constant(walk.optional(node, 2))
    bias = (0 if given is None else given) - np.einsum("oihw,i->o", weight, centre)
    node.inputs = [node.inputs[0], *(op.constant(a, np.float32) for a in (weight[:, order], bias))]
