"""The boxes of an Ultralytics model come in the frame's pixels, also with no `postprocess`."""

import numpy as np
import onnx
import pytest

from support import graphs
from support.built import EITHER_WAY

FRAMES = [{"frame_height": [32, 240, 720], "frame_width": [32, 320, 1280]}]
NAMES = {"names": "{0: 'ship'}"}


def recipe(project, row, metadata, sizing=None, **keys):
    """A detector that gives `row` 16 times, whatever the image."""
    is_final = "end2end" in metadata or "args" in metadata
    head = np.tile(np.float32(row), (1, 16, 1))
    head = head if is_final else head.transpose(0, 2, 1)
    text = f"""(float[1, 3, 64, 64] images) => (float{list(head.shape)} output0) {{
        most = ReduceMax<keepdims = 0>(images)
        little = Mul(most, tiny)
        output0 = Add(head, little)
    }}"""
    model = graphs.model(text, head=head, tiny=np.float32(1e-4))
    onnx.helper.set_model_props(model, NAMES | metadata)
    preprocess = {"images": {"dtype": "uint8", "layout": "nhwc"} | (sizing or {"letterbox": 64})}
    return project.onnx_recipe(model, profiles=FRAMES, preprocess=preprocess, **keys)


@EITHER_WAY
@pytest.mark.parametrize(
    ("metadata", "row", "expected"),
    [
        ({"task": "obb"}, [32, 24, 8, 4, 0.9, 0.5], [320, 80, 80, 40, 0.9, 0.5]),
        (
            {"task": "obb", "end2end": "True"},
            [32, 24, 8, 4, 0.9, 0, 0.5],
            [320, 80, 80, 40, 0.9, 0, 0.5],
        ),
        (
            {"task": "detect", "args": "{'nms': True}"},
            [8, 20, 16, 30, 0.9, 0],
            [80, 40, 160, 140, 0.9, 0],
        ),
        (
            {"task": "pose", "kpt_shape": "[1, 3]"},
            [32, 24, 8, 4, 0.9, 30, 20, 0.7],
            [320, 80, 80, 40, 0.9, 300, 40, 0.7],
        ),
    ],
    ids=["oriented", "oriented end to end", "with its own NMS", "pose"],
)
def test_boxes_leave_the_letterbox(project, opened, metadata, row, expected):
    project.run("build", recipe(project, row, metadata, precision="fp16"))
    head = opened()({"images": np.zeros((1, 320, 640, 3), np.uint8)})["output0"][0]
    np.testing.assert_allclose(head[0] if len(head) == 16 else head[:, 0], expected, atol=0.002)


@pytest.mark.parametrize(
    ("metadata", "sizing", "fix"),
    [
        ({"task": "obb"}, {"resize": [64, 64]}, "`letterbox: [64, 64]`"),
        ({"task": "detect", "head": "RTDETRDecoder"}, None, "`resize: [64, 64], antialias: false`"),
    ],
)
def test_a_resize_that_boxes_cannot_follow_is_refused(project, metadata, sizing, fix):
    assert fix in project.error("export", recipe(project, [1] * 6, metadata, sizing), exits=2)
