import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import graphs
from support.graphs import normal
from support.rewriting import assert_untouched
from trtbuild.graph.groups import merged_groups


def model(groups, width=8, filters=8, kernel=3, batch="batch", attributes=""):
    pads = [kernel // 2] * 4
    text = f"""(float[{batch}, {groups * width}, 28, 28] x) => (float[?, ?, ?, ?] y) {{
        [grouped] y = Conv<group={groups}, pads={pads}{attributes}>(x, w, b) }}"""
    weight = normal(groups * filters, width, kernel, kernel, scale=0.1)
    return graphs.model(text, w=weight, b=normal(groups * filters))


def layer(*args, **kwargs):
    return graphs.loaded(model(*args, **kwargs))


@pytest.mark.parametrize(
    ("groups", "width", "filters", "left"),
    [(32, 8, 8, 16), (9, 8, 16, 3), (7, 8, 8, 1), (8, 4, 8, 2), (2, 3, 8, 1)],
)
def test_groups_are_merged_as_little_as_is_safe(rewriting, groups, width, filters, left):
    net = layer(groups, width, filters)
    rewriting("narrow_groups", net, dims={"batch": [1, 8, 24]})
    assert [node.attrs["group"] for node in net.nodes] == [left]


@pytest.mark.parametrize(
    "changes",
    [
        {"groups": 1},
        {"width": 16},
        {"width": 1},
        {"width": 4, "filters": 4},
        {"kernel": 1},
        {"attributes": ", strides=[2, 2]"},
        {"batch": 4},
    ],
)
def test_other_convolutions_keep_their_groups(changes):
    assert_untouched("narrow_groups", layer(**{"groups": 6} | changes))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3))
def test_a_merged_weight_gives_the_same_product(left, count, width, filters):
    def product(weight, groups):
        return np.einsum("gfw,gw->gf", weight.reshape(groups, -1, weight.shape[1]), x(groups))

    def x(groups):
        return normal(left * count * width, seed=1).reshape(groups, -1)

    weight = normal(left * count * filters, width)
    merged = merged_groups(weight, left * count, count)
    expected = product(weight, left * count).ravel()
    np.testing.assert_allclose(product(merged, left).ravel(), expected, atol=1e-5)


@pytest.mark.gpu
def test_without_the_pass_the_plan_is_repaired(project):
    """On TensorRT-RTX 1.6, this layer's kernel crashes or is wrong at the second batch size."""
    keys = {"profiles": [{"batch": [1, 8, 24]}], "builder": {"specialize": False}}
    plain = trtbuild.build(project.onnx_recipe(model(8), **keys))
    assert (plain.accuracy[-1].status, plain.repairs, plain.left_out) == ("passed", (), ())
    project.expects_recovery = True
    skipping = project.onnx_recipe(model(8), passes={"skip": ["narrow_groups"]}, **keys)
    if not (repairs := trtbuild.build(skipping).repairs):
        pytest.skip("this TensorRT computes the layer rightly as it is")
    assert [each.node for each in repairs] == ["grouped"]
