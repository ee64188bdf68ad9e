"""Maps a recipe's image preprocessing to nvinfer's, which is `factor * (pixel - offset)`."""

from __future__ import annotations

from typing import Any, NoReturn

from trtbuild.commands.packaging.server_folder import BuildToPackage, Unservable
from trtbuild.errors import Key, listed
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.images import Images
from trtbuild.recipe.schema.pixels import GREY, layout_of
from trtbuild.recipe.schema.processing import Preprocess
from trtbuild.records.graph import TensorSpec

_COLORS = {"rgb": 0, "bgr": 1, "grey": 2}
_BILINEAR = 1


def input_keys(model: BuildToPackage) -> tuple[dict[str, Any], list[str]]:
    """Return nvinfer's config keys for the input, and warnings where its preprocessing differs."""
    spec, profiles = _image_input(model), model.manifest.profiles
    profile = profiles[0].dimensions if profiles else {}  # nvinfer uses only profile 0.
    in_graph, data = model.recipe.preprocess.get(spec.name), model.recipe.data
    steps = in_graph or _host_preprocessing(spec, data if isinstance(data, Images) else None)
    is_nhwc = (steps.layout or layout_of(spec.shape)) == "nhwc"
    _, *sizes = spec.shape_at(corner(profile, "opt"))
    channels, height, width = (sizes[2], *sizes[:2]) if is_nhwc else sizes
    if channels not in (1, 3):
        raise Unservable(
            f"nvinfer supplies 1 or 3 channels, but the plan takes {spec}", key=("inputs",)
        )
    factor, offsets = (
        (1.0, [0.0]) if isinstance(steps, Preprocess) else _factor_and_offsets(spec, steps)
    )
    keys = {
        "batch-size": spec.shape_at(corner(profile, "max"))[0],
        "infer-dims": [channels, height, width],
        "network-input-order": int(is_nhwc),
        "model-color-format": _COLORS["grey" if channels == 1 else steps.channel_order],
        "net-scale-factor": factor,
        "offsets": offsets * (channels // len(offsets)) if any(offsets) else None,
        "maintain-aspect-ratio": int(bool(steps.letterbox)),
        "symmetric-padding": int(bool(steps.letterbox)),
        "scaling-filter": _BILINEAR,
    }
    warnings = []
    if in_graph and in_graph.takes_frames:
        warnings.append(
            f"nvinfer first resizes every frame to {width}x{height}, the opt shape of profile 0, "
            "so set that shape to your camera's resolution"
        )
    elif steps.letterbox:
        warnings.append(f"nvinfer's letterbox is black, but the samples used grey ({GREY})")
    return keys, warnings


def _image_input(model: BuildToPackage) -> TensorSpec:
    inputs = model.manifest.bindings.inputs
    if len(inputs) != 1 or len((spec := inputs[0]).shape) != 4:
        raise Unservable(
            f"nvinfer feeds one batch of images, but the plan takes {listed(inputs)}",
            fix="give each other input a constant `value`" if len(inputs) > 1 else None,
            key=("inputs",),
        )
    if spec.dtype != "float32":
        key: Key = (
            ("preprocess", spec.name) if spec.name in model.recipe.preprocess else ("bindings",)
        )
        setting = ".".join(map(str, key)) + (".dtype" if len(key) > 1 else f".{spec.name}")
        raise Unservable(
            f"nvinfer feeds float32, but `{spec.name}` is {spec.dtype}",
            fix=f"build and package with `--set {setting}=float32`",
            key=key,
        )
    return spec


def _host_preprocessing(spec: TensorSpec, images: Images | None) -> Images:
    """Return `images`, the recipe's `data` section, if nvinfer can resize images as it says.

    Otherwise raise. This is for a plan that does not have its preprocessing built in.
    """
    if images is None:
        _refuse(spec, "the recipe does not state how pixels become the model's input")
    if images.processor:
        _refuse(spec, "nvinfer cannot run the image `processor` that `data` names")
    if images.crop or len(images.resize or ()) == 1:
        _refuse(spec, "nvinfer cannot crop, or resize by the shorter side")
    return images


def _factor_and_offsets(spec: TensorSpec, images: Images) -> tuple[float, list[float]]:
    if len(set(images.std)) > 1:
        _refuse(spec, "nvinfer has one scale for all channels, and `std` differs by channel")
    scale = images.scale or 1 / 255
    return scale / images.std[0], [mean / scale for mean in images.mean]


def _refuse(spec: TensorSpec, reason: str) -> NoReturn:
    raise Unservable(
        reason,
        fix="move the preprocessing into the plan, using your model's values:\n"
        f"preprocess:\n  {spec.name}: {{scale: 1/255, mean: [0.485, 0.456, 0.406], "
        "std: [0.229, 0.224, 0.225]}",
        key=("data",),
    )
