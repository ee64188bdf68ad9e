"""A model's own NMS, and the selections around it, on a target with only fixed shapes."""

import numpy as np
import pytest

from support import graphs, scenes
from support.built import EITHER_WAY
from support.graphs import ints
from support.rewriting import apply
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io import files

CONSTANTS = {"iou": np.float32([0.45]), "least": np.float32([0.25]), "zero": ints(0)}
BARE = """(float[2, 40, 4] boxes, float[2, 3, 40] scores) => (int64[kept, 3] y) {
    y = NonMaxSuppression(boxes, scores, most, iou, least)
}"""
AS_TORCHVISION_EXPORTS = """(float[40, 4] boxes, float[40] scores)
    => (float[kept, 4] best_boxes, float[kept] best_scores) {
    is_likely = Greater(scores, least)
    places = NonZero(is_likely)
    likely = Squeeze(places, zero)
    some_boxes = Gather(boxes, likely)
    some_scores = Gather(scores, likely)
    batched_boxes = Unsqueeze(some_boxes, zero)
    batched_scores = Unsqueeze(some_scores, two_axes)
    selected = NonMaxSuppression(batched_boxes, batched_scores, most, iou)
    column = Gather<axis = 1>(selected, third)
    first = Slice(column, zero, six, zero)
    best_boxes = Gather(some_boxes, first)
    best_scores = Gather(some_scores, first)
}"""
WITH_A_MASK_FOR_EACH_BOX = AS_TORCHVISION_EXPORTS.replace(
    "float[kept] best_scores", "float[kept, 4, 4] masks"
).replace(
    "best_scores = Gather(some_scores, first)",
    """rows = Unsqueeze(best_boxes, third_axis)
    columns = Transpose<perm = [0, 2, 1]>(rows)
    masks = MatMul(rows, columns)""",
)


def samples(text, seed):
    heads = scenes.crowd(2, 40, seed=seed)
    heads[:, 4:] *= seed != 0
    boxes, scores = np.stack(list(map(scenes.corners_of, heads))), heads[:, 4:]
    return (
        {"boxes": boxes, "scores": scores}
        if text is BARE
        else {"boxes": boxes[0], "scores": scores[0, 0]}
    )


def recipe(project, text, most):
    weights = {"most": ints(most), "two_axes": ints(0, 1), "third": np.int64(2), "six": ints(6)}
    weights["third_axis"] = ints(2)
    (project.folder / "samples").mkdir()
    for seed in range(1, 9):
        np.savez(f"samples/{seed}.npz", **samples(text, seed))
    return project.onnx_recipe(graphs.model(text, **CONSTANTS, **weights), data="samples")


@EITHER_WAY
@pytest.mark.parametrize(
    ("text", "most"),
    [(BARE, 8), (AS_TORCHVISION_EXPORTS, 2**62), (WITH_A_MASK_FOR_EACH_BOX, 2**62)],
    ids=["bare", "torchvision", "masks"],
)
def test_an_output_of_varying_length_is_padded_and_counted(project, opened, text, most):
    project.run("build", recipe(project, text, most))
    source, built = Session(files.load(project.folder / "net.onnx")), opened()
    for given in (samples(text, seed) for seed in (0, 20, 21)):
        found = built(given)
        for name, expected in source(given).items():
            assert found[f"{name}_shape"].tolist() == list(expected.shape)
            np.testing.assert_allclose(found[name][: len(expected)], expected, rtol=1e-6)
            assert not found[name][len(expected) :].any()


def test_mainline_keeps_its_own_nms(project):
    project.run("export", recipe(project, BARE, 8), "--set", "target=tensorrt-10.3")
    assert "NonMaxSuppression" in graphs.ops(files.load(project.folder / "build/net.onnx"))


def test_what_cannot_be_padded_is_refused_as_nms_before_any_search(project):
    text = BARE.replace("scores) =>", "scores, float[1] iou) =>")
    model = graphs.model(text, least=CONSTANTS["least"], most=ints(8))
    error = project.error("build", project.onnx_recipe(model, precision="fp16"), exits=3)
    assert "NonMaxSuppression" in error and "give those inputs a `value`" in error


@pytest.mark.parametrize("reduction", ["ReduceMax", "ReduceMin"], ids=["any", "all"])
def test_a_reduction_of_booleans_leaves_out_the_padding(reduction):
    text = BARE.replace("int64[kept, 3] y", "bool y").replace("y = Non", "kept = Non")
    text = text.replace("}", f"is_low = Less(kept, bound) y = {reduction}<keepdims=0>(is_low) }}")
    for bound in (0, 20, 40):
        weights = CONSTANTS | {"most": ints(40), "bound": ints(bound)}
        source, padded = (graphs.graph(text, **weights) for _ in range(2))
        assert apply("fixed_lengths", padded).changes
        assert apply("arithmetic", padded).changes
        given = samples(BARE, 1)
        assert Session(padded)(given)["y"] == Session(source)(given)["y"]


@pytest.mark.parametrize("fill", [False, True])
def test_booleans_are_padded_with_the_value_that_is_asked_for(fill):
    text = BARE.replace("int64[kept, 3] y", "int64 y").replace("y = Non", "kept = Non")
    count = "ones = Cast<to=7>(longer) y = ReduceSum<keepdims=0>(ones) }"
    text = text.replace("}", f"low = Less(kept, bound) longer = Pad(low, pads, fill) {count}")
    given = {"bound": ints(1), "pads": ints(0, 0, 2, 0), "fill": np.array(fill)}
    source, padded = (graphs.graph(text, **CONSTANTS, most=ints(40), **given) for _ in range(2))
    assert apply("fixed_lengths", padded).changes
    assert Session(padded)(samples(BARE, 1))["y"] == Session(source)(samples(BARE, 1))["y"]
