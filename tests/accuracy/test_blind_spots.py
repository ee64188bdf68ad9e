"""Damage that only a particular input, size or measure shows. Default settings must catch each."""

import re

import numpy as np
import onnx
import pytest

from support import graphs
from support.graphs import ints, normal

SWAP = """
    import pathlib, onnx, onnx_graphsurgeon as gs
    def damage(graph):
        return gs.import_onnx(onnx.load(pathlib.Path(__file__).with_name("damaged.onnx")))
"""
ROWS = "(float[batch, 32] x) => (float[batch, 32] y)"
SEQUENCES = "(float[batch, sequence] x) => (float[batch, sequence] y)"
BATCH = [{"batch": [1, 4, 8]}]
TEXT = [{"batch": [1, 2, 4], "sequence": [1, 32, 256]}]
ONE, ZERO = np.int64(1), np.int64(0)


@pytest.fixture
def refusal(project):
    """Builds the right graph, and returns the error once a pass swaps in the wrong one."""

    def build(head, right, wrong, constants, **keys):
        def model(nodes):
            used = {k: v for k, v in constants.items() if re.search(rf"[( ]{k}[,)]", nodes)}
            return graphs.model(f"{head} {{ {nodes} }}", **used)

        keys = ({"profiles": BATCH} if "[batch" in head else {}) | keys
        project.run("export", project.onnx_recipe(model(right), **keys))
        onnx.save(model(wrong), project.folder / "damaged.onnx")
        project.write("swap.py", SWAP)
        recipe = project.onnx_recipe(model(right), passes={"extra": "swap.py:damage"}, **keys)
        return " ".join(project.error("export", recipe, exits=1).split())

    return build


def test_integer_arithmetic_must_be_exact(refusal):
    step = np.ones(2048, np.int64)
    step[-1] = 2
    head = "(int64[1, 2048] x) => (int64[1, 2048] y)"
    error = refusal(head, "y = Add(x, a)", "y = Add(x, b)", {"a": ONE, "b": step})
    assert "must be exact: at [0, 2047]" in error


def test_one_column_in_other_units(refusal):
    units = np.float32([100] * 31 + [0.05])
    constants = {"a": units, "b": units * np.float32([1] * 31 + [1.4])}
    assert "at [:, 31]" in refusal(ROWS, "y = Mul(x, a)", "y = Mul(x, b)", constants)


@pytest.mark.parametrize("offset", ["one", "by row"])
def test_an_offset_hides_nothing(refusal, offset):
    w = normal(32, 32) / 6
    constants = {"a": w, "b": w + normal(32, 32, seed=1) / 200, "o": np.float32(-100)}
    constants["s"] = np.full((32, 1), 10 * (offset == "by row"), np.float32)
    nodes = "t = MatMul(x, %s) r = MatMul(x, s) u = Add(t, r) y = Add(u, o)"
    assert "of its spread" in refusal(ROWS, nodes % "a", nodes % "b", constants)


def test_a_graph_cannot_widen_its_own_tolerance(refusal):
    wrong = "t = Tanh(x) q = QuantizeLinear(t, s, z) y = DequantizeLinear(q, s, z)"
    error = refusal(ROWS, "y = Tanh(x)", wrong, {"s": np.float32(0.02), "z": np.int8(0)})
    assert "the tolerance is 0.001" in error


def test_a_quantized_output_does_not_widen_the_tolerance_of_another(refusal):
    head = "(float[batch, 32] x) => (float[batch, 32] y, float[batch, 32] u)"
    other = " q = QuantizeLinear(x, s, z) u = DequantizeLinear(q, s, z)"
    constants = {"s": np.float32(0.03), "z": np.int8(0), "k": np.float32(1.05)}
    error = refusal(head, "y = Tanh(x)" + other, "t = Tanh(x) y = Mul(t, k)" + other, constants)
    assert "output `y` is off by 0.05" in error


@pytest.mark.parametrize(
    ("dtype", "wrong", "bound", "case"),
    [
        ("float", "y = Min(x, k)", np.float32(6), "0 to 255"),
        (
            "float",
            "m = ReduceL2(x) c = Less(m, k) n = Neg(x) y = Where(c, n, x)",
            np.float32(0.01),
            "quiet",
        ),
        ("int64", "y = Min(x, k)", ONE, "0 to 255"),
        ("int64", "f = Cast<to = 1>(x) y = Cast<to = 7>(f)", None, "large integers"),
    ],
)
def test_an_input_with_no_range_has_every_usual_scale(refusal, dtype, wrong, bound, case):
    head = f"({dtype}[1, 32] x) => ({dtype}[1, 32] y)"
    assert case in refusal(head, "y = Identity(x)", wrong, {"k": bound})


def test_the_last_row_of_a_table(refusal):
    head = "(int64[batch, sequence] ids) => (float[batch, sequence, 4] y)"
    constants = {"t": normal(50257, 4), "k": np.int64(50255)}
    wrong = "m = Min(ids, k) y = Gather(t, m)"
    assert "range ends" in refusal(head, "y = Gather(t, ids)", wrong, constants, profiles=TEXT)


def test_two_masks_that_change_places(refusal):
    head = "({0} x, {0} a_mask, {0} b_mask) => ({0} y)".format("float[batch, sequence]")
    nodes = "u = Mul(x, %s) y = Add(u, %s)"
    right, wrong = nodes % ("a_mask", "b_mask"), nodes % ("b_mask", "a_mask")
    assert "unlike masks" in refusal(head, right, wrong, {}, profiles=TEXT)


def test_lengths_that_are_taken_to_be_sorted(refusal):
    head = "(float[batch, sequence] x, int64[batch] lengths) => (int64[1] y)"
    right, wrong = "y = ReduceMax(lengths)", "y = Gather(lengths, first)"
    assert "unsorted" in refusal(head, right, wrong, {"first": ints(0)}, profiles=TEXT)


@pytest.mark.parametrize(
    ("test", "case"),
    [
        ("c = Equal(b, n)", "equal"),
        ("p = Equal(b, one) q = Greater(n, k) c = And(p, q)", "min batch"),
    ],
)
def test_sizes_that_no_corner_of_the_profile_has(refusal, test, case):
    sizes = "s = Shape(x) b = Gather(s, zero) n = Gather(s, one)"
    wrong = f"{sizes} {test} m = Neg(x) y = Where(c, m, x)"
    constants = {"zero": ZERO, "one": ONE, "k": np.int64(200)}
    profiles = [{"batch": [1, 8, 32], "sequence": [2, 32, 256]}]
    assert case in refusal(SEQUENCES, "y = Identity(x)", wrong, constants, profiles=profiles)


def test_past_the_cost_limit_the_largest_affordable_shape_runs(refusal):
    head = "(float[1, height, width] x) => (float[1, height, width] y)"
    wrong = "s = Size(x) c = Greater(s, k) a = Abs(x) y = Where(c, x, a)"
    keys = {"profiles": [{"height": [8, 16, 512], "width": [8, 16, 512]}]}
    keys["verify"] = {"max_gflops": 1e-4}
    assert "largest" in refusal(head, "y = Abs(x)", wrong, {"k": np.int64(5000)}, **keys)


@pytest.mark.parametrize(("count", "loud"), [(100, 0), (100, 98), (2000, 1234)])
def test_one_sample_among_many(project, refusal, count, loud):
    samples = normal(count, 32).clip(-3, 3)
    samples[loud] *= 10
    np.save(project.folder / "x.npy", samples)
    keys = {"data": "x.npy", "verify": {"max_samples": 100}}
    assert "sample" in refusal(
        ROWS, "y = Identity(x)", "y = Min(x, k)", {"k": np.float32(6)}, **keys
    )


def test_a_state_that_leaks_slowly(refusal):
    head = "(float[1, 32] x, float[1, 32] h) => (float[1, 32] y, float[1, 32] next)"
    right, wrong = (
        "next = Add(h, x) y = Relu(next)",
        "d = Mul(h, k) next = Add(d, x) y = Relu(next)",
    )
    error = refusal(head, right, wrong, {"k": np.float32(0.99999)}, state={"h": "next"})
    assert "step 17 to 2576" in error


@pytest.mark.parametrize(
    "wrong", ["r = Abs(x) p = MyPlugin(r) y = Tanh(p)", "r = Relu(x) p = MyPlugin(r) y = Erf(p)"]
)
def test_the_graph_around_a_plugin(project, refusal, wrong):
    project.write("plugin.so", "")
    keys = {"target": "tensorrt", "builder": {"plugins": ["plugin.so"]}}
    error = refusal(ROWS, "r = Relu(x) p = MyPlugin(r) y = Tanh(p)", wrong, {}, **keys)
    assert "the passes stage is wrong" in error
