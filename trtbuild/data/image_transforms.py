"""Loads a hub model's image transform: a transformers processor, or timm's eval transform.

Processors have many settings, and each processor class interprets them differently. So the resize,
crop and normalization are inferred by running the transform on test images, and are used only if
they reproduce its output.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from trtbuild.data import Array, Arrays, processors
from trtbuild.data.sizing import Sizing
from trtbuild.errors import Key, RecipeError, require
from trtbuild.recipe.schema.libraries import TIMM
from trtbuild.tracking import usercode

PIXELS = "pixel_values"
_USUAL_CROP_PCT = 0.875
_COLORS = np.array([[0, 0, 0], [255, 255, 255], [200, 90, 20], [60, 170, 130]], np.uint8)


@dataclass(frozen=True)
class Normalization:
    """Computes `(pixel * scale - mean) / std`, with the channels in `channel_order`."""

    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channel_order: str = "rgb"

    def __call__(self, rgb: Array) -> Array:
        """Normalize pixels whose last axis holds the channels."""
        return np.asarray((self._ordered(rgb) * self.scale - self.mean) / self.std)

    def undo(self, values: Array) -> Array:
        return self._ordered((values * self.std + self.mean) / self.scale)

    def _ordered(self, pixels: Array) -> Array:
        return pixels[..., ::-1] if self.channel_order == "bgr" else pixels


class Transform(ABC):
    """Wraps a transformers or timm image transform, and infers how it normalizes and resizes."""

    filter: str
    """The name of the Pillow resampling filter that the transform is configured with."""
    scale: float = 1 / 255

    def __init__(self, name: str, channels: int, key: Key) -> None:
        self.name, self.channels, self.key = name, channels, key

    def __call__(self, pixels: Array, *, resizes: bool = True) -> Arrays:
        """Preprocess one uint8 image. The result's `pixel_values` are [channels, height, width]."""
        image = Image.fromarray(pixels[..., 0] if self.channels == 1 else pixels)
        with usercode.blaming_user(f"running {self.name}", self.key):
            return self._run(image, resizes=resizes)

    def sized(self, pixels: Array) -> Array:
        """Return an image as this transform resizes and crops it, with pixels from 0 to 255."""
        return self.normalization.undo(np.moveaxis(self(pixels)[PIXELS], 0, -1))

    @cached_property
    def normalization(self) -> Normalization:
        """Infer the transform's scale, mean, std and channel order by running it on solid colors.

        Raises RecipeError if the transform also changes pixel values in some other way.
        """
        colors = _COLORS[:, : self.channels]
        images = (np.full((256, 256, self.channels), color) for color in colors)
        black, white, *others = (self._centre(self(image)[PIXELS]) for image in images)
        with np.errstate(all="ignore"):
            std = 255 * self.scale / (white - black)
            for order in ("rgb", "bgr"):
                found = Normalization(self.scale, _rounded(-black * std), _rounded(std), order)
                if _agree(found.undo(np.array(others)), colors[2:]) and self._explains_random_image(
                    found
                ):
                    return found
        raise self._unsupported(
            "changes pixels in a way that `scale`, `mean` and `std` cannot reproduce"
        )

    @cached_property
    def sizing(self) -> Sizing | None:
        """Infer the transform's resize and crop by running it on random images.

        Returns None if no resize and center crop reproduces the transform's output.
        """
        size = self._size_of(self._random_image(200, 200))
        # Consecutive widths cover each way in which a crop's offset can be rounded.
        shapes = [(size[0] + 37, size[0] + 90 + more) for more in range(6)] + [(151, 97)]
        shapes.append((3 * size[0] + 1, size[1] + 5))
        probes = [
            (image, self.sized(image)) for image in itertools.starmap(self._random_image, shapes)
        ]
        for resize, antialias, to_even in itertools.product(
            self._resizes(size), (True, False), (False, True)
        ):
            crop = () if resize == size else size
            name = self.filter if antialias else "bilinear"
            found = Sizing(resize, crop, (), name, antialias, fill=0, crops_to_even=to_even)
            if all(_reproduces(found, image, expected) for image, expected in probes):
                return found
        return None

    @property
    def why_no_sizing(self) -> str:
        """Explain, for an error message, why no resize and crop reproduces this transform."""
        square, wide = (self._size_of(self._random_image(200, width)) for width in (200, 300))
        if square != wide:
            sizes = " and ".join(f"{height} x {width}" for height, width in (square, wide))
            return f"{self.name} gives images of different sizes, such as {sizes}"
        if self.filter == "nearest":
            return f"{self.name} resizes with the nearest filter, which a plan cannot apply"
        return f"{self.name} does more than a resize and a centre crop, such as padding"

    @abstractmethod
    def _run(self, image: Image.Image, *, resizes: bool) -> Arrays: ...

    @abstractmethod
    def _resizes(self, size: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """Yield candidates for the size that the transform resizes to before it crops to `size`."""

    def _explains_random_image(self, found: Normalization) -> bool:
        """Return whether the inferred normalization also matches the transform on a random image.

        It was inferred from solid colors, which would not reveal a blur or per-image statistics.
        """
        image = self._random_image(64, 64)
        try:
            values = np.moveaxis(self(image, resizes=False)[PIXELS], 0, -1)
        except RecipeError:  # Some processors fail if their resize is turned off.
            return True
        return values.shape != image.shape or _agree(found.undo(values), image)

    def _centre(self, values: Array) -> Array:
        if values.ndim != 3 or len(values) != self.channels:
            raise self._unsupported(f"turns an image into an array of shape {list(values.shape)}")
        return values[:, values.shape[1] // 2, values.shape[2] // 2].astype(float)

    def _size_of(self, image: Array) -> tuple[int, ...]:
        return self.sized(image).shape[:2]

    def _random_image(self, height: int, width: int) -> Array:
        return np.random.default_rng(0).integers(0, 256, (height, width, self.channels), np.uint8)

    def _unsupported(self, what: str) -> RecipeError:
        return RecipeError(
            f"{self.name} {what}",
            fix="set both `mean` and `std` in the recipe, or run the processor yourself and "
            "pass its output to the plan",
            key=self.key,
        )


class _Processor(Transform):
    def __init__(self, processor: Any, name: str, channels: int, key: Key) -> None:
        super().__init__(f"the image processor of {name}", channels, key)
        self._processor = processor
        resample = getattr(processor, "resample", None)
        # This is Pillow's number, or torchvision's name.
        resample = getattr(resample, "value", resample)
        stated = Image.Resampling(resample).name if isinstance(resample, int) else resample
        self.filter = (stated or "bilinear").lower().removesuffix("-exact")
        is_rescaled = getattr(processor, "do_rescale", True)
        self.scale = getattr(processor, "rescale_factor", self.scale) if is_rescaled else 1.0

    def _run(self, image: Image.Image, *, resizes: bool) -> Arrays:
        options = {} if resizes else {"do_resize": False, "do_center_crop": False}
        made = processors.one_sample(self._processor(images=image, return_tensors="np", **options))
        if PIXELS not in made:
            raise self._unsupported(f"makes {', '.join(made)}, and no `{PIXELS}`")
        return made

    def _resizes(self, size: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        stated = dict(getattr(self._processor, "size", None) or {})
        crop_pct = getattr(self._processor, "crop_pct", None) or _USUAL_CROP_PCT
        sides = [stated.get(name) for name in ("height", "width")]
        sides = sides if all(sides) else [stated.get("shortest_edge")]
        if all(sides):
            yield tuple(int(side) for side in sides if side)
            yield tuple(int(side / crop_pct) for side in sides if side)
        yield size
        yield ()


class _Timm(Transform):
    def __init__(self, config: dict[str, Any], name: str, channels: int, key: Key) -> None:
        import timm

        super().__init__(f"timm's transform for {name}", channels, key)
        self._steps = timm.data.create_transform(**config).transforms
        self.filter, self._crop_pct = config["interpolation"], config["crop_pct"]

    def _run(self, image: Image.Image, *, resizes: bool) -> Arrays:
        values: Any = image
        # The last two steps are ToTensor and Normalize.
        for step in self._steps if resizes else self._steps[-2:]:
            values = step(values)
        return {PIXELS: values.numpy()}

    def _resizes(self, size: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        sides = tuple(math.floor(side / self._crop_pct) for side in size)
        yield from (sides[:1], sides)


def load(name: str, args: dict[str, Any], channels: int, key: Key) -> Transform:
    """Load the transform of a transformers checkpoint or, for `timm:NAME`, of a timm model."""
    if name.startswith(TIMM):
        name = name.removeprefix(TIMM)
        return _Timm(_timm_config(name, args, key), name, channels, key)
    processor = processors.image_processor(name, args, key)
    if config := getattr(processor, "data_config", None):  # transformers also wraps timm's models.
        return _Timm(config, name, channels, key)
    return _Processor(processor, name, channels, key)


def _timm_config(name: str, args: dict[str, Any], key: Key) -> dict[str, Any]:
    require("timm", "timm")
    with usercode.blaming_user(f"reading the `pretrained_cfg` of {name}", key):
        import timm
        import torch

        # Only `create_model` resolves a name and its overlays. The meta device skips the weights.
        with torch.device("meta"):
            model = timm.create_model(name, **args | {"pretrained": False})
        config: dict[str, Any] = timm.data.resolve_model_data_config(model)
    if size := args.get("img_size"):
        config["input_size"] = (config["input_size"][0], *np.broadcast_to(size, 2).tolist())
    return config


def _reproduces(sizing: Sizing, image: Array, expected: Array) -> bool:
    actual = sizing(image)
    return actual.shape == expected.shape and bool(sizing.matches(image, actual, expected).all())


def _agree(actual: Array, expected: Array) -> bool:
    """Return whether the pixels match to within 0.05, on the scale from 0 to 255."""
    return bool(np.abs(actual - expected).max() <= 0.05)


def _rounded(values: Array) -> tuple[float, ...]:
    """Round away float32 error, so that a mean of 0 is exactly 0."""
    return tuple(values.round(7).tolist())
