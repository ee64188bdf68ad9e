"""`package --triton`. A real server loads each config, and serves NAME.onnx with it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import graphs
from trtbuild.accuracy.cpu.session import Session
from trtbuild.commands.packaging.triton_profiles import ProfileChooser
from trtbuild.graph.io import files
from trtbuild.profiles.optimization import corner, plan_profiles
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec

MODEL = Path("models/net")
ONLY_THE_BACKEND_IS_MISSING = "unable to find backend library for backend 'tensorrt'"
BATCH = [{"batch": [1, 2, 4]}]
POOLER = """(float[batch, length, 4] x, int64[batch, length] mask) => (float[batch] y) {
    weights = Cast<to = 1>(mask)
    sums = ReduceSum<keepdims = 0>(x, last)
    kept = Mul(sums, weights)
    y = ReduceSum<keepdims = 0>(kept, last)
}"""
COUNTER = """(float[batch, 4] x, float[batch, 4] sum) => (float[batch, 4] y, float[batch, 4] next) {
    next = Add(x, sum)
    y = Tanh(next)
}"""


def packaged(project, recipe, *options):
    project.run("build", recipe)
    run = project.run("package", recipe, "--triton", "models", "--json", *options)
    (outcome,) = json.loads(run.stdout)
    return outcome["packages"][0], (MODEL / "config.pbtxt").read_text(encoding="utf-8")


def served(server, **options):
    assert ONLY_THE_BACKEND_IS_MISSING in server.refusal_of(MODEL)
    return server.serve(MODEL, "build/net.onnx", **options)


def calls_in(log):
    return list(map(json.loads, log.read_text().splitlines()))


def test_requests_of_any_length_are_warmed_up_batched_and_answered(project, server):
    profiles = [{"batch": [1, 2, 4], "length": [1, 3, 8]}]
    recipe = project.onnx_recipe(
        graphs.model(POOLER, last=[-1]), profiles=profiles, builder={"repeat_ranges": True}
    )
    package, config = packaged(project, recipe)
    assert (MODEL / "1/model.plan").read_bytes() == Path("build/net.plan").read_bytes()
    assert 'profile: ["1", "2"]' in config
    assert "`target: tensorrt`" in package["warnings"][0]
    log = served(server, queueing="preferred_batch_size: 3 max_queue_delay_microseconds: 60000000")
    assert [[each["x"] for each in call] for call in calls_in(log)] == [
        [[1, 3, 4]] * 2,
        [[1, 1, 4]],
    ]
    source = Session(files.load(Path("net.onnx")))
    sent = [
        {"x": graphs.normal(1, 5, 4, seed=n), "mask": np.tri(1, 5, n, np.int64)} for n in range(3)
    ]
    pending = [server.send("net", **each) for each in sent]
    for inputs, answer in zip(sent, pending, strict=True):
        found = answer.get_result().as_numpy("y")
        np.testing.assert_allclose(found[:, 0], source(inputs)["y"], atol=1e-6)
    assert len(calls_in(log)[-1]) == 3
    too_many = server.send("net", x=graphs.normal(5, 2, 4), mask=np.ones((5, 2), np.int64))
    with pytest.raises(Exception, match="batch-size must be <= 4"):
        too_many.get_result()


@pytest.mark.parametrize(
    ("nodes", "keys", "words"),
    [
        ("y = CumSum(x, first)", {}, "against each row run alone"),
        ("y = Softmax<axis = 0>(x)", {"precision": "fp16"}, "against each row run alone"),
        ("y = Relu(x)", {"profiles": [{"batch": [2, 2, 4]}]}, "every `batch` starting at 1"),
    ],
)
def test_rows_that_triton_may_not_join_are_not_batched(project, server, nodes, keys, words):
    model = graphs.model(f"(float[batch, 4] x) => (float[batch, 4] y) {{ {nodes} }}", first=0)
    package, config = packaged(project, project.onnx_recipe(model, **{"profiles": BATCH} | keys))
    assert "max_batch_size: 0" in config and "dynamic_batching" not in config
    assert words in package["notes"][0]
    assert "`builder.repeat_ranges: true`" in package["warnings"][-1]
    assert ONLY_THE_BACKEND_IS_MISSING in server.refusal_of(MODEL)


def test_a_batch_is_never_larger_than_its_longest_rows_allow(project):
    profiles = [
        {"batch": [1, 2, 8], "length": [1, 2, 4]},
        {"batch": [1, 1, 2], "length": [5, 8, 9]},
    ]
    recipe = project.onnx_recipe(graphs.model(POOLER, last=[-1]), profiles=profiles)
    package, config = packaged(project, recipe)
    assert "max_batch_size: 2" in config
    assert any("refuse more than 2 rows" in each for each in package["warnings"])


def test_a_shape_tensor_is_marked_and_warmed_up_with_valid_sizes(project, server):
    model = graphs.model(
        "(float[1, 1] x, int64[2] size) => (float[h, w] y) { y = Expand(x, size) }"
    )
    keys = {"inputs": {"size": {"values": ["h", "w"]}}, "profiles": [{"h": [1, 2, 4], "w": 3}]}
    _, config = packaged(project, project.onnx_recipe(model, **keys))
    assert "is_shape_tensor: true" in config
    assert [np.fromfile(each, np.int64).tolist() for each in MODEL.glob("warmup/*")] == [[2, 3]]
    served(server)
    answer = server.send("net", x=np.ones((1, 1), np.float32), size=np.array([4, 3]))
    assert answer.get_result().as_numpy("y").shape == (4, 3)


def test_labels_and_odd_names_reach_the_server_as_text(project, server):
    model, name = graphs.dense(width=3), 'a "b\\ é'
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    Path("names.txt").write_bytes("\ufeffcat\r\nwild dog\r\n\r\nbird\r\n".encode())
    recipe = project.onnx_recipe(model, profiles=[{"batch": 1}])
    packaged(project, recipe, "--labels", "names.txt")
    assert (MODEL / "labels.txt").read_text() == "cat\nwild dog\nbird\n"
    served(server)
    config = server.client.get_model_config("net")
    assert (config["input"][0]["name"], config["output"][0]["label_filename"]) == (
        name,
        "labels.txt",
    )
    project.write("names.txt", "cat\n")
    error = project.error("package", recipe, "--triton", "models", "--labels", "names.txt", exits=2)
    assert "has 1 class name(s), but the model has 3 classes" in error


def test_state_becomes_a_sequences_own(project, server):
    recipe = project.onnx_recipe(graphs.model(COUNTER), profiles=BATCH, state={"sum": "next"})
    _, config = packaged(project, recipe)
    assert re.findall(r'(?m)^(?:in|out)put {\n  name: "(.*)"', config) == ["x", "y"]
    assert 'input_name: "sum"\n    output_name: "next"' in config and "max_batch_size: 4" in config
    assert ONLY_THE_BACKEND_IS_MISSING in server.refusal_of(MODEL)


def test_a_changed_plan_is_the_next_version_and_nothing_is_lost(project):
    recipe = project.onnx_recipe()
    first, config = packaged(project, recipe)
    plan = (MODEL / "1/model.plan").read_bytes()
    (MODEL / "config.pbtxt").write_text(edited := config + "# mine\n")
    again, _ = packaged(project, recipe)
    assert [(each["version"], each["is_new"]) for each in (first, again)] == [(1, True), (1, False)]
    assert (MODEL / "config.pbtxt.~1~").read_text() == edited
    project.onnx_recipe(graphs.dense(seed=5), profiles=BATCH)
    assert "run `trtbuild build`" in project.error("package", recipe, "--triton", "models", exits=2)
    project.run("package", "build/net.json", "--triton", "models")
    assert packaged(project, recipe)[0]["version"] == 2
    assert (MODEL / "1/model.plan").read_bytes() == plan != (MODEL / "2/model.plan").read_bytes()
    Path("build/net.plan").write_bytes(plan)
    error = project.error("package", "build/net.json", "--triton", "models", exits=2)
    assert "net.plan is not the file that its manifest describes" in error


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        ("(float[4] x, float gain) => (float[4] y) { y = Mul(x, gain) }", {}, "`gain` is a scalar"),
        (
            COUNTER.replace("batch, 4", "4, batch"),
            {"profiles": BATCH, "state": {"sum": "next"}},
            "`batch: 1`",
        ),
    ],
)
def test_what_triton_cannot_serve_is_refused(project, text, keys, words):
    project.run("build", recipe := project.onnx_recipe(graphs.model(text), **keys))
    error = project.error("package", recipe, "--triton", "models", exits=3)
    assert words in error and "net.yaml" in error
    assert not Path("models").exists()


SPANS = st.lists(st.integers(1, 9), min_size=3, max_size=3, unique=True).map(sorted)


@given(SPANS, SPANS)
def test_the_exact_profile_is_picked_only_ahead_of_a_copy_of_its_range(batch, length):
    profile = {"batch": Span.model_validate(batch), "length": Span.model_validate(length)}
    inputs = [TensorSpec(name="x", dtype="float32", shape=("batch", 3, "length"))]
    plain, repeated = (
        ProfileChooser(inputs, plan_profiles([profile], specialize=True, repeat=repeat), "batch")
        for repeat in (False, True)
    )
    assert (plain.never_picked(), repeated.never_picked()) == ([1], [])
    assert repeated.profiles[:2] == plain.profiles
    picks = [repeated.pick(corner(profile, at), repeated.offered()) for at in ("min", "opt", "max")]
    assert picks == [2, 1, 2]
