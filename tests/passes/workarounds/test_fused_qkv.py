from pathlib import Path

import numpy as np
import pytest

import trtbuild
from support import graphs
from support.graphs import normal, ops
from support.rewriting import apply, assert_untouched
from trtbuild.recipe.schema.builder import Builder

HEADS, WIDTH = 4, 32
WEIGHT = normal(WIDTH, 3 * WIDTH, scale=0.2)
CONSTANTS = {
    "w": WEIGHT,
    "wt": WEIGHT.T.copy(),
    "b": normal(3 * WIDTH),
    "codes": (WEIGHT * 100).astype(np.int8),
    "scale": np.full(3 * WIDTH, 0.01, np.float32),
    "rows": np.array([-1, WIDTH]),
    "fused": np.array([3 * WIDTH]),
    "heads": np.array([0, 0, HEADS, -1]),
    "thirds": np.array([0, 0, 3, HEADS, -1]),
} | {f"i{index}": np.array(index) for index in range(3)}
PRODUCTS = {
    "matmul": "p = MatMul(x, w) qkv = Add(p, b)",
    "einsum": 'qkv = Einsum<equation="abk,nk->abn">(x, wt)',
    "gemm": """flat = Reshape(x, rows) p = Gemm<transB=1, beta=0.5>(flat, wt, b)
        leading = Shape<end=2>(x) all = Concat<axis=0>(leading, fused) qkv = Reshape(p, all)""",
    "quantized": "dq = DequantizeLinear<axis=1>(codes, scale) qkv = MatMul(x, dq)",
}
CUTS = {
    "split": "q0, k0, v0 = Split<axis=2, num_outputs=3>(qkv) "
    + " ".join(f"{name}1 = Reshape({name}0, heads)" for name in "qkv"),
    "unbind": "parts = Reshape(qkv, thirds) "
    + " ".join(f"{name}1 = Gather<axis=2>(parts, i{index})" for index, name in enumerate("qkv")),
}
AS_MANY = {"batch": [1, 2, 3], "tokens": [1, HEADS, 9]}


def model(product="matmul", cut="split"):
    outputs = ", ".join(f"float[?, ?, ?, ?] {name}" for name in "qkv")
    moved = " ".join(f"{name} = Transpose<perm=[0, 2, 1, 3]>({name}1)" for name in "qkv")
    body = f"{PRODUCTS[product]} {CUTS[cut]} {moved}"
    return graphs.model(
        f"(float[batch, tokens, {WIDTH}] x) => ({outputs}) {{ {body} }}", **CONSTANTS
    )


def layer(*args):
    return graphs.loaded(model(*args))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_as_many_tokens_as_heads_keep_the_projection_whole(rewriting, product, cut):
    rewriting("fused_qkv", net := layer(product, cut), dims=AS_MANY)
    assert ("ScatterElements" in ops(net)) == (product == "quantized")


def test_attention_that_divides_the_heads_itself_counts_too():
    text = f"""(float[batch, tokens, {WIDTH}] x) => (float[?, ?, ?] y) {{
        qkv = MatMul(x, w) q, k, v = Split<axis=2, num_outputs=3>(qkv)
        y = Attention<q_num_heads={HEADS}, kv_num_heads={HEADS}>(q, k, v) }}"""
    assert apply("fused_qkv", graphs.graph(text, opset=23, w=WEIGHT), dims=AS_MANY).changes


@pytest.mark.parametrize("dims", [{"tokens": [1, 5, 9]}, {"batch": HEADS, "tokens": 7}])
def test_other_lengths_are_left_alone(dims):
    assert_untouched("fused_qkv", layer(), dims=dims)


@pytest.mark.no_gpu
def test_without_the_pass_the_plan_stores_the_heads_in_another_order(project):
    def has_the_queries_in_order(skip):
        keys = {"profiles": [{"batch": 2, "tokens": HEADS}], "passes": {"skip": skip}}
        trtbuild.build(project.onnx_recipe(model(), **keys))
        return WEIGHT[0, :WIDTH].tobytes() in Path("build/net.plan").read_bytes()

    assert has_the_queries_in_order(skip=[])
    if has_the_queries_in_order(skip=["fused_qkv"]):
        pytest.skip("this TensorRT cuts the weight rightly")


@pytest.mark.gpu
@pytest.mark.parametrize("product", ["matmul", "quantized"])
def test_the_fixed_shape_profile_is_right(project, product):
    manifest = trtbuild.build(project.onnx_recipe(model(product), profiles=[AS_MANY]))
    assert manifest.accuracy[-1].status == "passed"


def test_a_bucket_may_have_that_length(project):
    def fires(buckets):
        keys = {"profiles": [{"batch": 2, "tokens": [1, 5, 9]}], "builder": {"buckets": buckets}}
        manifest = trtbuild.export(project.onnx_recipe(model(), **keys))
        return any(each.name == "fused_qkv" and each.changes for each in manifest.passes)

    assert not fires("off")
    assert fires({"tokens": [HEADS]})


def test_other_bucket_sizes_need_no_new_graph():
    one, other = (Builder(buckets={"tokens": [size]}).for_the_graph() for size in (4, 8))
    assert one == other != Builder().for_the_graph()
