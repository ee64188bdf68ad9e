"""Keeps the pictures on which a stage's detections differ most, for the report to draw."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.detections import Detections, tally
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.verdict import as_long_as_counted
from trtbuild.data import Array, Arrays
from trtbuild.recipe.pixels import layout_of
from trtbuild.records.accuracy import Box, Picture, Tally

_MOST_PICTURES, _MOST_BOXES, _LONGEST_SIDE = 3, 100, 384


@dataclass
class Gallery:
    limits: Limits
    _seen: dict[tuple[int, int], tuple[Tally, Case, Detections, Detections]] = field(
        default_factory=dict
    )

    def add(self, case: Case, actual: Arrays) -> None:
        """For a case that has passed its own checks."""
        if case.is_hard or not (detector := self.limits.detector(case)):
            return
        tolerance = self.limits.tolerance(detector.outputs[0])
        sides = map(detector.pictures, (as_long_as_counted(actual, case.expected), case.expected))
        for row, (ours, source) in enumerate(zip(*sides, strict=True)):
            if len(ours.scores) or len(source.scores):
                found = tally(ours, source, detector.thresholds, tolerance)
                self._seen[id(case), row] = found, case, ours, source

    def worst(self) -> tuple[Picture, ...]:
        def badness(key: tuple[int, int]) -> tuple[int, bool, float]:
            found, case, *_ = self._seen[key]
            return found.lost + found.gained + found.moved, case.point.kind == "sample", found.error

        pictures = []
        for key in sorted(self._seen, key=badness, reverse=True)[:_MOST_PICTURES]:
            found, case, ours, source = self._seen[key]
            if (image := self._image(case, key[1])) is not None:
                pictures += [
                    Picture(
                        case=str(case.point),
                        size=image.size,
                        jpeg=_thumbnail(image),
                        tally=found,
                        expected=_boxes(source),
                        actual=_boxes(ours),
                    )
                ]
        return tuple(pictures)

    def _image(self, case: Case, row: int) -> Image.Image | None:
        for batch in (each[None] if each.ndim == 3 else each for each in case.inputs.values()):
            if batch.ndim == 4 and row < len(batch):
                pixels = np.einsum(f"{layout_of(batch.shape)[1:]}->hwc", batch[row])
                if pixels.shape[2] in (1, 3):
                    return _visible(pixels[..., :: -1 if self.limits.verify.task.is_bgr else 1])
        return None


def _visible(pixels: Array) -> Image.Image:
    """Whatever scale a model's input has, it is stretched from black to white."""
    values = pixels.astype(np.float32) - pixels.min()
    levels = (values * (255 / (values.max() or 1))).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(np.broadcast_to(levels, (*levels.shape[:2], 3))))


def _thumbnail(image: Image.Image) -> str:
    small, file = image.copy(), io.BytesIO()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    small.save(file, "JPEG", quality=60)
    return base64.b64encode(file.getvalue()).decode()


def _boxes(found: Detections) -> tuple[Box, ...]:
    rows = list(zip(found.boxes.round(2), found.scores.round(3), found.classes, strict=True))
    return tuple(Box(corners=tuple(b), score=s, label=int(c)) for b, s, c in rows[:_MOST_BOXES])
