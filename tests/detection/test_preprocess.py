"""`preprocess`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import graphs, modules, scenes
from support.built import EITHER_WAY, emulation
from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.session import Session
from trtbuild.frontends.wrapping import frames
from trtbuild.graph import files
from trtbuild.recipe.processing import Preprocess

CAMERA = {"dtype": "uint8", "layout": "nhwc", "channel_order": "bgr"}
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
FRAMES = [{"batch": [1, 1, 2], "frame_height": [8, 24, 64], "frame_width": [8, 40, 64]}]
PICTURE = {"image": "batch, 3, 16, 16"}


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def as_rgb(sent):
    return torch.tensor(sent[..., ::-1].copy()).permute(0, 3, 1, 2).float()


def resized(batch, *size):
    return F.interpolate(batch, size, mode="bilinear")


@pytest.mark.parametrize(("pads", "left"), [(0, set()), (1, {"Sub"})])
def test_it_folds_into_the_first_convolution_where_that_is_exact(project, pads, left):
    text = f"""(float[batch, 3, 8, 8] image) => (float[batch, 4, h, w] y) {{
        y = Conv<pads = [{pads}, {pads}, {pads}, {pads}]>(image, k)
    }}"""
    path = project.onnx_recipe(
        graphs.model(text, k=graphs.normal(4, 3, 3, 3)),
        profiles=[{"batch": [1, 2, 4]}],
        preprocess={"image": CAMERA | {"mean": MEAN, "std": STD}},
    )
    project.run("build", path)
    built = graphs.ops(files.load(project.folder / "build/net.onnx"))
    assert built.keys() - {"Cast", "Transpose", "Conv"} == left
    sent = pixels(3, 8, 8, 3)
    prepared = np.float32((sent[..., ::-1] / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
    expected = Session(files.load(project.folder / "net.onnx"))({"image": prepared})["y"]
    np.testing.assert_allclose(emulation()({"image": sent})["y"], expected, atol=1e-4)


@EITHER_WAY
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"resize": [16, 16]}, lambda x: resized(x, 16, 16)),
        ({"resize": 20, "crop": 16}, lambda x: resized(x, 20, 40)[..., 2:18, 12:28]),
        ({"letterbox": 16}, lambda x: F.pad(resized(x, 8, 16), (0, 0, 4, 4), value=114)),
    ],
    ids=["resize", "crop", "letterbox"],
)
def test_a_frame_of_any_size_is_brought_to_the_models(project, opened, keys, expected):
    model = scenes.passing_on(**PICTURE)
    path = project.onnx_recipe(model, profiles=FRAMES, preprocess={"image": CAMERA | keys})
    project.run("build", path)
    sent = pixels(2, 29, 58, 3)
    found = opened()({"image": sent})["image_out"]
    np.testing.assert_allclose(found, expected(as_rgb(sent)) / 255, atol=1e-4)


@given(*[st.integers(1, 4000)] * 2, *[st.integers(1, 700)] * 2)
def test_a_letterbox_holds_the_whole_frame_and_touches_two_sides(height, width, high, wide):
    places = frames.placements(Preprocess(letterbox=(high, wide)), (height, width))
    margins = [side - each.resized for each, side in zip(places, (high, wide), strict=True)]
    assert min(margins) == 0
    assert [each.offset for each in places] == [margin // 2 for margin in margins]


@EITHER_WAY
def test_boxes_come_back_in_the_frames_own_pixels(project, opened):
    source = """
        class Net(nn.Module):
            def forward(self, image):
                head = torch.zeros(5, 8)
                head[:, 0] = torch.tensor([8, 8, 8, 4, 0.9])
                return head + 0 * image.mean((1, 2, 3))[:, None, None]
    """
    path = modules.recipe(
        project,
        source,
        {"image": {"shape": ["batch", 3, 16, 16]}},
        FRAMES,
        preprocess={"image": CAMERA | {"letterbox": 16}},
        postprocess={"nms": {"format": "yolov8", "limit": 3}},
    )
    project.run("build", path)
    boxes = opened()({"image": pixels(1, 32, 64, 3)})["detection_boxes"]
    np.testing.assert_allclose(boxes[0, 0], [16, 8, 48, 24], atol=1e-4)


def test_pictures_are_fed_as_the_caller_would_send_them(project):
    (project.folder / "photos").mkdir()
    for number in range(4):
        Image.new("RGB", (30 + number, 20), (200, 100, 0)).save(f"photos/{number}.png")
    keys = {"profiles": FRAMES, "data": {"images": "photos"}}
    preprocess = {"image": CAMERA | {"letterbox": 16}}
    model = scenes.passing_on(**PICTURE)
    project.run("export", project.onnx_recipe(model, preprocess=preprocess, **keys))
    cases = load_cases(project.folder / "build/net.npz")
    (sent,) = (case.inputs["image"] for case in cases if case.point.kind == "sample")
    assert (sent.dtype, sent.shape[:2], sent[0, 0, 0].tolist()) == ("uint8", (1, 20), [0, 100, 200])


@pytest.mark.parametrize(
    ("preprocess", "words"),
    [
        ({"imag": CAMERA}, "no input `imag`"),
        ({"image": {"mean": [0.5, 0.5]}}, "`mean` has 2 numbers for 3"),
        ({"image": {"letterbox": 32}}, "write [16, 16]"),
        ({"image": {"resize": 16}}, "sets only the shorter side"),
        ({"image": {"letterbox": 16}}, "frame_height: [240, 720, 1080]"),
    ],
)
def test_a_mistake_is_named_with_its_line(project, preprocess, words):
    keys = {"profiles": [{"batch": 1}], "preprocess": preprocess}
    path = project.onnx_recipe(scenes.passing_on(**PICTURE), **keys)
    error = project.error("export", path, exits=2)
    assert "net.yaml:" in error and words in error, error
