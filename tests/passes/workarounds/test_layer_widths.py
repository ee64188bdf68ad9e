import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import built, graphs
from support.graphs import normal
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import emulated_plan
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.metrics import relative_error
from trtbuild.graph import cost, walk
from trtbuild.graph.io import files
from trtbuild.graph.projections import projections
from trtbuild.graph.sizes.shapes import Trace, spec_of
from trtbuild.records.manifest import Manifest


def model(*widths, outputs=None):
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
    results = ", ".join(f"float[?, ?, ?] x{index}" for index in outputs or [len(widths) - 1])
    ends = f"(float[batch, 4, {widths[0]}] x0) => ({results})"
    return graphs.model(f"{ends} {{ {text} }}", **weights)


def layers(*widths):
    return graphs.loaded(model(*widths))


def side_by_side(layer, widths, inputs_of=None, shape="batch, 4", inner=64, **make):
    """One `layer` for each width. `#` in a name stands for its index, or for that of its input."""
    indices = [str(index) for index in range(len(widths))]
    pairs = list(zip(indices, inputs_of or indices, strict=True))
    leading = shape + ", " * bool(shape)
    inputs = ", ".join(dict.fromkeys(f"float[{leading}{inner}] x{x}" for _, x in pairs))
    outputs = ", ".join(f"float[{leading}?] y{i}" for i in indices)
    nodes = " ".join(layer.replace("x#", f"x{x}").replace("#", i) for i, x in pairs)
    weights = {f"{name}{i}": make[name](width) for name in make for i, width in enumerate(widths)}
    return graphs.graph(f"({inputs}) => ({outputs}) {{ {nodes} }}", 21, **weights)


def floats(width):
    return normal(64, width, scale=0.1, seed=width)


def codes(width, dtype=np.int8, inner=64):
    return np.random.default_rng(width).integers(-7, 8, (inner, width), np.int8).astype(dtype)


def scales(*shape):
    return np.abs(normal(*shape, scale=0.02)) + np.float32(0.01)


def in_int4(*widths):
    """int4 layers that compute in fp16, since RTX has no fp32 kernel for them on an H100."""
    layer = (
        "w# = DequantizeLinear<axis = 0, block_size = 64>(q#, s#) h# = Cast<to = 10>(x#) "
        "p# = MatMul(h#, w#) y# = Cast<to = 1>(p#)"
    )
    make = {"q": lambda n: codes(n, ml_dtypes.int4, 128), "s": lambda n: scales(2, n).astype("f2")}
    return side_by_side(layer, widths, inner=128, **make)


def weight_shapes(graph):
    return [tuple(each.node.inputs[1].shape) for _, each in projections(graph)]


@pytest.mark.parametrize(
    ("widths", "shapes"),
    [
        ((64, 128, 64, 192), [(128, 64), (128, 64), (192, 64)]),
        ((24, (16, 16), 40), [(16, 24), (16, 24), (16, 40)]),
    ],
)
def test_layers_of_one_input_size_and_several_widths_are_transposed(rewriting, widths, shapes):
    rewriting("layer_widths", net := layers(*widths))
    assert weight_shapes(net) == shapes


@pytest.mark.parametrize("widths", [(72, 128, 64, 192), (64, 128, 64, 128)])
def test_other_layers_are_left_alone(widths):
    assert_untouched("layer_widths", layers(*widths))


QUANTIZED_INPUT = "c# = QuantizeLinear(x#, t#, o#) d# = DequantizeLinear(c#, t#, o#)"
INPUT_SCALE = {"t": lambda _: np.float32(0.05), "o": lambda _: np.int8(0)}
FORMS = {
    "matmul": ("y# = MatMul(x#, w#)", {"w": floats}),
    "vector": ("y# = MatMul(x#, w#)", {"w": floats, "shape": ""}),
    "einsum": ('y# = Einsum<equation = "bsi,io->bso">(x#, w#)', {"w": floats}),
    "gemm": ("y# = Gemm<alpha = 2.0>(x#, w#, b#)", {"w": floats, "b": normal, "shape": "batch"}),
    "cast": (
        "w# = Cast<to = 1>(h#) y# = MatMul(x#, w#)",
        {"h": lambda n: floats(n).astype(np.float16)},
    ),
    "int8": (
        f"{QUANTIZED_INPUT} w# = DequantizeLinear<axis = 1>(q#, s#) y# = MatMul(d#, w#)",
        {"q": codes, "s": scales, **INPUT_SCALE},
    ),
    "fake int8": (
        "q# = QuantizeLinear<axis = -1>(f#, s#, z#) w# = DequantizeLinear<axis = -1>(q#, s#, z#) "
        f"{QUANTIZED_INPUT} y# = MatMul(d#, w#)",
        {"f": floats, "s": scales, "z": lambda n: np.zeros(n, np.int8), **INPUT_SCALE},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_layer_keeps_its_result(rewriting, form):
    layer, options = FORMS[form]
    net = side_by_side(layer, (64, 96), **options)
    inputs = {each.name: normal(*spec_of(each).shape_at({"batch": 3})) for each in net.inputs}
    before = Session(net)(inputs)
    rewriting("layer_widths", net)
    assert weight_shapes(net) == [(64, 64), (96, 64)]
    # The emulation undoes this pass, so onnxruntime runs the graph as it is written.
    for name, found in Session(net)(inputs).items():
        assert relative_error(found, before[name]) < 1e-5


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_merged_layer_keeps_its_result_with_spare_columns(rewriting, form):
    layer, options = FORMS[form]
    net = side_by_side(layer, (64, 64, 80, 80), inputs_of="0022", **options)
    dtypes = [each.weight.dtype for _, each in projections(net)]
    inputs = {each.name: normal(*spec_of(each).shape_at({"batch": 3})) for each in net.inputs}
    before = Session(net)(inputs)
    rewriting("layer_widths", net)
    wider = 240 if "int8" in form else 152
    assert weight_shapes(net) == [(64, 64), (64, 64), (wider, 64), (wider, 64)]
    assert [each.weight.dtype for _, each in projections(net)] == dtypes
    for name, found in Session(net)(inputs).items():
        assert relative_error(found, before[name]) < 1e-5


@pytest.mark.parametrize("qkv", [(64, 64, 64), 192])
def test_a_query_key_and_value_keep_their_width(rewriting, qkv):
    rewriting("layer_widths", net := layers(64, (64, 64, 64, 64), qkv))
    widths = [width for width, _ in weight_shapes(net)]
    assert (widths[:4], sum(widths[4:])) == ([136] * 4, 192)


@pytest.mark.parametrize(
    "scale",
    [scales, lambda _: scales(1), lambda _: np.float32(0.02)],
    ids=["each", "one", "scalar"],
)
def test_weight_only_int8_layers_get_spare_columns_one_by_one(rewriting, scale):
    layer = "w# = DequantizeLinear(q#, s#) y# = MatMul(x#, w#)"
    rewriting("layer_widths", net := side_by_side(layer, (64, 96), "00", q=codes, s=scale))
    assert weight_shapes(net) == [(64, 64), (64, 240)]


def test_spare_columns_are_cut_off_after_the_cast_that_ends_an_fp32_sum(rewriting):
    layer = (
        "h# = Cast<to = 10>(x#) a# = Cast<to = 1>(h#) w# = Cast<to = 1>(v#) p# = MatMul(a#, w#) "
        "n# = Cast<to = 10>(p#) y# = Cast<to = 1>(n#)"
    )
    net = side_by_side(layer, (64, 64, 80, 80), "0022", v=lambda n: floats(n).astype(np.float16))
    rewriting("layer_widths", net, tolerance=1e-3)
    assert [each.node.o().op for _, each in projections(net)] == ["Cast"] * 4
    assert graphs.ops(net)["Slice"] == 2


def test_says_which_layers_it_cannot_pad():
    layer = "w# = DequantizeLinear<axis = 1, block_size = 32>(q#, s#) y# = MatMul(x#, w#)"
    net = side_by_side(layer, (64, 96), q=codes, s=lambda n: scales(64, n // 32))
    assert_untouched("layer_widths", net, because="blocks along its output axis")


def test_a_shared_weight_is_stored_once(rewriting):
    nodes = "a = MatMul(x, w) b = MatMul(a, w) r = MatMul(b, head)"
    text = graphs.in_a_branch("float[batch, 64] x", "float[batch, 96]", nodes)
    net = graphs.graph(text, w=floats(64), head=floats(96))
    rewriting("layer_widths", net)
    stored = {
        each.name: each.shape for each in walk.tensors(net) if walk.constant(each) is not None
    }
    assert sorted(stored.values()) == [(64, 64), (96, 64)]


def test_a_transposed_layer_keeps_its_cost_and_its_predicted_error():
    def measured(net):
        trace = Trace.of(net, [spec_of(each) for each in net.inputs], {"batch": 3})
        result = Session(emulated_plan(net))({"x": normal(3, 64)})["y"]
        return cost.total_flops(net, trace), result.tolist()

    text = "(float16[batch, 64] x) => (float16[batch, 96] y) { a = MatMul(x, v) y = MatMul(a, w) }"
    net = graphs.graph(text, v=floats(64).astype(np.float16), w=floats(96).astype(np.float16))
    before = measured(net)
    assert apply("layer_widths", net).changes
    assert measured(net) == before


def test_int4_layers_get_spare_columns_instead(rewriting):
    rewriting("layer_widths", net := in_int4(128, 192))
    assert weight_shapes(net) == [(128, 128), (128, 480)]


WIDTH = st.sampled_from([7, 16, 32, 48])


@given(st.lists(st.builds(lambda n, count: (n,) * count, WIDTH, st.integers(1, 3)), min_size=1))
def test_any_stack_of_layers_keeps_its_result_and_changes_only_once(groups):
    net, inputs = layers(16, *groups[:6]), {"x0": normal(3, 4, 16)}
    (before,) = Session(net)(inputs).values()
    apply("layer_widths", net)
    (after,) = Session(net)(inputs).values()
    np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-5)
    assert_untouched("layer_widths", net)


@given(st.lists(st.integers(8, 80).map(lambda count: 8 * count), min_size=2, max_size=5))
def test_no_int4_widths_differ_by_one_or_two_powers_of_two(widths):
    apply("layer_widths", net := in_int4(*widths))
    powers = [0, *(2**exponent for exponent in range(14))]
    gaps = {abs(a + sign * b) for a in powers for b in powers for sign in (1, -1)} - {0}
    for (_, one), (_, other) in itertools.combinations(weight_shapes(net), 2):
        assert abs(one - other) not in gaps


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_plan_keeps_the_layout_of_lone_layers_and_the_width_of_merged_ones(project, precision):
    keys = {"profiles": [{"batch": [1, 2, 4]}], "precision": precision}
    net = model(128, 256, 128, 192, 128, (64, 64), 128, (80, 80))
    trtbuild.build(project.onnx_recipe(net, **keys))
    plan = Path("build/net.plan").read_bytes()
    constants = map(walk.constant, walk.tensors(files.load(Path("build/net.onnx"))))
    weights = {each.shape: each for each in constants if each is not None}
    assert weights[192, 128][0].tobytes() in plan
    # RTX makes merged weights [in, out] again, so only spare columns can protect them.
    assert weights[152, 128][:, 0].tobytes() in plan
    assert weights[152, 128].dtype == weights[192, 128].dtype


SCANS = {
    "fp16": ("fp16", (64, 128, 64, 192)),
    "fp32": ("fp32", (64, 128, 64, 192, 64, 256)),
    "bf16": ("bf16", (64, 128, 64, 192, 64, 256)),
    "fp32 sums": ("fp16", (128, 192, 128, 256, 128, 320)),
    "merged": ("fp16", (64, (64, 64), (64, 64, 64), (128, 128))),
    "merged and lone": ("fp16", (64, (64, 64, 64), 128, 64, 256)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("scan", SCANS)
def test_the_plan_is_right_at_every_batch_size(project, scan):
    """In the first scan, RTX 1.6 confuses the widths 128 and 192 at 236, 280, 588 and 616 rows."""
    precision, widths = SCANS[scan]
    net = model(*widths, outputs=range(1, len(widths)))
    last, limit = f"x{len(widths) - 1}", 0.05 if precision == "bf16" else 0.01

    def worst_error(skip):
        keys = {
            "profiles": [{"batch": [8, 16, 160]}],
            "builder": {"specialize": False, "size_grid": False},
            "precision": precision,
            "bindings": {"float32": "float16"} if precision == "fp16" else {},
        }
        trtbuild.build(project.onnx_recipe(net, passes={"skip": skip}, **keys))
        engine, reference = built.engine(), built.emulation()
        dtype = np.float16 if precision == "fp16" else np.float32
        calls = [{"x0": normal(batch, 4, widths[0], dtype=dtype)} for batch in range(8, 161)]
        return np.max([relative_error(engine(each)[last], reference(each)[last]) for each in calls])

    assert worst_error(skip=[]) < limit
    project.assert_nothing_was_dropped()
    # Without the pass, the engine check may meet a wrong size, and the build then repairs it.
    project.expects_recovery = True
    is_right = worst_error(skip=["layer_widths"]) < limit
    if is_right and not Manifest.read(Path("build/net.json")).repairs:
        pytest.skip("this TensorRT computes the layers rightly as they are")
