"""From `init` to the boxes that Ultralytics' own predictor gives, on small untrained models."""

import numpy as np
import pytest
import skimage.data
import torch

from support.built import EITHER_WAY

SMALL = "profiles=[{batch: 1, frame_height: [100, 256, 300], frame_width: [100, 512, 512]}]"


def checkpoint(kind, head, *arguments):
    from ultralytics.cfg import DEFAULT_CFG_DICT
    from ultralytics.nn import tasks

    torch.manual_seed(0)
    layers = {"backbone": [[-1, 1, "Conv", [16, 3, 2]]] * 3}
    layers |= {"nc": 2, "head": [[[2], 1, head, ["nc", *arguments]]]}
    model = getattr(tasks, kind)(layers, verbose=False)
    for name, parameter in model.named_parameters():  # so that the boxes depend on the image
        if name.endswith("weight"):
            parameter.data *= 1.5
    args = DEFAULT_CFG_DICT | {"imgsz": 64, "iou": 0.6, "max_det": 5}
    model.args, model.task = args, head.lower()
    torch.save({"model": model, "train_args": args}, "best.pt")


@EITHER_WAY
def test_oriented_resolved_box_format_the_predictors(project, opened, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(project.folder.parent))
    ultralytics = pytest.importorskip("ultralytics")
    checkpoint("OBBModel", "OBB", 1)
    project.run("init", "best.pt", "-o", "net.yaml")
    overrides = ("name=net", "model.unpickle=true", SMALL)
    project.run("build", "net.yaml", *(word for each in overrides for word in ("--set", each)))
    frame = skimage.data.astronaut()[:256, :, ::-1].copy()
    options = {"conf": 1e-9, "rect": False, "device": "cpu", "verbose": False}
    expected = ultralytics.YOLO("best.pt").predict(frame, **options)[0].obb.data.numpy()
    head = opened()({"images": frame[None]})["output0"][0]
    assert len(expected) > 1
    for box in expected:
        nearest = head[:, np.abs(head[:4].T - box[:4]).sum(1).argmin()]
        np.testing.assert_allclose(nearest[:4], box[:4], atol=1)
        np.testing.assert_allclose(nearest[-1], box[4], atol=0.01)
