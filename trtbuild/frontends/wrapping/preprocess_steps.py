"""Works out how to resize and normalize one input, from the recipe and the image processor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from trtbuild.data.image_transforms import Normalization, Transform
from trtbuild.data.sizing import Sizing
from trtbuild.errors import Key, RecipeError
from trtbuild.frontends.wrapping.resize_nodes import RADIUS
from trtbuild.recipe.schema.model import Profile
from trtbuild.recipe.schema.pixels import FRAME, LONGEST_SIDE, MOST_PIXELS
from trtbuild.recipe.schema.processing import Preprocess


@dataclass(frozen=True)
class PreprocessSteps:
    normalization: Normalization
    sizing: Sizing | None = None
    """The resize, crop or letterbox, or None if the caller sends images of the model's size."""
    rounds: bool = False
    """Whether resized pixels are rounded to integers from 0 to 255, as in an 8-bit image."""
    library: Transform | None = None
    """The library's transform, if `sizing` reproduces it. It then computes the reference."""


def resolve(given: Preprocess, load: Callable[[], Transform] | None, key: Key) -> PreprocessSteps:
    """Combine the recipe's `preprocess` settings with defaults from the model's image processor.

    `load` loads that processor, and is called only if the recipe leaves a setting unspecified.
    """
    has_values = bool(given.mean and given.std)
    has_filter = bool(given.filter) or given.antialias is False or not given.resize
    is_needed = not has_values or not has_filter or given.resize == "auto"
    library = _loaded(load, key) if load and is_needed else None
    usual = library.normalization if library and not has_values else Normalization()
    normalization = Normalization(
        given.scale or usual.scale,
        given.mean or usual.mean,
        given.std or usual.std,
        given.model_channel_order or usual.channel_order,
    )
    if not given.takes_frames:
        return PreprocessSteps(normalization)
    measured = _sizing_of(library, given) if library and given.resize else None
    sizing = (
        _auto(library, measured, key)
        if given.resize == "auto"
        else _stated(given, library, measured)
    )
    if given.antialias is False:
        sizing = replace(sizing, filter="bilinear", antialias=False)
    elif given.antialias or given.filter:
        sizing = replace(sizing, filter=given.filter or sizing.filter, antialias=True)
    if sizing.filter not in RADIUS:
        assert library
        raise RecipeError(
            f"{library.name} resizes with the {sizing.filter} filter, which a plan cannot apply",
            fix="send images of the model's size and remove `resize`, or accept a different "
            "filter with `filter: bilinear` or `filter: bicubic`",
            key=(*key, "resize"),
        )
    # Bicubic results can exceed 0 to 255, so they need clamping.
    is_8_bit = library is not None or sizing.filter == "bicubic"
    return PreprocessSteps(
        normalization,
        sizing,
        rounds=is_8_bit and sizing.antialias and given.takes_0_to_255,
        library=library if sizing == measured and given.takes_0_to_255 else None,
    )


def check_frames(sizing: Sizing, profiles: Sequence[Profile]) -> None:
    """Raise RecipeError if a profile allows frames that are too large, before or after resizing."""
    for index, profile in enumerate(profiles):
        if not profile.keys() >= set(FRAME):
            continue  # The check of the profiles reports the missing dimension.
        height, width = (profile[name] for name in FRAME)
        for name in FRAME:
            if not 1 <= profile[name].min <= profile[name].max <= LONGEST_SIDE:
                raise RecipeError(
                    f"the image size `{name}` is {profile[name]}, but must be from 1 to "
                    f"{LONGEST_SIDE}",
                    fix="narrow its range in the profile",
                    key=("profiles", index, name),
                )
        if height.max * width.max > MOST_PIXELS:
            raise RecipeError(
                f"a {height.max} x {width.max} frame is over the limit of {MOST_PIXELS:,} pixels",
                fix=f"lower the max of {' or '.join(FRAME)} in the profile",
                key=("profiles", index),
            )
        for frame in ((height.min, width.max), (height.max, width.min)):
            high, wide = sizing.resized(*frame)
            if high * wide > MOST_PIXELS:
                raise RecipeError(
                    f"`resize` would turn a {frame[0]} x {frame[1]} image into {high} x {wide} "
                    f"pixels, but the limit is {MOST_PIXELS:,}",
                    fix=f"raise the min of {' and '.join(FRAME)}, or lower `resize`",
                    key=("profiles", index),
                )


def _loaded(load: Callable[[], Transform], key: Key) -> Transform:
    try:
        return load()
    except RecipeError as error:
        raise RecipeError(
            error.what,
            fix="to do without the processor, state `mean` and `std`, and for a `resize` also its "
            "sizes and `filter`",
            key=key,
        ) from error


def _sizing_of(library: Transform, given: Preprocess) -> Sizing | None:
    """Return the resize and crop of the model's image processor, or None if they cannot be found.

    With `resize: auto`, a processor that fails raises RecipeError instead. With explicit sizes it
    does not, since the recipe may be replacing the processor.
    """
    try:
        return library.sizing
    except RecipeError:
        if given.resize == "auto":
            raise
        return None


def _auto(library: Transform | None, measured: Sizing | None, key: Key) -> Sizing:
    if measured:
        return measured
    if library:
        raise RecipeError(
            f"`resize: auto` cannot reproduce the image processor: {library.why_no_sizing}",
            fix="remove `resize` and resize the images yourself before calling the plan, or write "
            "`resize: [height, width]` if the model does well on stretched images",
            key=(*key, "resize"),
        )
    raise RecipeError(
        "`resize: auto` follows the image processor of a `huggingface` or `timm` model, and this "
        "model has none",
        fix="state the sizes, as in `resize: 256, crop: 224`",
        key=(*key, "resize"),
    )


def _stated(given: Preprocess, library: Transform | None, measured: Sizing | None) -> Sizing:
    """Return the recipe's explicit resize and crop, by default with the processor's filter."""
    resize = given.resize if isinstance(given.resize, tuple) else ()
    crop = (given.crop[0], given.crop[-1]) if given.crop else ()
    if measured and (measured.resize, measured.size) == (resize, crop or resize):
        return measured
    sizing = Sizing(resize, crop, given.letterbox or (), antialias=bool(resize), fill=given.fill)
    if measured:
        follows = {
            name: getattr(measured, name) for name in ("filter", "antialias", "crops_to_even")
        }
        return replace(sizing, **follows)
    if library and resize:
        return replace(sizing, filter=library.filter)
    return replace(sizing, crops_to_even=bool(resize) and given.antialias is not False)
