"""Converts the raw pixels that a caller sends into one input of the model."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu.session import Session
from trtbuild.data import Array, image_transforms
from trtbuild.data.sizing import Placement
from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.wrapping import resize_nodes
from trtbuild.frontends.wrapping.preprocess_steps import check_frames, resolve
from trtbuild.graph import origins, walk
from trtbuild.graph.formula import Formula
from trtbuild.passes.framework import OLDEST_OPSET
from trtbuild.recipe.schema.libraries import TIMM
from trtbuild.recipe.schema.media import lacks_a_processor
from trtbuild.recipe.schema.pixels import FRAME, layout_of
from trtbuild.records.graph import Origin, TensorSpec


class Preprocessor:
    """Implements `preprocess` for one input, both in numpy for the reference and as ONNX nodes."""

    def __init__(self, spec: TensorSpec, settings: SourceSettings) -> None:
        self.model, self.given = spec, settings.preprocess[spec.name]
        self._model_layout = layout_of(spec.shape) if len(spec.shape) == 4 else ""
        self._layout, key = self.given.layout or self._model_layout, ("preprocess", spec.name)
        channels = spec.shape[self._model_layout.index("c")] if self._model_layout else None
        if not isinstance(channels, int):
            raise RecipeError(
                "`preprocess` takes a batch of images with fixed channels, but the model takes "
                f"{spec}",
                fix="give this input a shape such as [batch, 3, height, width] under `inputs`",
                key=key,
            )
        if "float" not in spec.dtype:
            raise RecipeError(
                f"`preprocess` produces floats, but the model takes {spec}",
                fix="remove `preprocess` for this input",
                key=key,
            )
        self.channels = channels
        processor = _processor_for(spec, settings)
        load = partial(image_transforms.load, *processor, channels, key) if processor else None
        self.warnings = []
        if settings.model.huggingface and not (processor or self.given.mean or self.given.std):
            self.warnings.append(
                f"the checkpoint has no image processor for `{spec.name}`, so `mean` is 0 and "
                "`std` is 1; state those that it was trained with"
            )
        self.steps = resolve(self.given, load, key)
        self.size = self.steps.sizing.size if self.steps.sizing else ()
        written = settings.inputs.get(spec.name)
        if self.given.resize == "auto" and not (written and written.shape):
            # The size in a model's config is only a guess: DINOv2 has 518 there, and takes 224.
            sizes = dict(zip("nchw", (spec.shape[0], channels, *self.size), strict=True))
            named = dict(zip("hw", self.sides, strict=True))
            sizes |= {axis: side for axis, side in named.items() if isinstance(side, str)}
            shape = tuple(sizes[axis] for axis in self._model_layout)
            self.model = spec.model_copy(update={"shape": shape})
        self._check_against_the_model()
        if self.steps.sizing:
            check_frames(self.steps.sizing, settings.profiles)

    def _check_against_the_model(self) -> None:
        spec, key = self.model, ("preprocess", self.model.name)
        for name in ("mean", "std"):
            if (count := len(getattr(self.steps.normalization, name))) not in (1, self.channels):
                raise RecipeError(
                    f"`{name}` has {count} numbers for {self.channels} channel(s)",
                    fix="write one number, or one for each channel",
                    key=(*key, name),
                )
        if self._swaps_channels and self.channels not in (1, 3):
            raise RecipeError(
                f"the input {spec} has {self.channels} channels, so it is neither RGB nor BGR",
                fix="remove `channel_order`, which needs 3 channels",
                key=(*key, "channel_order"),
            )
        pairs = zip(self.sides, self.size, strict=False)
        if any(isinstance(side, int) and side != wanted for side, wanted in pairs):
            raise RecipeError(
                f"`preprocess` resizes images to {list(self.size)}, but the model takes {spec}",
                fix=f"write {list(self.sides)} as the size in `preprocess`",
                key=key,
            )

    @property
    def sides(self) -> tuple[int | str | None, ...]:
        """The height and width of the model's input."""
        return tuple(self.model.shape[self._model_layout.index(axis)] for axis in "hw")

    @property
    def fixed_dimensions(self) -> dict[Any, int]:
        """The sizes that resizing gives to the model's dynamic height and width, by name."""
        pairs = zip(self.sides, self.size, strict=False)
        return {name: size for name, size in pairs if isinstance(name, str)}

    @property
    def sent(self) -> TensorSpec:
        """The spec of the plan's input, which the caller sends."""
        sides = FRAME if self.size else self.sides
        sizes = dict(zip("nchw", (self.model.shape[0], self.channels, *sides), strict=True))
        dtype = self.given.dtype or self.model.dtype
        return TensorSpec(
            name=self.model.name,
            dtype=dtype,
            shape=tuple(sizes[axis] for axis in self._layout),
            range=(0, 255) if dtype != "uint8" and self.given.takes_0_to_255 else None,
        )

    def placements(self, sent: Array) -> list[Placement]:
        height, width = (sent.shape[self._layout.index(axis)] for axis in "hw")
        return self.steps.sizing.placements(height, width) if self.steps.sizing else []

    def __call__(self, sent: Array) -> Array:
        """Resize and normalize a batch of raw images in numpy, and return the model's input."""
        pixels = np.einsum(f"{self._layout}->nhwc", sent)
        pixels = pixels[..., ::-1] if self.given.channel_order == "bgr" else pixels
        if self.size:
            sized = [self._sized(frame) for frame in pixels]
            pixels = np.reshape(sized, (len(pixels), *self.size, self.channels))
        values = self.steps.normalization(pixels.astype(np.float32))
        return np.einsum(f"nhwc->{self._model_layout}", values).astype(self.model.dtype, order="C")

    def _sized(self, frame: Array) -> Array:
        """Resize one RGB image with the model's image processor, or else with Pillow or numpy."""
        steps = self.steps
        assert steps.sizing
        if not (steps.rounds or steps.library):
            return steps.sizing(frame.astype(np.float32))
        levels = np.floor(frame.clip(0, 255) + 0.5) if frame.dtype != np.uint8 else frame
        levels = np.ascontiguousarray(levels, np.uint8)
        expected = steps.library.sized(levels) if steps.library else steps.sizing(levels)
        if expected.shape[:2] != self.size:
            raise RecipeError(
                f"the model's image processor has no fixed output size: it resizes an image of "
                f"{list(frame.shape[:2])} to {list(expected.shape[:2])}, "
                f"but others to {list(self.size)}",
                fix="narrow the range of image sizes in the profile, or remove `resize` and "
                "resize the images yourself",
                key=("preprocess", self.model.name, "resize"),
            )
        # A pixel that is off by 1 moves a model's output by more than the fp32 tolerance. So use
        # the graph's pixel wherever only rounding differs. Any other difference still fails the
        # check.
        actual = self._resize_session({"frame": frame[np.newaxis]})["sized"][0]
        return np.where(steps.sizing.matches(levels, actual, expected), actual, expected)

    @cached_property
    def _resize_session(self) -> Session:
        """A CPU session that runs only the resize nodes."""
        assert self.steps.sizing
        frame = gs.Variable("frame", np.float32, [1, *FRAME, self.channels])
        op = Formula(gs.Graph([], [frame], opset=OLDEST_OPSET), "resize")
        sized, _ = resize_nodes.sized(
            op, frame, (1, 2), self.steps.sizing, rounds=self.steps.rounds
        )
        sized.name, op.graph.outputs = "sized", [sized]
        return Session(op.graph)

    def prepend(
        self, op: Formula, sent: gs.Variable, inner: gs.Variable, where: origins.Origins
    ) -> list[Placement]:
        """Add nodes that compute the model's input `inner` from the raw images in `sent`.

        Return where the original image lies in that input, along the height and the width.
        """
        steps, placements = self.steps, list[Placement]()
        with origins.given(op.graph, where, Origin(module="preprocess", needs_fp32=steps.rounds)):
            if steps.sizing:
                axes = [self._layout.index(axis) for axis in "hw"]
                pixels, placements = resize_nodes.sized(
                    op, sent, axes, steps.sizing, rounds=steps.rounds
                )
            else:
                pixels = op.cast(sent, np.float32)
        with origins.given(op.graph, where, Origin(module="preprocess")):
            if self._layout != self._model_layout:
                order = [self._layout.index(axis) for axis in self._model_layout]
                pixels = op.Transpose(pixels, perm=order)
            op.replace(inner, op.cast(self._normalized(op, pixels, inner), self.model.dtype))
        return placements

    @property
    def _swaps_channels(self) -> bool:
        return self.given.channel_order != self.steps.normalization.channel_order

    def _normalized(self, op: Formula, pixels: gs.Tensor, inner: gs.Variable) -> gs.Tensor:
        """Add nodes that normalize the pixels, or fold that into the first conv if possible."""
        given, ones = self.steps.normalization, np.ones(self.channels)
        axis = self._model_layout.index("c")
        gain, centre = ones * given.scale / given.std, ones * given.mean / given.scale
        order = np.arange(self.channels)[:: -1 if self._swaps_channels else 1]

        def by_channel(values: Array) -> Array:
            return values.astype(np.float32).reshape([-1] + [1] * (3 - axis))

        readers = [user for user in inner.outputs if user.op != "Shape"]
        is_output = any(inner is each for each in op.graph.outputs)
        if not is_output and all(_is_a_plain_convolution(each, inner) for each in readers):
            # Zero padding represents the mean color, and would become black if the mean were
            # folded.
            centre_folds = not any(map(walk.pads, readers))
            for each in readers:
                _fold(op, each, gain, centre if centre_folds else np.zeros_like(centre), order)
            is_centred = centre_folds or not centre.any()
            return pixels if is_centred else op.Sub(pixels, by_channel(centre[order]))
        pixels = op.Gather(pixels, order, axis=axis) if self._swaps_channels else pixels
        pixels = op.Sub(pixels, by_channel(centre)) if centre.any() else pixels
        return op.Mul(pixels, by_channel(gain))


def _processor_for(spec: TensorSpec, settings: SourceSettings) -> tuple[str, dict[str, Any]] | None:
    """Return the name and args of the model's image processor, if it has one for this input."""
    processor = settings.model.processor
    if processor is None or lacks_a_processor(
        Path(processor[0], processor[1].get("subfolder", ""))
    ):
        return None
    return (
        processor if processor[0].startswith(TIMM) or image_transforms.PIXELS in spec.name else None
    )


def _is_a_plain_convolution(node: gs.Node, data: gs.Tensor) -> bool:
    return (
        node.op == "Conv"
        and node.attrs.get("group", 1) == 1
        and all(isinstance(each, gs.Constant) for each in node.inputs[1:] if each.name)
        and walk.is_dtype(data, np.float32)
    )


def _fold(op: Formula, node: gs.Node, gain: Array, centre: Array, order: Array) -> None:
    """Fold the normalization and the channel order into a convolution's weight and bias."""
    weight = node.inputs[1].values * gain[:, None, None]
    given = walk.constant(walk.optional(node, 2))
    bias = (0 if given is None else given) - np.einsum("oihw,i->o", weight, centre)
    node.inputs = [node.inputs[0], *(op.constant(a, np.float32) for a in (weight[:, order], bias))]
