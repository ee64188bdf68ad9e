"""fp16 and bf16."""

import numpy as np
import pytest

from support import graphs
from support.graphs import normal, ops
from support.precisions import BATCHES, Export, residual_block, save_samples
from support.project import statuses
from trtbuild.graph import walk
from trtbuild.precision.rewrite import masks

HARD = [
    "fp16_large_activation",
    "fp16_additive_mask",
    "fp16_finfo_mask",
    "fp16_manual_layer_norm",
]
BOTH = pytest.mark.parametrize("precision", ["fp16", "bf16"])


@pytest.mark.parametrize("name", HARD)
def test_edge_cases_are_right_by_their_ranges_alone(project, name):
    recipe = project.case_recipe(name, verify={"max_trials": 0})
    unit_scale = ["--set", "inputs.x.kind=data"] if "mask" in name else []
    manifest = project.result("build", recipe, *unit_scale)
    report = manifest["precision"]
    assert statuses(manifest)["precision"] == "passed"
    if "mask" in name:
        assert (len(report["clamped_masks"]), report["compute_share"]) == (1, {"fp16": 1})
    else:
        assert any("reaches" in kept["reason"] for kept in report["kept"])


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("name", HARD)
def test_edge_cases_are_right_on_the_gpu(project, name, precision):
    manifest = project.result("build", project.case_recipe(name, precision=precision))
    assert statuses(manifest)["engine"] == "passed"


@pytest.mark.gpu
def test_bf16_convolutions_are_right_on_the_gpu(project):
    export = Export.of(project, residual_block(), "build", precision="bf16")
    assert statuses(export.manifest)["engine"] == "passed"


@pytest.mark.slow
def test_the_t5_encoder_is_right_in_fp16(project):
    model = {"huggingface": "google-t5/t5-small", "class": "T5EncoderModel"}
    profiles = [{"batch": [1, 2, 4], "sequence": [2, 32, 128]}]
    manifest = project.result(
        "build", project.recipe(model=model, profiles=profiles, precision="fp16")
    )
    assert statuses(manifest)["precision"] == "passed"
    assert manifest["precision"]["compute_share"]["fp16"] > 0.6


@BOTH
def test_an_ordinary_model_has_one_cast_at_each_end(project, precision):
    export = Export.of(project, residual_block(), "build", precision=precision)
    assert export.report["compute_share"] == {precision: 1}
    assert ops(export.graph)["Cast"] == 2
    assert all(walk.is_dtype(t, np.float32) for t in (*export.graph.inputs, *export.graph.outputs))
    assert 1e-5 < export.error(x=normal(4, 3, 8, 8)) < 0.02


def test_ranges_come_from_the_data_and_bf16_needs_none(project):
    def shares(precision, scale):
        data = save_samples(project, 32, scale=scale)
        return Export.of(project, graphs.dense(), precision=precision, data=data).layers

    assert set(shares("fp16", 1).values()) == {"fp16"}
    assert set(shares("fp16", 1e5).values()) == set(shares("fp16", 1e-6).values()) == {"fp32"}
    assert set(shares("bf16", 1e5).values()) == {"bf16"}


@pytest.mark.parametrize(
    ("keep", "layers", "casts"),
    [
        ({"first": "fp32"}, ["fp32", "fp16"], 2),
        ({"sec*": "FP32"}, ["fp16", "fp32"], 2),
        ({"MatMul": "fp32"}, ["fp32", "fp32"], 0),
        ({"first": "bf16"}, ["bf16", "fp16"], 4),
    ],
)
def test_keep(project, keep, layers, casts):
    export = Export.of(project, graphs.dense(), precision="fp16", keep=keep)
    assert list(export.layers.values()) == layers
    assert ops(export.graph)["Cast"] <= casts
    assert ("ALMOST NOTHING IS IN FP16" in export.warnings) == ("fp16" not in layers)


@pytest.mark.parametrize(
    ("keep", "words"), [({"frist": "fp32"}, "did you mean `first`"), ({"first": "int8"}, "`int8`")]
)
def test_a_wrong_keep_is_refused(project, keep, words):
    error = project.error("export", project.onnx_recipe(precision="fp16", keep=keep), exits=2)
    assert words in error
    assert "net.yaml:" in error


def test_sizes_and_indices_are_computed_in_fp32(project):
    text = """(float[batch] x) => (float[batch] y, int64[batch] bins) {
        n = Size(x)
        [count] f = Cast<to = 1>(n)
        y = Mul(x, f)
        [stretch] s = Mul(x, wide)
        bins = Cast<to = 7>(s)
    }"""
    export = Export.of(project, graphs.model(text, wide=np.float32(3001)), precision="fp16")
    assert {"count", "stretch"} <= {kept["node"] for kept in export.report["kept"]}
    assert export.report["trials"] == 0


ATTENTION = """(float[batch, 8] x, float[batch, 8] mask) => (float[batch, 8] y) {{
    scores = MatMul(x, w)
    hidden = Sub(one, mask)
    {}
}}"""


def attention(body):
    constants = {"w": normal(8, 8), "one": np.float32(1), "huge": np.float32(-1e9)}
    return ATTENTION.format(body.replace(";", "\n")), constants


@pytest.mark.parametrize(
    ("body", "is_mask"),
    [
        ("b = Mul(hidden, huge); s = Add(scores, b); y = Softmax(s)", True),
        ("c = Less(mask, one); s = Where(c, huge, scores); y = Softmax(s)", True),
        ("s = Mul(scores, huge); t = Add(s, hidden); y = Softmax(t)", False),
        ("s = Div(scores, huge); y = Softmax(s)", False),
        ("s = Mul(x, huge); y = Softmax(s)", False),
        ("b = Mul(hidden, huge); y = Add(scores, b)", False),
        ("b = Mul(hidden, huge); s = Add(scores, b); y = LogSoftmax(s)", False),
    ],
)
def test_only_a_constant_that_a_softmax_hides_is_a_mask(body, is_mask):
    text, constants = attention(body)
    assert bool(masks.find(graphs.graph(text, **constants))) == is_mask


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_precision_that_the_target_lacks_is_refused(project, precision):
    recipe = project.onnx_recipe(precision=precision, target="tensorrt-8.6", profiles=BATCHES)
    assert f"has no {precision}" in project.error("export", recipe, exits=2)
