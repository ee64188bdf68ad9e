"""What a graph that TensorRT cannot build is told."""

import os
import re
import signal

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import graphs
from support.project import statuses
from trtbuild.diagnosis import bisection, causes, minimizing
from trtbuild.diagnosis.building import diagnose, parser_blockers
from trtbuild.engine.worker import attempt, process
from trtbuild.engine.worker.jobs import BuilderError, BuildJob, BuildResult
from trtbuild.errors import MachineError
from trtbuild.graph.sizes import shapes
from trtbuild.recipe.schema.builder import Builder
from trtbuild.targets.target import resolve

TARGET = resolve("auto")
rtx_only = pytest.mark.skipif(TARGET.flavor != "rtx", reason="mainline has data-dependent shapes")
THREE_BLOCKERS = """(float[batch, 4] x, float[2] lengths)
    => (int64[2, ?] places, float[?] steps, float[batch, 4] y) {
    hidden = Relu(x)
    [find] places = NonZero(hidden)
    total = ReduceSum <keepdims = 0> (lengths)
    [count] steps = Range(zero, total, one)
    [custom] y = com.acme.Mystery(hidden)
}"""


def job_for(folder, text, options, **weights):
    onnx.save(graphs.model(text, **weights), folder / "net.onnx")
    return BuildJob(
        module=TARGET.module,
        options=options,
        onnx=folder / "net.onnx",
        plan=folder / "net.plan",
        inputs=tuple(map(shapes.spec_of, graphs.graph(text, **weights).inputs)),
        profiles=(),
    )


def three_blockers():
    model = graphs.model(THREE_BLOCKERS, zero=graphs.normal() * 0, one=graphs.normal() ** 0)
    model.opset_import.add(domain="com.acme", version=1)
    return model


@rtx_only
def test_every_blocker_is_in_one_report(project):
    recipe = project.onnx_recipe(three_blockers(), profiles=[{"batch": [1, 2, 4]}])
    error = project.error("build", recipe, exits=3)
    assert "3 blockers" in error
    for words in (
        "NonZero `find`",
        "from the data in `lengths`",
        "com.acme.Mystery",
        "does not support plugins",
        "`target: tensorrt`",
    ):
        assert words in error
    assert not re.search(r"cudaError|\bfalse\b|\.cpp", error)


@rtx_only
def test_the_parser_alone_needs_no_profile(tmp_path):
    onnx.save(three_blockers(), tmp_path / "net.onnx")
    found = parser_blockers(tmp_path / "net.onnx", TARGET, tmp_path)
    assert {blocker.node for blocker in found.blockers} == {"find", "count", "custom"}


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_a_crash_is_bisected_to_its_node(tmp_path):
    """No pass and no check comes first here, so the real builder dies."""
    text = """(float[2, 4] x) => (float[2, 4] y, float[2, 4] z) {
        a = Relu(x)
        z = Tanh(a)
        whole = Cast <to = 7> (a)
        [fatal] rest = Mod(one, zero)
        sum = Add(whole, rest)
        b = Cast <to = 1> (sum)
        y = Sigmoid(b)
    }"""
    job = job_for(tmp_path, text, Builder(), one=[1], zero=[0])
    builder_errors = attempt.attempt(job, None).blockers
    if not builder_errors:
        pytest.skip("this TensorRT survives a division by zero")
    (blocker,) = diagnose(job, builder_errors, TARGET, {}, tmp_path / "failures").blockers
    assert (blocker.node, blocker.evidence) == ("fatal", "TensorRT was killed by SIGFPE")
    (saved,) = (tmp_path / "failures").iterdir()
    assert str(saved) in blocker.subgraph
    assert [node.op_type for node in onnx.load(saved).graph.node] == ["Mod"]
    with pytest.raises(process.WorkerCrashed, match=signal.SIGFPE.name):
        process.run_job(job.model_copy(update={"onnx": saved, "inputs": ()}), BuildResult)


@given(st.integers(1, 500), st.data())
def test_halving_keeps_a_few_neighbours_that_fail_together(count, data):
    first = data.draw(st.integers(0, count - 1))
    culprits = set(range(first, min(first + 3, count)))
    fails = minimizing.Condition.serial(culprits.issubset)
    window = minimizing._failing_window(list(range(count)), fails)
    assert culprits <= set(window) and len(window) <= 16


NINE_AXES = """(float[batch, 2] x) => (float[batch, 2] y) {
    a = Relu(x)
    [deep] b = Unsqueeze(a, axes)
    c = Softmax(b)
    y = ReduceMax <keepdims = 0> (c, axes)
}"""


def test_a_node_that_only_the_builders_message_names(project):
    model = graphs.model(NINE_AXES, axes=list(range(1, 8)))
    recipe = project.onnx_recipe(model, profiles={"batch": [1, 2, 4]})
    error = project.error("build", recipe, exits=3)
    assert "1. Unsqueeze `deep`" in error
    assert "merge neighbouring axes" in error


def test_a_search_that_runs_out_of_time_says_so(project, monkeypatch):
    monkeypatch.setattr(bisection, "MAX_SECONDS", 0)
    model = graphs.model(NINE_AXES, axes=list(range(1, 8)))
    error = project.error("build", project.onnx_recipe(model, profiles={"batch": 2}), exits=3)
    assert "more than 8 dimensions" in error
    assert "some other nodes could not be" in error


@pytest.mark.parametrize(
    ("dtype", "nodes", "words"),
    [
        ("int64", "d = Div(one, zero)\n y = Add(x, d)", "divides an integer by a constant zero"),
        ("int64", "d = Mod(one, zero)\n y = Add(x, d)", "divides an integer by a constant zero"),
        ("float", "y = DepthToSpace <blocksize = 0> (x)", "`blocksize` is 0"),
    ],
)
def test_a_graph_that_would_kill_tensorrt(project, dtype, nodes, words):
    text = f"({dtype}[1, 1, 1, 1] x) => ({dtype}[1, 1, 1, 1] y) {{ {nodes} }}"
    recipe = project.onnx_recipe(graphs.model(text, one=[1], zero=[0]))
    assert words in project.error("build", recipe, exits=3)


@rtx_only
def test_an_option_that_fails_is_blamed_and_no_node(tmp_path):
    """A recipe would be refused sooner: TensorRT-RTX has no lean runtime."""
    options = Builder(version_compatible=True, optimization_level=1)
    job = job_for(tmp_path, "(float[4] x) => (float[4] y) { y = Tanh(x) }", options)
    with pytest.raises(MachineError, match=r"any model here with `builder\.version_compatible`: "):
        diagnose(job, attempt.attempt(job, None).blockers, TARGET, {})


def test_a_rank_that_varies(project):
    model = graphs.model("(float[batch, 3] x) => (float[] y) { y = Squeeze(x) }")
    error = project.error(
        "export", project.onnx_recipe(model, profiles={"batch": [1, 2, 4]}), exits=3
    )
    assert "[3] at profile 0 min (batch=1)" in error


def test_a_recursive_function(project):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "own": 1]>
        main (float[2] x) => (float[2] y) { y = own.Again(x) }
        <domain: "own", opset_import: ["": 20, "own": 1]>
        Again (a) => (b) { b = own.Again(a) }
    """)
    assert "recursive" in project.error("build", project.onnx_recipe(model), exits=2)


def test_a_graph_that_only_draws_noise_is_checked_too(project):
    text = "(float[2, 4] x) => (float[2, 4] y) { [draw] y = RandomNormalLike(x) }"
    manifest = project.result("export", project.onnx_recipe(graphs.model(text)))
    assert statuses(manifest)["passes"] == "passed"


@pytest.mark.parametrize(
    "message",
    ["false", "Invalid Node - n\n[a.cpp::f::1] Error Code 1: Cuda Runtime (cudaError 35)"],
)
def test_empty_words_are_no_evidence(message):
    assert causes.evidence(message) == ""


def test_a_missing_quantized_kernel_is_blamed_on_its_dtype():
    text = """(int8[1, 8, 4, 4] x) => (y) { real = DequantizeLinear(x, scale) y = Conv(real, w) }"""
    net = graphs.graph(text, scale=np.float32(0.1), w=graphs.normal(8, 8, 1, 1))
    message = "Error Code 1: Myelin (CHECK(dtype == myelinTypeFloat) failed.)"
    for node in net.nodes:
        cause, fix = causes.advice(node, BuilderError(message=message), resolve("rtx"), ["x"])
        assert f"this {node.op} on int8 values" in cause
        assert "`keep`" in fix


@rtx_only
def test_a_cast_that_a_pass_added_is_not_blamed(tmp_path):
    text = """(float[2, 4] x) => (float[2, 4] y) {
        [quantize] rounded = Round(x)
        [added] narrow = Cast <to = 4> (rounded)
        [pool] y = com.acme.Pool(narrow)
    }"""
    model = graphs.model(text)
    model.graph.node[1].name = "quantize/Cast_0"
    model.opset_import.add(domain="com.acme", version=1)
    onnx.save(model, tmp_path / "net.onnx")
    found = parser_blockers(tmp_path / "net.onnx", TARGET, tmp_path)
    assert "quantize/Cast_0" in {each.node.name for each in found.rejections}
    assert [blocker.node for blocker in found.blockers] == ["pool"]
