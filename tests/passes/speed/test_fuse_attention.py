import numpy as np
import pytest

from support.graphs import graph, normal, ops
from support.rewriting import apply, assert_close, assert_untouched, context_for, samples_for
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import walk
from trtbuild.passes.registry import PASSES
from trtbuild.passes.runner import run_passes

MASKINGS = {
    "none": "masked = Mul(scores, one)",
    "added": "bias = Where(keep, zero, low) masked = Add(scores, bias)",
    "filled": "masked = Where(keep, scores, low)",
    "filled where hidden": "hide = Not(keep) masked = Where(hide, low, scores)",
    "all visible": """shape = Shape(keep) yes = Expand(true, shape) bias = Where(yes, zero, low)
                      masked = Add(bias, scores)""",
}
GUARDED = "raw = Softmax(masked) bad = IsNaN(raw) weights = Where(bad, zero, raw)"


def attention(
    masking="none",
    size=16,
    dtype="float16",
    softmax=None,
    low=-3e4,
    opset=20,
    rows="n, 2",
    length="s",
):
    head = f"{dtype}[{rows}, {length}, {size}]"
    numbers = {"root": size**0.5, "zero": 0, "one": 1, "low": low}
    kind = np.float16 if dtype == "float16" else np.float32
    return graph(
        f"""({head} q, {head} k, {head} v, bool[n, 1, 1, {length}] attention_mask)
        => ({head} y) {{
            keep = Identity(attention_mask)
            turned = Transpose<perm=[0, 1, 3, 2]>(k)
            product = MatMul(q, turned)
            scores = Div(product, root)
            {MASKINGS[masking]}
            {softmax or "weights = Softmax<axis=-1>(masked)"}
            y = MatMul(weights, v)
        }}""",
        opset,
        true=np.array(True),
        **{name: np.array(value, kind) for name, value in numbers.items()},
    )


@pytest.mark.parametrize("masking", MASKINGS)
def test_fuses_however_it_is_masked(rewriting, masking):
    net = attention(masking)
    rewriting("fuse_attention", net, removes=["Softmax", "MatMul"], tolerance=3e-3)
    (fused,) = [node for node in net.nodes if node.op == "Attention"]
    assert len(fused.inputs) == (3 if masking in ("none", "all visible") else 4)


@pytest.mark.parametrize(("masking", "rows"), [("added", "n, 1"), ("none", "n, 1")])
def test_leaves_one_head_alone_where_it_has_no_kernel(masking, rows):
    assert_untouched("fuse_attention", attention(masking, rows=rows))


def test_leaves_a_small_window_written_out():
    assert_untouched("fuse_attention", attention("added", length=49), because="small window")


def test_fuses_in_a_file_of_an_old_opset(rewriting):
    rewriting("fuse_attention", attention("added", opset=13), removes=["Softmax"], tolerance=3e-3)


def test_a_query_that_sees_no_key_still_gives_zeros():
    net = attention("added", softmax=GUARDED, low=-np.inf)
    inputs = {name: normal(2, 2, 3, 16, seed=seed) for seed, name in enumerate("qkv")}
    inputs["attention_mask"] = np.array([[1, 0, 1], [0, 0, 0]], bool).reshape(2, 1, 1, 3)
    expected = Session(emulated(net))(inputs)["y"]
    apply("fuse_attention", net)
    actual = Session(emulated(net))(inputs)["y"]
    assert "IsNaN" not in ops(net) and not actual[1].any()
    np.testing.assert_allclose(actual, expected, atol=3e-3)


@pytest.mark.parametrize("masking", ["filled", "filled where hidden"])
def test_a_query_whose_scores_are_all_filled_still_averages_the_values(masking):
    net = attention(masking)
    inputs = {name: normal(2, 2, 3, 16, seed=seed) for seed, name in enumerate("qkv")}
    inputs["attention_mask"] = np.array([[1, 0, 1], [0, 0, 0]], bool).reshape(2, 1, 1, 3)
    apply("fuse_attention", net)
    actual = Session(emulated(net))(inputs)["y"]
    np.testing.assert_allclose(actual[1, :, 0], inputs["v"][1].mean(1), atol=3e-3)


@pytest.mark.parametrize(
    ("net", "because"),
    [
        (attention(size=8), "head size"),
        (attention(dtype="float"), "fp16"),
        (attention(softmax="weights = Softmax<axis=2>(masked)"), None),
    ],
)
def test_leaves_what_has_no_kernel(net, because):
    assert_untouched("fuse_attention", net, because=because)


def two_in_a_row(second_query):
    head = "float16[n, 2, 96, 16]"
    return graph(
        f"""({head} q, {head} other, {head} k, {head} v) => ({head} y) {{
            k1 = Transpose<perm=[0, 1, 3, 2]>(k)  s1 = MatMul(q, k1)
            p1 = Softmax<axis=-1>(s1)  a = MatMul(p1, v)
            k2 = Transpose<perm=[0, 1, 3, 2]>(a)  q2 = Mul({second_query}, half)
            s2 = MatMul(q2, k2)  p2 = Softmax<axis=-1>(s2)  y = MatMul(p2, v)
        }}""",
        half=np.float16(0.5),
    )


def test_leaves_two_that_share_a_query_but_not_two_that_share_values():
    assert_untouched("fuse_attention", two_in_a_row("q"), because="shares its query or key")
    apply("fuse_attention", net := two_in_a_row("other"))
    assert ops(net)["Attention"] == 2


@pytest.mark.parametrize("keys", ["Transpose<perm=[0, 1, 2, 3]>(heads)", "Add(heads, heads)"])
def test_heads_that_a_reshape_leaves_open_after_a_computed_length(rewriting, keys):
    """As in SegFormer, whose keys come from a pooled image. Rotary embeddings end in an Add."""
    net = graph(
        """(float16[n, 2, 96, 16] q, float16[n, 32, h, w] image) => (float16[n, 2, 96, 16] y) {
            pooled = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(image)
            flat = Reshape(pooled, flat_sizes)  tokens = Transpose<perm=[0, 2, 1]>(flat)
            rows = Shape<end=1>(q)  height = Shape<start=2, end=3>(pooled)
            width = Shape<start=3>(pooled)  length = Mul(height, width)
            sizes = Concat<axis=0>(rows, length, open, size)
            split = Reshape<allowzero=1>(tokens, sizes)
            heads = Reshape<allowzero=1>(tokens, sizes)  keys = KEYS
            k = Transpose<perm=[0, 2, 3, 1]>(keys)  v = Transpose<perm=[0, 2, 1, 3]>(split)
            s = MatMul(q, k)  p = Softmax<axis=-1>(s)  y = MatMul(p, v)
        }""".replace("KEYS", keys),
        flat_sizes=np.array([0, 32, -1]),
        open=np.array([-1]),
        size=np.array([16]),
    )
    for name in ("split", "heads"):
        net.tensors()[name].shape = ["n", None, 2, 16]  # as torch's exporter records it
    rewriting("fuse_attention", net, tolerance=5e-3, dims={"h": [8, 12, 16], "w": [8, 12, 16]})
    for name in ("split", "heads"):
        assert walk.scalar(walk.producer(net.tensors()[name]).inputs[1].inputs[0].inputs[2]) == 2


def test_leaves_the_attention_of_a_class_token():
    net = graph(
        """(float16[n, 97, 32] x) => (float16[n, 2, 1, 16] y) {
            token = Slice(x, zero, one, one)  projected = MatMul(token, w)
            heads = Reshape(projected, sizes)  q = Transpose<perm=[0, 2, 1, 3]>(heads)
            split = Reshape(x, sizes)
            k = Transpose<perm=[0, 2, 3, 1]>(split)  v = Transpose<perm=[0, 2, 1, 3]>(split)
            s = MatMul(q, k)  p = Softmax<axis=-1>(s)  y = MatMul(p, v)
        }""",
        zero=np.array([0]),
        one=np.array([1]),
        sizes=np.array([0, 0, 2, 16]),
        w=normal(32, 32, dtype=np.float16),
    )
    assert_untouched("fuse_attention", net, because="class token")


@pytest.mark.parametrize("masking", ["none", "added", "filled"])
def test_attention_that_must_be_accurate_is_two_matmuls_with_fp32_sums(rewriting, masking):
    net = attention(masking, softmax=GUARDED, length=72)
    samples = samples_for(context_for(net))
    expected = list(map(Session(emulated(net)), samples))
    exact = [each.giving_way() for each in PASSES if each.name in ("fuse_attention", "wide_sums")]
    run_passes(net, exact, context_for(net))
    assert (ops(net)["MatMul"], ops(net)["Attention"], ops(net)["IsNaN"]) == (2, 0, 0)
    assert all(walk.is_dtype(n.inputs[0], np.float32) for n in net.nodes if n.op == "MatMul")
    assert_close(map(Session(emulated(net)), samples), expected, 3e-3)
    rewriting.assert_runs(net, samples, expected, 3e-3)
