"""Picks the images whose detections differ most from the reference, for the report to draw."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.detection.box_matching import Detections, MatchedImage
from trtbuild.data import Array
from trtbuild.recipe.schema.pixels import layout_of
from trtbuild.records.accuracy import Box, DetectionImage

_MOST_IMAGES, _MOST_BOXES, _LONGEST_SIDE = 3, 100, 384


def worst_images(
    images: Sequence[tuple[Case, int, MatchedImage]], *, is_bgr: bool
) -> tuple[DetectionImage, ...]:
    """Return thumbnails and boxes for the images whose detections differ most from the reference.

    Each item of `images` is a test case, an index into its batch, and that image's matched boxes.
    """

    def badness(entry: tuple[Case, int, MatchedImage]) -> tuple[int, bool, float]:
        case, found = entry[0], entry[2].tally
        return found.lost + found.gained + found.moved, case.point.kind == "sample", found.error

    # The engine check runs a case several times, and one image of it is enough.
    distinct = {
        (id(case.inputs), row): (case, row, matched)
        for case, row, matched in images
        if len(matched.actual.scores) or len(matched.expected.scores)
    }
    return tuple(
        DetectionImage(
            case=str(case.point),
            size=image.size,
            jpeg=_thumbnail(image),
            tally=matched.tally,
            expected=_boxes(matched.expected),
            actual=_boxes(matched.actual),
        )
        for case, row, matched in sorted(distinct.values(), key=badness)[::-1][:_MOST_IMAGES]
        if (image := _input_image(case, row, is_bgr=is_bgr)) is not None
    )


def _input_image(case: Case, row: int, *, is_bgr: bool) -> Image.Image | None:
    for batch in (each[None] if each.ndim == 3 else each for each in case.inputs.values()):
        if batch.ndim == 4 and row < len(batch):
            pixels = np.einsum(f"{layout_of(batch.shape)[1:]}->hwc", batch[row])
            if pixels.shape[2] in (1, 3):
                return _visible(pixels[..., ::-1] if is_bgr else pixels)
    return None


def _visible(pixels: Array) -> Image.Image:
    """Convert a model's input to an RGB image, stretching its values to the range 0 to 255."""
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
