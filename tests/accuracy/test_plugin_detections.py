"""The outputs of an NMS plugin are compared box by box."""

import numpy as np
import pytest

from support import plugins
from support.graphs import ints, normal
from support.project import statuses

HEAD = """features = Conv<strides=[4, 4]>(x, w)
    flat = Reshape(features, shape)
    rows = Transpose<perm=[0, 2, 1]>(flat)
    squashed = Sigmoid(rows)
    sides, scores = Split<axis=2, split=[4, 3]>(squashed)
    sized = Mul(sides, gain)
    boxes = Add(sized, cells)"""
EFFICIENT = f"""(int32[2, 1] count, float[2, 8, 4] kept, float[2, 8] best, int32[2, 8] classes) {{
    {HEAD}
    count, kept, best, classes = TRT.EfficientNMS_TRT<
        score_threshold=0.5, iou_threshold=0.3, max_output_boxes=8>(boxes, scores) }}"""
MMDEPLOY = f"""(float[2, 8, 5] table, int32[2, 8] labels) {{
    {HEAD}
    shared = Unsqueeze<axes=[2]>(boxes)
    table, labels = mmdeploy.TRTBatchedNMS<score_threshold=0.5, iou_threshold=0.3,
        topk=20, keep_topk=8, clip_boxes=0>(shared, scores) }}"""


def detector(project, text, **keys):
    ys, xs = np.indices((6, 6), np.float32) * 4
    weights = {
        "w": normal(7, 3, 4, 4, scale=0.2),
        "shape": ints(0, 7, -1),
        "gain": np.float32([-8, -8, 8, 8]),
        "cells": np.stack([xs, ys, xs + 4, ys + 4], -1).reshape(-1, 4),
    }
    source = plugins.model(f"(float[2, 3, 24, 24] x) => {text}", 11, **weights)
    return project.onnx_recipe(source, **keys)


@pytest.mark.parametrize("text", [EFFICIENT, MMDEPLOY], ids=["efficient", "mmdeploy"])
def test_tied_scores_keep_nothing_out_of_fp16(project, text):
    result = project.result("export", detector(project, text, precision="fp16"))
    assert statuses(result)["precision"] == "passed"
    assert "ALMOST NOTHING" not in " ".join(result["warnings"])


def test_a_pass_that_changes_the_threshold_fails(project):
    project.write("wrong.py", "def loosen(graph): graph.nodes[-1].attrs['iou_threshold'] = 0.95")
    recipe = detector(project, EFFICIENT, passes={"extra": ["wrong.py:loosen"]})
    assert "detection(s)" in project.error("export", recipe, exits=1)
