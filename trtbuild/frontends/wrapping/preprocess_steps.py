"""Works out the steps of one `preprocess` entry, from the recipe and the model's own processor."""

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
    """None if the caller sends images of the model's size."""
    rounds: bool = False
    """Whether the resize gives whole levels from 0 to 255, as a library does for 8-bit images."""
    library: Transform | None = None
    """The library's transform, where `sizing` is its resize and crop. It is then the reference."""


def resolve(given: Preprocess, load: Callable[[], Transform] | None, key: Key) -> PreprocessSteps:
    """`load` gives the model's own transform. It is only called if the recipe leaves it a say."""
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
    own = _sizing_of(library, given) if library and given.resize else None
    sizing = _auto(library, own, key) if given.resize == "auto" else _stated(given, library, own)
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
    is_8_bit = library is not None or sizing.filter == "bicubic"  # bicubic overshoots 0 and 255
    return PreprocessSteps(
        normalization,
        sizing,
        rounds=is_8_bit and sizing.antialias and given.takes_levels,
        library=library if sizing == own and given.takes_levels else None,
    )


def check_frames(sizing: Sizing, profiles: Sequence[Profile]) -> None:
    """Refuse a profile whose frames are past the limits, before or after they are resized."""
    for index, profile in enumerate(profiles):
        if not profile.keys() >= set(FRAME):
            continue  # the check of the profiles names the missing dimension
        height, width = (profile[name] for name in FRAME)
        for name in FRAME:
            if not 1 <= profile[name].min <= profile[name].max <= LONGEST_SIDE:
                raise RecipeError(
                    f"`{name}` is {profile[name]}, and must be from 1 to {LONGEST_SIDE}",
                    key=("profiles", index, name),
                )
        if height.max * width.max > MOST_PIXELS:
            raise RecipeError(
                f"a {height.max} x {width.max} frame is over the limit of {MOST_PIXELS:,} pixels",
                fix="lower the max of the profile",
                key=("profiles", index),
            )
        for frame in ((height.min, width.max), (height.max, width.min)):
            high, wide = sizing.resized(*frame)
            if high * wide > MOST_PIXELS:
                raise RecipeError(
                    f"`resize` makes {high} x {wide} pixels of a frame of {frame[0]} x {frame[1]}, "
                    f"and the limit is {MOST_PIXELS:,}",
                    fix=f"raise the min of {' and '.join(FRAME)}, or lower `resize`",
                    key=("profiles", index),
                )


def _loaded(load: Callable[[], Transform], key: Key) -> Transform:
    try:
        return load()
    except RecipeError as error:
        fix = "without it, state `mean` and `std`, and beside a `resize` its sizes and `filter`"
        raise RecipeError(error.what, fix=fix, key=key) from error


def _sizing_of(library: Transform, given: Preprocess) -> Sizing | None:
    """A recipe that states its size and values may be replacing a processor that does more."""
    try:
        return library.sizing
    except RecipeError:
        if given.resize == "auto":
            raise
        return None


def _auto(library: Transform | None, own: Sizing | None, key: Key) -> Sizing:
    if own:
        return own
    if library:
        raise RecipeError(
            f"`resize: auto` cannot be followed: {library.why_no_sizing}",
            fix="resize as the library does before the call and remove `resize`, or state "
            "`resize: [height, width]` if the model does well on stretched images",
            key=(*key, "resize"),
        )
    raise RecipeError(
        "`resize: auto` follows the image processor of a `huggingface` or `timm` model, and this "
        "model has none",
        fix="state the sizes, as in `resize: 256, crop: 224`",
        key=(*key, "resize"),
    )


def _stated(given: Preprocess, library: Transform | None, own: Sizing | None) -> Sizing:
    resize = given.resize if isinstance(given.resize, tuple) else ()
    crop = (given.crop[0], given.crop[-1]) if given.crop else ()
    if own and (own.resize, own.size) == (resize, crop or resize):
        return own
    sizing = Sizing(resize, crop, given.letterbox or (), antialias=bool(resize), fill=given.fill)
    if own:
        follows = {name: getattr(own, name) for name in ("filter", "antialias", "crops_to_even")}
        return replace(sizing, **follows)
    if library and resize:
        return replace(sizing, filter=library.filter)
    return replace(sizing, crops_to_even=bool(resize) and given.antialias is not False)
