"""`preprocess`."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import graphs, modules, scenes
from support.built import EITHER_WAY, emulation
from support.project import statuses
from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.cpu.session import Session
from trtbuild.data.sizing import Sizing
from trtbuild.frontends.wrapping import resize_nodes
from trtbuild.graph.formula import Formula
from trtbuild.graph.io import files

CAMERA = {"dtype": "uint8", "layout": "nhwc", "channel_order": "bgr"}
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
FRAMES = [{"batch": [1, 1, 2], "frame_height": [8, 24, 64], "frame_width": [8, 40, 64]}]
IMAGE = {"image": "batch, 3, 16, 16"}


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def as_rgb(sent):
    return torch.tensor(sent[..., ::-1].copy()).permute(0, 3, 1, 2).float()


def resized(batch, *size, antialias=True):
    return F.interpolate(batch, size, mode="bilinear", antialias=antialias)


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
        ({"resize": 19, "crop": 16}, lambda x: resized(x, 19, 38)[..., 2:18, 11:27]),
        ({"resize": [16, 16], "antialias": False}, lambda x: resized(x, 16, 16, antialias=False)),
        (
            {"letterbox": 16},
            lambda x: F.pad(resized(x, 8, 16, antialias=False), (0, 0, 4, 4), value=114),
        ),
    ],
    ids=["resize", "crop", "odd crop", "no antialias", "letterbox"],
)
def test_a_frame_of_any_size_is_brought_to_the_models(project, opened, keys, expected):
    model = scenes.passing_on(**IMAGE)
    path = project.onnx_recipe(model, profiles=FRAMES, preprocess={"image": CAMERA | keys})
    project.run("build", path)
    sent = pixels(2, 29, 58, 3)
    found = opened()({"image": sent})["image_out"]
    np.testing.assert_allclose(found, expected(as_rgb(sent)) / 255, atol=1e-4)


@EITHER_WAY
@pytest.mark.parametrize("keys", [{}, {"filter": "bicubic"}], ids=["bilinear", "bicubic"])
def test_antialiasing_holds_in_fp16_at_every_frame_size(project, opened, keys):
    profiles = [{"batch": [1, 1, 2], "frame_height": [8, 240, 720], "frame_width": [8, 320, 1280]}]
    preprocess = {"image": CAMERA | {"resize": 72, "crop": 64} | keys}
    model = scenes.passing_on(image="batch, 3, 64, 64")
    path = project.onnx_recipe(model, profiles=profiles, preprocess=preprocess, precision="fp16")
    project.run("build", path)
    run, resample = opened(), Image.Resampling[keys.get("filter", "bilinear").upper()]
    for height, width in ((720, 1280), (719, 721), (240, 320), (72, 79), (9, 31), (700, 50)):
        sent = pixels(2, height, width, 3)
        high, wide = (side * 72 // min(height, width) for side in (height, width))
        top, left = round((high - 64) / 2), round((wide - 64) / 2)
        narrowed = Image.fromarray(sent[1, ..., ::-1]).resize((wide, height), resample)
        whole = narrowed.resize((wide, high), resample)
        expected = np.asarray(whole)[top : top + 64, left : left + 64].transpose(2, 0, 1)
        np.testing.assert_allclose(run({"image": sent})["image_out"][1] * 255, expected, atol=2)


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        ({"target": "tensorrt-10.3"}, {"dtype": "float16"}),
        ({"target": "tensorrt-8.6"}, CAMERA),
        ({"precision": "bf16"}, {}),
        ({"profiles": [{"batch": 1, "frame_height": 50, "frame_width": 70}]}, CAMERA),
    ],
    ids=["10.3", "8.6", "bf16", "one frame size"],
)
def test_an_antialiased_resize_suits_each_target_and_input(project, keys, sent):
    preprocess = {"image": sent | {"resize": 18, "crop": 16, "filter": "bicubic"}}
    keys = {"profiles": FRAMES, "preprocess": preprocess} | keys
    path = project.onnx_recipe(scenes.passing_on(**IMAGE), **keys)
    manifest = project.result("export" if "target" in keys else "build", path)
    assert "failed" not in statuses(manifest).values() and not manifest["left_out"]
    assert "Resize" not in graphs.ops(files.load(project.folder / "build/net.onnx"))


SIDES = st.integers(1, 90)


@given(SIDES, SIDES, st.lists(st.integers(1, 40), min_size=1, max_size=2), st.data())
def test_the_graph_resizes_as_pillow_does(height, width, resize, data):
    name, to_even = data.draw(st.sampled_from(list(resize_nodes.RADIUS))), data.draw(st.booleans())
    crop = data.draw(st.tuples(st.integers(1, 40), st.integers(1, 40)))
    sizing = Sizing(tuple(resize), crop, filter=name, crops_to_even=to_even)
    frame = gs.Variable("frame", np.float32, [1, "height", "width", 1])
    op = Formula(gs.Graph([], [frame], opset=20), "resize")
    op.graph.outputs = [resize_nodes.sized(op, frame, (1, 2), sizing, rounds=False)[0]]
    sent = pixels(1, height, width, 1).astype(np.float32)
    (actual,) = Session(op.graph)({"frame": sent}).values()
    np.testing.assert_allclose(actual[0], sizing(sent[0]), atol=2e-3)


@pytest.mark.parametrize(
    ("sides", "words"),
    [
        ({"frame_height": [8, 8, 10**6]}, "from 1 to 16384"),
        ({"frame_height": [0, 8, 64]}, "from 1 to 16384"),
        ({"frame_height": 16000, "frame_width": 16000}, "over the limit of 134,217,728"),
        ({"frame_height": [1, 8, 64], "frame_width": [8, 8, 16000]}, "256 x 4096000"),
    ],
)
def test_frames_past_the_limits_are_refused(project, sides, words):
    preprocess = {"image": CAMERA | {"resize": 256, "crop": 16}}
    keys = {"profiles": [FRAMES[0] | sides], "preprocess": preprocess}
    path = project.onnx_recipe(scenes.passing_on(**IMAGE), **keys)
    assert words in project.error("export", path, exits=2)


@given(*[st.integers(1, 4000)] * 2, *[st.integers(1, 700)] * 2)
def test_a_letterbox_holds_the_whole_frame_and_touches_two_sides(height, width, high, wide):
    places = Sizing(letterbox=(high, wide)).placements(height, width)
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


def test_images_are_fed_as_the_caller_would_send_them(project):
    (project.folder / "photos").mkdir()
    for number in range(4):
        Image.new("RGB", (30 + number, 20), (200, 100, 0)).save(f"photos/{number}.png")
    keys = {"profiles": FRAMES, "data": {"images": "photos"}}
    preprocess = {"image": CAMERA | {"letterbox": 16}}
    model = scenes.passing_on(**IMAGE)
    project.run("export", project.onnx_recipe(model, preprocess=preprocess, **keys))
    cases = load_cases(project.folder / "build/net.npz")
    sent = next(case.inputs["image"] for case in cases if case.point.kind == "sample")
    assert (sent.dtype, sent.shape[:2], sent[0, 0, 0].tolist()) == ("uint8", (1, 20), [0, 100, 200])


@pytest.mark.parametrize(
    ("preprocess", "words"),
    [
        ({"imag": CAMERA}, "no input `imag`"),
        ({"image": {"mean": [0.5, 0.5]}}, "`mean` has 2 numbers for 3"),
        ({"image": {"letterbox": 32}}, "write [16, 16]"),
        ({"image": {"resize": "auto"}}, "this model has none"),
        ({"image": {"resize": "outo"}}, "write 256, [224, 224] or `auto`"),
        ({"image": {"resize": [16, 0]}}, "resize[1]` should be greater than 0"),
        ({"image": {"letterbox": 16, "antialias": True}}, "go with `resize`"),
        ({"image": {"resize": 16}}, "sets only the shorter side"),
        ({"image": {"letterbox": 16}}, "frame_height: [240, 720, 1080]"),
    ],
)
def test_a_mistake_is_named_with_its_line(project, preprocess, words):
    keys = {"profiles": [{"batch": 1}], "preprocess": preprocess}
    path = project.onnx_recipe(scenes.passing_on(**IMAGE), **keys)
    error = project.error("export", path, exits=2)
    assert "net.yaml:" in error and words in error, error
