"""With default settings, a lowered graph is right on all that its user may send, and stays fast."""

import numpy as np
import pytest

from support import graphs
from support.graphs import ints, normal
from support.precisions import BATCHES, Export
from support.project import statuses
from trtbuild.accuracy.cpu.emulation import emulated, emulated_plan
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.metrics import relative_error

EITHER = pytest.mark.parametrize(
    "command", ["export", pytest.param("build", marks=pytest.mark.gpu)]
)
RMS_NORM = """(float[batch, 64] x) => (float[batch, 64] y) {
    h = MatMul(x, w) [square] s = Mul(h, h) m = ReduceMean(s, last) e = Add(m, eps) r = Sqrt(e)
    y = Div(h, r)
}"""
CENTRED = """(float[batch, 64] x) => (float[batch, 64] y) {
    m = ReduceMean(x, last) c = Sub(x, m) y = MatMul(c, w)
}"""


def rms_norm(eps):
    return graphs.model(RMS_NORM, w=normal(64, 64) / 4, last=ints(-1), eps=np.float32(eps))


@EITHER
def test_an_input_with_no_range_may_hold_pixels(project, command):
    export = Export.of(project, rms_norm(1e-3), command, precision="fp16")
    assert export.error(x=np.float32(np.random.default_rng(0).uniform(0, 255, (4, 64)))) < 0.01
    assert set(export.layers.values()) == {"fp16"}
    assert "square" in export.warnings and "A `range` for each input" in export.warnings


@EITHER
def test_convolutions_that_would_overflow_are_rescaled_and_stay_in_fp16(project, command):
    text = """(float[batch, 8, 6, 6] x) => (float[batch, 8, 6, 6] y) {
        a = Conv(x, up, bias) b = Relu(a) c = Conv(b, same) d = Add(c, b) y = Conv(d, down)
    }"""
    up, same, down = (normal(8, 8, 1, 1, seed=i, scale=s) for i, s in enumerate([200, 0.3, 0.002]))
    model = graphs.model(text, up=up, same=same, down=down, bias=normal(8, scale=50))
    export = Export.of(project, model, command, precision="fp16")
    assert export.report["compute_share"] == {"fp16": 1}
    pixels = np.float32(np.random.default_rng(0).uniform(0, 255, (4, 8, 6, 6)))
    assert np.abs(np.einsum("oi,bihw->bohw", up[:, :, 0, 0], pixels)).max() > 65504
    assert max(export.error(x=pixels), export.error(x=normal(4, 8, 6, 6))) < 0.005


def test_a_range_frees_those_layers(project):
    inputs = {"x": {"range": [-3, 3]}}
    export = Export.of(project, rms_norm(1e-3), precision="fp16", inputs=inputs)
    assert export.report["compute_share"] == {"fp16": 1}


@EITHER
def test_an_input_with_no_range_may_be_very_quiet(project, command):
    export = Export.of(project, rms_norm(0), command, precision="fp16")
    assert export.error(x=normal(4, 64, scale=1e-4)) < 0.01


def test_a_guess_gets_no_headroom(project):
    text = "(float[batch, 8] x) => (float[batch, 8] y) { y = Mul(x, k) }"
    export = Export.of(project, graphs.model(text, k=np.float32(200)), precision="fp16")
    assert export.report["compute_share"] == {"fp16": 1}


def test_an_input_that_sets_a_size_is_not_made_large(project):
    text = """(float[batch, 4] x, int64 n) => (float[batch, 4] y) {
        steps = Range(zero, n, one) total = ReduceSum<keepdims = 0>(steps) f = Cast<to = 1>(total)
        y = Add(x, f)
    }"""
    proto = graphs.model(text, zero=np.int64(0), one=np.int64(1))
    kinds = {case["kind"] for case in Export.of(project, proto).manifest["accuracy"][0]["cases"]}
    assert "0 to 255" in kinds and "large integers" not in kinds


@pytest.mark.parametrize("count", [200, 1000])
def test_the_last_samples_count_as_much_as_the_first(project, count):
    samples = normal(count, 64)
    samples[-3:] += 2000
    np.save("x.npy", samples)
    proto = graphs.model(CENTRED, last=ints(-1), w=normal(64, 64))
    export = Export.of(project, proto, precision="fp16", data="x.npy")
    assert export.error(x=samples[-3:]) < 0.01
    source = export.manifest["accuracy"][0]
    judged = sum(case["kind"] == "sample" for case in source["cases"])
    assert (source["samples_read"], judged) == (count, min(count, 256))


def test_a_sample_outside_the_profiles_is_cut_to_fit_and_judged(project):
    project.write("data.py", "import numpy as np\ndef samples():\n    yield np.ones((1, 99), 'f4')")
    proto = graphs.model("(float[1, n] x) => (float[1, n] y) { y = Neg(x) }")
    export = Export.of(project, proto, profiles=[{"n": [2, 8, 16]}], data="data.py:samples")
    cases = export.manifest["accuracy"][0]["cases"]
    assert [case["sizes"] for case in cases if case["kind"] == "sample"] == [{"n": 16}]


@EITHER
def test_a_running_sum_stays_in_fp32(project, command):
    text = """(float[1, 16] x, float[1, 16] total, float[1, 1] count)
        => (float[1, 4] y, float[1, 16] new_total, float[1, 1] new_count) {
        a = MatMul(x, v) h = Relu(a) new_total = Add(total, h) new_count = Add(count, one)
        safe = Max(new_count, one) mean = Div(new_total, safe) d = Sub(h, mean) y = MatMul(d, w)
    }"""
    proto = graphs.model(text, v=normal(16, 16) / 4, w=normal(16, 4), one=np.float32(1))
    keys = {"state": {"total": "new_total", "count": "new_count"}, "profiles": []}
    export = Export.of(project, proto, command, precision="fp16", **keys)
    assert (export.report["trials"], set(export.layers.values())) == (0, {"fp16"})
    late = {"x": normal(1, 16), "total": 3000 + normal(1, 16), "count": np.float32([[6000]])}
    assert Session(emulated(export.graph))(late)["new_count"] == 6001
    if command == "build":
        assert statuses(project.result("verify", "build/net.json"))["engine"] == "passed"


@EITHER
@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("int32", "s = Tanh(g) m = Mul(s, k) y = Cast<to = 6>(m)"),
        ("float", "y = Sign(g)"),
        ("bool", "y = Greater(g, zero)"),
    ],
)
def test_rounded_audio_and_sign_bits_stay_in_fp16(project, command, dtype, nodes):
    text = f"""(float[batch, 8, 256] x) => ({dtype}[batch, 1, 256] y) {{
        h = Conv<pads = [1, 1]>(x, a) r = Relu(h) g = Conv<pads = [1, 1]>(r, b) {nodes}
    }}"""
    constants = {"a": normal(16, 8, 3) / 5, "b": normal(1, 16, 3) / 8}
    proto = graphs.model(text, k=np.float32(32767), zero=np.float32(0), **constants)
    export = Export.of(project, proto, command, precision="fp16")
    assert (export.report["trials"], set(export.layers.values())) == (0, {"fp16"})


def test_int8_keeps_the_top_class_where_features_share_an_offset(project):
    project.expects_recovery = True  # Even TF32 loses the top class next to this offset.
    w = normal(128, 100)
    proto = graphs.model(
        "(float[batch, 128] x) => (float[batch, 100] y) { y = MatMul(x, w) }",
        w=(w - w.mean(0)) / 11 + 0.01,
    )
    np.save("x.npy", normal(128, 128, seed=2) + 200)
    export = Export.of(project, proto, precision="int8", data="x.npy")
    x = {"x": normal(400, 128, seed=3) + 200}
    as_on_a_gpu = emulated_plan(export.graph, tf32=True)
    ours, theirs = (Session(g)(x)["y"].argmax(1) for g in (as_on_a_gpu, export.source))
    assert (ours == theirs).mean() > 0.99
    assert [each["name"] for each in export.manifest["left_out"]] == ["builder.tf32"]


def test_int4_needs_data(project):
    proto = graphs.model(
        "(float[1, 128] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=normal(128, 8)
    )
    error = project.error("export", project.onnx_recipe(proto, precision="int4"), exits=2)
    assert "int4 needs samples" in error


@pytest.mark.parametrize(("offset", "exits"), [(0, 0), (1.7e9, 1)])
def test_float64_is_narrowed_only_where_the_samples_allow_it(project, offset, exits):
    text = "(double[batch, 6] t) => (double[batch, 6] y) { m = ReduceMin(t, last) y = Sub(t, m) }"
    np.save("t.npy", offset + 30 * np.random.default_rng(0).random((16, 6)))
    recipe = project.onnx_recipe(graphs.model(text, last=ints(-1)), profiles=BATCHES, data="t.npy")
    assert ("float64, which" in project.run("export", recipe, exits=exits).output) == bool(exits)


def test_only_what_comes_before_a_plugin_is_lowered(project):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        [before] a = MatMul(x, w) b = MyPlugin(a) [after] y = MatMul(b, w)
    }"""
    project.write("plugin.so", "")
    keys = {"target": "tensorrt", "builder": {"plugins": ["plugin.so"]}, "precision": "fp16"}
    export = Export.of(project, graphs.model(text, w=normal(32, 32) / 6), **keys)
    assert export.layers == {"before": "fp16", "after": "fp32"}
    assert "around a stand-in" in export.manifest["accuracy"][-2]["note"]


def test_a_pass_may_replace_a_plugin_by_standard_ops(project):
    text = "(float[batch, 32] x) => (float[batch, 32] y) { a = MatMul(x, w) y = MyGelu(a) }"
    project.write("mine.py", "def expand(graph):\n    graph.nodes[-1].op = 'Softplus'")
    proto, keys = graphs.model(text, w=normal(32, 32) / 6), {"passes": {"extra": "mine.py:expand"}}
    export = Export.of(project, proto, "build", precision="fp16", **keys)
    x = normal(2, 32)
    actual = Session(emulated(export.graph))({"x": x})["y"]
    assert relative_error(actual, np.logaddexp(0, x @ (normal(32, 32) / 6))) < 0.01
