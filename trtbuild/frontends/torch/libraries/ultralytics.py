"""Loads an Ultralytics YOLO checkpoint, so that its outputs match Ultralytics' own ONNX export."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from trtbuild.errors import RecipeError, fix_for_unreadable
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.frontends.torch.loading.model_files import needs_unpickle, require_file
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode

_KEY = ("model", "ultralytics")
_IMAGES = "images"


class Predictor(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.yolo = network

    def forward(self, images: Any) -> Any:
        result = self.yolo(images)
        results = result if isinstance(result, tuple | list) else [result]
        return {f"output{index}": each for index, each in enumerate(results)}


@contextmanager
def load(settings: SourceSettings) -> Iterator[LoadedModel]:
    path = Path(settings.model.name)
    require_file(path, _KEY)
    if fix := fix_for_unreadable(path):
        raise RecipeError(f"{path} is not a checkpoint", fix=fix, key=_KEY)
    if not settings.model.unpickle:
        raise needs_unpickle(
            f"{path} holds pickled objects, and loading those would run their code", _KEY
        )
    for name, value in (("OFFLINE", "true"), ("AUTOINSTALL", "false"), ("VERBOSE", "false")):
        # A build must not send telemetry or install packages.
        os.environ.setdefault(f"YOLO_{name}", value)
    with usercode.blaming_user(f"loading {path}", _KEY):
        from ultralytics.nn.tasks import load_checkpoint

        network, checkpoint = load_checkpoint(str(path))
        head = network.model[-1]
        if settings.postprocess.nms and getattr(head, "end2end", False):
            head.end2end = False  # Use the one-to-many head, whose boxes need NMS.
        network = network.fuse(verbose=False)
    head.export, head.dynamic, head.format = True, True, "onnx"
    side = network.args["imgsz"]
    trained = (side[0], side[-1]) if isinstance(side, list | tuple) else (side, side)
    given = settings.preprocess.get(_IMAGES)
    size = (given and given.size) or trained
    ranged, trained_sides = settings.dimensions, {"height": size[0], "width": size[1]}
    sides = [name if name in ranged else side for name, side in trained_sides.items()]
    shape = ("batch" if "batch" in ranged else 1, network.yaml.get("channels", 3), *sides)
    loaded = LoadedModel(Predictor(network).eval())
    loaded.hints = [TensorSpec(name=_IMAGES, dtype="float32", shape=shape, range=(0, 1))]
    facts = {key: checkpoint.get(key) for key in ("date", "version", "license", "docs")} | {
        "task": network.task,
        "head": type(head).__name__,
        "names": network.names,
        "stride": int(max(network.stride)),
        "imgsz": list(size),
        "end2end": getattr(head, "end2end", False),
        "kpt_shape": getattr(head, "kpt_shape", None),
    }
    loaded.metadata = {key: str(value) for key, value in facts.items() if value is not None}
    yield loaded
