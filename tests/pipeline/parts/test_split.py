"""`split`: a model whose length comes from its data, as that of speech does."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import trtbuild
from support import graphs
from support.built import EITHER_WAY
from support.project import statuses
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io import files
from trtbuild.pipeline.checks import parts_check
from trtbuild.records.manifest import Manifest

SPEAKER = """(float[1, phonemes, 8] x) => (float[1, frames, 8] sound) {
    hidden = MatMul(x, w)
    loudness = ReduceL1<keepdims = 0>(hidden, last)
    durations = Ceil(loudness)
    ends = CumSum(durations, one)
    sum = ReduceSum<keepdims = 0>(durations)
    total = Cast<to = 7>(sum)
    steps = Range(zero, total, one)
    times = Cast<to = 1>(steps)
    column = Unsqueeze(times, last)
    is_before = Less(column, ends)
    weights = Cast<to = 1>(is_before)
    spread = MatMul(weights, hidden)
    sound = Tanh(spread)
}"""
PROFILE = {"phonemes": [1, 4, 8]}
SPLIT = {"split": ["total"], "profiles": [PROFILE | {"length": [1, 16, 64]}]}


def recipe(project, **keys):
    numbers = {"last": [-1], "zero": np.int64(0), "one": np.int64(1)}
    model = graphs.model(SPEAKER, w=graphs.normal(8, 8) / 8, **numbers)
    return project.onnx_recipe(model, **{"profiles": [PROFILE]} | keys)


def test_the_error_prints_the_lines_to_paste(project):
    error = project.error("build", recipe(project), exits=3)
    pasted = yaml.safe_load("\n".join(re.findall(r"(?:split|length): \[.*", error)))
    assert pasted == {"split": ["total"], "length": [1, 256, 2048]}


@EITHER_WAY
def test_the_parts_run_in_order_and_a_longer_result_is_an_error(project, opened):
    manifest = project.result("build", recipe(project, **SPLIT))
    assert statuses(manifest)["whole"] == "passed"
    assert {each.name for each in Path("build").iterdir()} == {"net.json", "net.npz"} | {
        f"net.{part}.{role}" for part in ("first", "second") for role in ("plan", "onnx", "npz")
    }
    assert "`Engine`" in project.error("package", "build/net.json", "--triton", "models", exits=3)
    whole, source = opened(), Session(files.load(project.folder / "net.onnx"))
    for given in ({"x": graphs.normal(1, count, 8, seed=count)} for count in (7, 1, 3)):
        np.testing.assert_allclose(whole(given)["sound"], source(given)["sound"], atol=5e-3)
    with pytest.raises(
        trtbuild.RecipeError,
        match=r"computes `length` = \d+ for these inputs, but the plan takes 1 to 64",
    ):
        whole({"x": graphs.normal(1, 8, 8, scale=20)})


def test_the_end_to_end_check_runs_again_when_tf32_is_turned_on(project):
    def exported(tf32):
        keys = {"precision": "fp16", "keep": {"*": "fp32"}, "builder": {"tf32": tf32}}
        manifest = project.result(
            "export", recipe(project, target="tensorrt-10.3", **SPLIT, **keys)
        )
        whole = next(each for each in manifest["accuracy"] if each["stage"] == "whole")
        return manifest["files"], max(case["outputs"][0]["error"] for case in whole["cases"])

    (graphs_before, exact), (graphs_after, rounded) = exported(False), exported(True)
    assert graphs_before == graphs_after
    assert rounded > 10 * exact


@pytest.mark.gpu
def test_it_is_verified_and_timed_from_its_folder(project):
    project.run("build", recipe(project, **SPLIT))
    assert statuses(project.result("verify", "build/net.json"))["engine"] == "passed"
    timed = project.result("bench", "build/net.json", "--shape", "phonemes=3,length=20")
    assert [part["latency"][0]["sizes"] for part in timed["parts"].values()] == [
        {"phonemes": 3},
        {"phonemes": 3, "length": 20},
    ]


def test_a_part_that_fails_publishes_nothing(project):
    project.write(
        "breaking.py",
        """
        def tanh(graph):
            for node in graph.nodes:
                node.op = node.op.replace("Tanh", "Sigmoid")
        """,
    )
    path = recipe(project, **SPLIT, passes={"extra": ["breaking.py:tanh"]})
    assert "in the part `second`" in project.error("build", path, exits=1)
    assert not list(Path().glob("build/*"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"split": ["totl"]}, "total"),
        ({"split": ["hidden"]}, "holds more than one number"),
        ({"profiles": [PROFILE]}, "needs a dimension of its own"),
        ({"profiles": [PROFILE | {"length": [500, 600, 700]}]}, "no sample fits"),
    ],
)
def test_a_mistake_is_named_with_its_line(project, keys, words):
    error = project.error("export", recipe(project, **SPLIT | keys), exits=2)
    assert "net.yaml:" in error and words in error, error


def test_the_reference_of_verify_and_compare_has_no_estimated_gpu_error(project):
    keys = {"precision": "fp16", "keep": {"*": "fp32"}}
    project.run("export", recipe(project, **SPLIT, **keys))
    manifest = Manifest.read(Path("build/net.json"))
    paths = {each.name: Path("build", each.name) for each in manifest.files.values()}
    source = Session(files.load(project.folder / "net.onnx"))
    for case in parts_check.reference_cases(manifest, paths):
        np.testing.assert_allclose(case.expected["sound"], source(case.inputs)["sound"], atol=1e-5)
