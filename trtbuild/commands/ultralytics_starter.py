"""Drafts a recipe for an Ultralytics checkpoint, from the settings that it was trained with."""

from __future__ import annotations

import io
import pickle
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.recipe.schema.processing import MOST_DETECTIONS
from trtbuild.recipe.yaml.draft import Draft
from trtbuild.trtexec.arguments import path_in_recipe

_LARGEST_PICKLE = 1 << 24  # In bytes. The weights are in other files of the archive.
_DEFAULTS = {"imgsz": 640, "iou": 0.7, "max_det": 300, "agnostic_nms": False}
"""The defaults of Ultralytics, for the settings that a checkpoint does not store."""
_UNTRUSTED = "loading this file runs its code; if you trust it, add `unpickle: true` under `model`"
_WITH_NMS = ("Detection", "Segmentation", "Pose", "World")


class _Inert:
    """A do-nothing stand-in for every class and function that a pickle refers to.

    It lets a checkpoint be unpickled without running any of its code.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *args: Any) -> _Inert:
        return _Inert()

    def __setstate__(self, state: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, values: Any) -> None: ...


class _PlainValues(pickle.Unpickler):
    """Reads a pickle's dicts, lists, numbers and strings. It imports nothing, so no code runs."""

    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (_Inert,), {})

    def persistent_load(self, identifier: Any) -> None:
        return None


def for_ultralytics(path: Path, folder: Path) -> Draft | None:
    """Return a draft recipe, or None if `path` is not an Ultralytics checkpoint."""
    pickled = _pickle_in(path)
    if not (found := re.search(rb"ultralytics\.nn\.tasks\n(\w+)Model", pickled)):
        return None
    task, trained = found[1].decode(), _train_args(pickled)
    args = _DEFAULTS | {name: trained[name] for name in _DEFAULTS if trained.get(name) is not None}
    warnings = [_UNTRUSTED]
    if "imgsz" not in trained:
        warnings.append(f"{path} does not say what size it was trained at, so 640 is a guess")
    sent = {"dtype": "uint8", "layout": "nhwc", "channel_order": "bgr"}
    frames = {"frame_height": [240, 720, 1080], "frame_width": [320, 1280, 1920]}
    values = {
        "name": path.stem,
        "model": {"ultralytics": path_in_recipe(path, folder)},
        "preprocess": {"images": sent | _sizing(task, args["imgsz"])},
        "profiles": [{"batch": [1, 1, 4]} | frames],
        "precision": "fp32",
    }
    comments = {
        "preprocess": "Frames as OpenCV reads them, brought to the size that it was trained at.",
        "postprocess": "The checkpoint's own settings. Each detection of `limit` costs time.",
        "precision": "fp16 is usually much faster. Check it on images: `data: {images: DIR}`.",
    }
    if task in _WITH_NMS:
        limit = args["max_det"]
        if isinstance(limit, int) and limit > MOST_DETECTIONS:
            warnings.append(f"its `max_det` is {limit}, and a plan gives {MOST_DETECTIONS} at most")
            limit = MOST_DETECTIONS
        nms = {"format": "yolov8", "iou": args["iou"], "limit": limit}
        values["postprocess"] = {"nms": nms | ({"agnostic": True} if args["agnostic_nms"] else {})}
    return Draft(values, comments, warnings=warnings)


def _pickle_in(path: Path) -> bytes:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if name := next((n for n in archive.namelist() if n.endswith("/data.pkl")), None):
            with archive.open(name) as pickled:
                return pickled.read(_LARGEST_PICKLE)
    return b""


def _train_args(pickled: bytes) -> dict[str, Any]:
    with suppress(Exception):  # A damaged pickle can raise any kind of error.
        return dict(_PlainValues(io.BytesIO(pickled)).load()["train_args"])
    return {}


def _sizing(task: str, size: Any) -> dict[str, Any]:
    """Return the recipe's `preprocess` settings that resize an image as Ultralytics does.

    `task` is the kind of model, such as "Classification", and `size` is its training image size.
    """
    height, width = (size[0], size[-1]) if size and isinstance(size, list | tuple) else (size, size)
    size = height if height == width else [height, width]
    if task == "RTDETRDetection":
        return {"resize": [height, width], "antialias": False}
    return {"resize": size, "crop": size} if task == "Classification" else {"letterbox": size}
