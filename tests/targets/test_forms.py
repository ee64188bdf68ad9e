"""Each row of the table of forms: it is found, it is mended, and it is true of TensorRT-RTX."""

import numpy as np
import onnx
import pytest

from support import graphs
from support.forms import EXAMPLES, IMAGE, ROWS, example
from support.graphs import ints, normal
from support.precisions import Export
from support.rewriting import Rewriting, apply, assert_untouched, context_for, samples_for
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.errors import ModelError
from trtbuild.graph import target_limits, walk
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.pipeline.checks.target_check import check_for_target
from trtbuild.targets.table import FORMS, IMPORTERS
from trtbuild.targets.target import resolve

OLDEST = "tensorrt-10.3"
FIXED = [name for name, row in FORMS.items() if row.fixed_by == "parser_forms" or row.in_fp32]
FIXED.remove("unnamed_sampling_ratio")  # TensorRT-RTX cannot build RoiAlign


def faults(graph, target):
    found = [
        row for node in walk.nodes(graph) for row in target_limits.faults(node, resolve(target))
    ]
    return [name for name, row in FORMS.items() if row in found]


@pytest.mark.parametrize("name", FORMS)
def test_a_form_that_remains_is_an_error(name):
    net, row = EXAMPLES[name](), FORMS[name]
    walk.tidy(net)
    assert name in faults(net, OLDEST)
    with pytest.raises(ModelError, match="misreads" if row.wrong else "refuses"):
        check_for_target(net, resolve(OLDEST), {})
    if fixed := row.releases.before:
        assert name not in faults(net, f"tensorrt-{'.'.join(map(str, fixed))}")


@pytest.mark.parametrize("name", [name for name, row in FORMS.items() if row.fixed_by])
def test_the_pass_that_a_row_names_removes_it(name):
    apply(FORMS[name].fixed_by, net := EXAMPLES[name](), target=OLDEST)
    assert name not in faults(net, OLDEST)


@pytest.mark.parametrize("name", FIXED)
def test_a_rewrite_keeps_the_function(rewriting, name):
    net = EXAMPLES[name]()
    dtype = walk.dtype_of(net.inputs[0]).name
    tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(dtype, 1e-5)
    rewriting("parser_forms", net, target=OLDEST, tolerance=tolerance)
    assert faults(net, OLDEST) == []


@pytest.mark.skipif(resolve("auto").flavor != "rtx", reason="asks TensorRT-RTX")
@pytest.mark.parametrize("name", [name for name, row in FORMS.items() if not row.wrong])
def test_rtx_refuses_just_what_the_table_says(tmp_path, name):
    net = EXAMPLES[name]()
    assert bool(Rewriting(tmp_path, False).blockers(net, context_for(net))) == (
        FORMS[name].releases.rtx
    )


def test_roi_align_keeps_its_adaptive_sampling():
    net = EXAMPLES["unnamed_sampling_ratio"]()
    sample = samples_for(context_for(net))[0]
    expected = Session(net)(sample)["y"]
    apply("parser_forms", net, target=OLDEST)
    np.testing.assert_array_equal(Session(net)(sample)["y"], expected)


def test_cubic_sampling_becomes_gathers(rewriting):
    rewriting("grids", EXAMPLES["cubic_sampling"](), removes=["GridSample"], target=OLDEST)


@pytest.mark.parametrize(
    "net",
    [
        example(IMAGE, 'y = Pad<mode="reflect">(x, p)', p=ints(0, 0, -2, 1, 0, 0, 2, -1)),
        example(IMAGE, 'y = Pad(x, p, "", a)', p=ints(-1, -2), a=ints(-1)),
        example(ROWS, "z = Add(x, k) y = Pow(z, o)", "int64", k=ints(3), o=ints(0)),
        example(ROWS, "y = Gemm<beta=3.0, transB=1>(x, w, b)", w=normal(2, 4), b=normal(2)),
        example(ROWS, "y = Gemm<alpha=3.0>(x, w)", w=normal(4, 2)),
        example(IMAGE, "y = ReduceLogSumExp(x)"),
        example(IMAGE, "y = ReduceLogSumExp<axes=[1, -1], keepdims=0>(x)", opset=17),
        example(IMAGE, "y = LogSoftmax<axis=1>(x)"),
        example(IMAGE, 'y = Slice(x, a, b, "", s)', a=ints(0, 1), b=ints(2, 2), s=ints(2, 1)),
    ],
)
def test_variations(rewriting, net):
    rewriting("parser_forms", net(), target=OLDEST)


def test_log_sum_exp_of_infinities():
    net = example(ROWS, "y = ReduceLogSumExp<keepdims=0>(x, a)", a=ints(1))()
    apply("parser_forms", net)
    rows = np.float32([[-np.inf] * 4, [np.inf, 0, 0, 0], [-np.inf, 500, -np.inf, -np.inf]])
    assert Session(emulated(net))({"x": rows})["y"].tolist() == [-np.inf, np.inf, 500]


@pytest.mark.parametrize("name", ["named_scatter_mode", "negative_pads", "half_scaled_gemm"])
def test_a_target_that_needs_no_rewrite_gets_none(name):
    for target in ("rtx", "tensorrt-11"):
        assert_untouched("parser_forms", EXAMPLES[name](), target=target)


@pytest.mark.parametrize(
    ("target", "precision", "kept"),
    [(OLDEST, "fp16", True), ("tensorrt-10.16", "fp16", False), ("tensorrt-11", "bf16", True)],
)
def test_a_gru_stays_in_fp32_where_it_must_and_says_why(project, target, precision, kept):
    text = "(float[5, batch, 3] x) => (float[5, 1, batch, 4] y) { [cell] y = GRU<hidden_size=4>(x, w, r) }"  # noqa: E501
    model = graphs.model(text, w=normal(1, 12, 3, scale=0.3), r=normal(1, 12, 4, scale=0.3))
    export = Export.of(project, model, target=target, precision=precision)
    (cell,) = (node for node in export.graph.nodes if node.op == "GRU")
    assert walk.is_dtype(cell.outputs[0], np.float32) == kept
    assert walk.optional(cell, 5) is not None
    assert any("GRU in" in each["reason"] for each in export.report["kept"]) == kept


def test_a_later_opset_does_not_bring_the_misread_mode_back(project):
    text = """(float[batch, 2, 6, 6] x, float[batch, 3, 3, 2] at) => (float[batch, 2, 3, 3] y)
        { z = GridSample<mode="bilinear">(x, at) y = Tanh(z) }"""
    export = Export.of(project, graphs.model(text, 17), target="tensorrt-11", precision="bf16")
    assert export.graph.opset >= 20
    assert [n.attrs.get("mode") for n in export.graph.nodes if n.op == "GridSample"] == [None]


def test_the_error_names_the_node_the_line_and_the_fix(project):
    project.write(
        "net.py",
        """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x, powers):
                return torch.pow(x, powers)
        """,
    )
    spec = {"shape": [4], "dtype": "int64", "range": [1, 4]}
    keys = {"model": {"torch": "net.py:Net"}, "inputs": {"x": spec, "powers": spec}}
    error = project.error("export", project.recipe(**keys, target=OLDEST), exits=3)
    for words in ("refuses Pow of integers", "net.py:5: return torch.pow", "cast the base"):
        assert words in error
    assert "the exponent is not one constant" in error
    project.run("export", project.recipe(**keys, target="tensorrt-10.16"))


def test_a_skipped_pass_is_named_as_the_fix(project):
    model = Skeleton.of(EXAMPLES["unnamed_triangle"]()).whole()
    keys = {"profiles": {"n": 2}, "passes": {"skip": ["attributes"]}}
    error = project.error("export", project.onnx_recipe(model, **keys), exits=3)
    assert "remove `attributes` from `passes.skip`" in error


def test_an_op_with_no_importer_needs_a_plugin_or_a_newer_release():
    net = example(ROWS, "y = Unique(x)")()
    with pytest.raises(ModelError, match="run this step after the plan"):
        check_for_target(net, resolve("tensorrt-11"), {})
    check_for_target(net, resolve("tensorrt-11"), {}, has_plugins=True)
    check_for_target(net, resolve("tensorrt-12"), {})
    check_for_target(example(ROWS, "y = NonZero(x)", to="int64")(), resolve(OLDEST), {})


def test_the_table_names_only_standard_ops():
    named = " ".join([*IMPORTERS.values(), *(row.ops for row in FORMS.values())]).split()
    assert [op for op in named if not onnx.defs.has(op)] == []


@pytest.mark.parametrize(
    ("nodes", "largest", "exits"),
    [
        ("p = Mul(x, x) y = Mod(p, k)", 46_342, 3),  # only the very end of the range overflows
        ("p = Mul(x, x) y = Mod(p, k)", 46_341, 0),
        ("p = ReduceProd(x) y = Mod(p, k)", 30_000, 3),  # only the samples show this
    ],
)
def test_int64_arithmetic_must_fit_32_bits_for_8_6(project, nodes, largest, exits):
    model = graphs.model(f"(int64[4] x) => (int64[?] y) {{ [product] {nodes} }}", 17, k=ints(97))
    keys = {"inputs": {"x": {"range": [1, largest]}}, "target": "tensorrt-8.6"}
    result = project.run("export", project.onnx_recipe(model, **keys), exits=exits)
    assert ("`product`" in result.stderr and "no 64-bit" in result.stderr) == bool(exits)
