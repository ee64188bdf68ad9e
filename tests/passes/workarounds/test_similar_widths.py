import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import built, graphs
from support.graphs import normal
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.metrics import relative_error
from trtbuild.graph.io import files


def model(*widths):
    """Linear layers, one after another. A tuple is several with one input, which are added up."""
    text, weights, inner = "", {}, widths[0]
    for index, group in enumerate(widths[1:]):
        names = []
        for member, width in enumerate(group if isinstance(group, tuple) else [group]):
            names.append(name := f"l{index}_{member}")
            weights[f"w{name}"] = normal(inner, width, scale=inner**-0.5, seed=len(weights))
            weights[f"b{name}"] = normal(width, scale=0.1, seed=len(weights))
            text += f"p{name} = MatMul(x{index}, w{name}) {name} = Add(p{name}, b{name}) "
        text += f"s{index} = Sum({', '.join(names)}) x{index + 1} = Relu(s{index}) "
        inner = width
    ends = f"(float[batch, 4, {widths[0]}] x0) => (float[?, ?, ?] x{len(widths) - 1})"
    return graphs.model(f"{ends} {{ {text} }}", **weights)


def layers(*widths):
    return graphs.loaded(model(*widths))


def weight_shapes(graph):
    return [tuple(node.inputs[1].shape) for node in graph.nodes if node.op == "MatMul"]


@pytest.mark.parametrize(
    ("widths", "widened"),
    [
        ((64, 128, 64, 192), [128, 64, 200]),
        ((128, 512, 128, 384), [512, 128, 392]),
        ((32, 96, 32, 128, 32, 128), [96, 32, 136, 32, 136]),
        ((64, 128, 64, (64, 64, 64)), [136, 64, 64, 64, 64]),
    ],
)
def test_one_of_two_similar_layers_is_widened(rewriting, widths, widened):
    rewriting("similar_widths", net := layers(*widths))
    assert [width for _, width in weight_shapes(net)] == widened


@pytest.mark.parametrize(
    "widths",
    [
        (72, 128, 64, 192),
        (64, 128, 64, 128),
        (64, 128, 64, 256),
        (384, (384, 384, 384), 384, 1536, 384),
    ],
)
def test_other_layers_keep_their_width(widths):
    assert_untouched("similar_widths", layers(*widths))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_build_in_sixteen_bits_keeps_the_spare_columns(project, precision):
    keys = {"profiles": [{"batch": [1, 2, 4]}], "precision": precision}
    trtbuild.build(project.onnx_recipe(model(64, 128, 64, 192), **keys))
    assert (64, 200) in weight_shapes(files.load(project.folder / "build/net.onnx"))


@given(st.lists(st.integers(8, 28).map(lambda count: 8 * count), min_size=2, max_size=5))
def test_no_similar_pair_is_left(widths):
    apply("similar_widths", net := layers(*(each for width in widths for each in (8, width))))
    found = sorted(width for inner, width in weight_shapes(net) if inner == 8)
    for low, high in itertools.combinations(found, 2):
        assert high - low not in (32, 64, 128) or high > 1.5 * low


@pytest.mark.gpu
def test_the_plan_is_right_at_the_sizes_where_it_was_wrong(project):
    """TensorRT-RTX 1.6 confuses these layers at 236, 280, 588 and 616 rows."""

    def worst_error(skip):
        builder = {"specialize": False, "size_grid": False}
        keys = {"profiles": [{"batch": [8, 16, 160]}], "builder": builder, "precision": "fp16"}
        trtbuild.build(project.onnx_recipe(model(64, 128, 64, 192), passes={"skip": skip}, **keys))
        engine, reference = built.engine(), built.emulation()
        calls = [{"x0": normal(batch, 4, 64)} for batch in (59, 70, 147, 154)]
        return np.max([relative_error(engine(each)["x3"], reference(each)["x3"]) for each in calls])

    assert worst_error(skip=[]) < 0.01
    if worst_error(skip=["similar_widths"]) < 0.01:
        pytest.skip("this TensorRT computes the layers rightly as they are")
