import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import graphs
from support.graphs import graph, in_a_branch, normal, ops
from support.project import statuses
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import session_for_tensors

PICTURE, ROWS = "float[batch, 8, 6, 6] x", "float[batch, 8] x"
MATMULS_AND_CONVS = {
    "Conv": (PICTURE, "[batch, 8, 4, 4]", "Conv(x, w, b)", (8, 8, 3, 3)),
    "depthwise": (PICTURE, "[batch, 8, 4, 4]", "Conv<group=8>(x, w)", (8, 1, 3, 3)),
    "ConvTranspose": (PICTURE, "[batch, 8, 8, 8]", "ConvTranspose(x, w, b)", (8, 8, 3, 3)),
    "Gemm": (ROWS, "[batch, 8]", "Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", (8, 8)),
    "weight first": (PICTURE, "[batch, 8, 8, 6]", "MatMul(w, x)", (8, 6)),
    "no weight": (PICTURE, "[batch, 8, 6, 6]", "MatMul(x, x)", ()),
    "Einsum": (ROWS, "[batch, 8]", 'Einsum<equation="ak,nk->an">(x, w)', (8, 8)),
}


def product(nodes="y = MatMul(x, w)", inputs=ROWS, **weights):
    text = f"({inputs}) => (float[batch, 8] y) {{ {nodes} }}"
    return graph(text, **{"w": normal(8, 8)} | weights)


def as_tf32(values):
    return (values.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)


def error_with_rounded_operands(model, x, w):
    """The graph's products as a GPU that truncates to TF32 sums them, against the true one."""
    products = [node.inputs for node in model.nodes if node.op == "MatMul"]
    lefts = session_for_tensors(model, [left.name for left, _ in products])({"x": x})
    total = sum(as_tf32(lefts[left.name]) @ as_tf32(right.values) for left, right in products)
    exact = x.astype(np.float64) @ w
    return np.linalg.norm(total - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("kind", MATMULS_AND_CONVS)
def test_each_product_becomes_three(rewriting, kind):
    inputs, shape, call, weight = MATMULS_AND_CONVS[kind]
    text = f"({inputs}) => (float{shape} y) {{ y = {call} }}"
    model = graph(text, w=normal(*weight), b=normal(8))
    op = model.nodes[0].op
    rewriting("split_products", model, tf32=False)
    assert ops(model)[op] == 3


@given(st.integers(0, 1000), st.integers(-25, 25))
def test_rounding_the_parts_loses_almost_nothing_at_any_scale(seed, exponent):
    x, w = normal(4, 8, seed=seed, scale=10.0**exponent), normal(8, 8, seed=seed + 1)
    model = product("same = Identity(x) y = MatMul(same, w)", w=w)
    assert error_with_rounded_operands(model, x, w) > 1e-4
    apply("split_products", model, tf32=False)
    assert error_with_rounded_operands(model, x, w) < 2e-6


def test_inside_a_branch(rewriting):
    model = graph(in_a_branch(ROWS, "float[batch, 8]", "r = MatMul(x, w)"), w=normal(8, 8))
    rewriting("split_products", model, tf32=False)


def test_an_operand_that_tf32_holds_stays_whole():
    whole_numbers = np.round(normal(8, 8, scale=9))
    apply("split_products", model := product(w=whole_numbers), tf32=False)
    assert ops(model)["MatMul"] == 2
    widened = "wide = Cast<to=1>(x) y = MatMul(wide, w)"
    model = product(widened, "float16[batch, 8] x", w=whole_numbers)
    assert_untouched("split_products", model, tf32=False)


def test_near_misses():
    assert_untouched("split_products", product())
    dequantized = "wide = DequantizeLinear(w, scale) y = MatMul(x, wide)"
    model = product(dequantized, w=np.ones((8, 8), np.int8), scale=np.float32(0.1))
    assert_untouched("split_products", model, tf32=False)


def test_says_which_products_it_cannot_reach():
    model = product('y = Einsum<equation="ak,kn,nm->am">(x, w, w)')
    assert_untouched("split_products", model, because="more than two operands", tf32=False)
    text = "(float[4, batch, 8] x) => (float[4, 1, batch, 8] y) { y = RNN<hidden_size=8>(x, w, w) }"
    model = graph(text, w=normal(1, 8, 8))
    assert_untouched("split_products", model, because="inside the op", tf32=False)


@pytest.mark.parametrize(
    ("keys", "products"),
    [
        ({}, 6),
        ({"target": "tensorrt"}, 2),
        # The kept layer reads fp16 values, so only its weight is split.
        ({"precision": "fp16", "keep": {"second": "fp32"}}, 3),
    ],
)
def test_the_recipe_asks_for_it_and_keeps_its_tolerance(project, keys, products):
    def exported(**builder):
        path = project.onnx_recipe(builder=builder, **{"target": "rtx"} | keys)
        manifest = project.result("export", path, "--out", "out")
        kinds = [node.op_type for node in onnx.load("out/net.onnx").graph.node]
        return kinds.count("MatMul") + kinds.count("Einsum"), manifest["arithmetic"]

    arithmetic = keys.get("precision", "fp32")
    assert exported() == (2, arithmetic)
    assert exported(tf32=False) == (products, arithmetic)


@pytest.mark.gpu
def test_split_convolutions_do_not_race(project):
    weights = {n: normal(256, 256, 3, 3, seed=i, scale=0.02) for i, n in enumerate("uv")}
    proto = graphs.model(
        """(float[1, 256, 80, 80] x) => (float[1, 256, 80, 80] a, float[1, 256, 80, 80] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, u, b) y = Conv<pads=[1, 1, 1, 1]>(a, v, b) }""",
        b=normal(256),
        **weights,
    )
    keys = {"inputs": {"x": {"range": [0, 1]}}, "builder": {"tf32": False}}
    manifest = project.result("build", project.onnx_recipe(proto, **keys))
    assert statuses(manifest)["engine"] == "passed"
