"""Stages that run at the same time give the files and the errors that they give in turn."""

import json
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import trtbuild
from support import graphs
from trtbuild import machine
from trtbuild.accuracy import check
from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.cpu.session import Session
from trtbuild.engine.worker import process
from trtbuild.errors import RecipeError
from trtbuild.passes import registry
from trtbuild.pipeline import prefetch
from trtbuild.pipeline.checks import safe_padding
from trtbuild.pipeline.stages import plan
from trtbuild.precision.calibrate.calibrator import Calibrator


@pytest.fixture(autouse=True)
def roomy(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine, "memory", lambda: 8 << 30)


@pytest.fixture
def builds(monkeypatch):
    """Lists, for each plan that TensorRT is asked for, whether that was in the background."""
    found, attempt = [], plan.attempt

    def spy(job, timeout):
        if not job.parse_only:
            found.append(threading.current_thread() is not threading.main_thread())
        return attempt(job, timeout)

    monkeypatch.setattr(plan, "attempt", spy)
    return found


def with_samples(project, **keys):
    np.save(project.folder / "x.npy", graphs.normal(32, 32))
    return project.onnx_recipe(data="x.npy", **keys)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_plan_is_built_once_and_the_build_is_the_same(project, builds, monkeypatch, precision):
    recipe = with_samples(project, precision=precision, verify={"tolerance": 0.1})
    early = trtbuild.build(recipe)
    assert builds[0] and True not in builds[1:]
    assert len(builds) == 1 + bool(early.latency)  # A GPU compares int8 with an fp16 plan.
    monkeypatch.setattr(machine, "cores", lambda: 1)
    builds.clear()
    in_turn = trtbuild.build(recipe, force=True)
    assert builds and not any(builds)
    assert early.files["onnx"] == in_turn.files["onnx"]
    assert (early.sources, early.bindings) == (in_turn.sources, in_turn.bindings)
    assert early.accuracy[:-1] == in_turn.accuracy[:-1]


def test_padding_is_checked_once_in_the_background_with_the_same_result(project, monkeypatch):
    threads, find = [], safe_padding.find_safe_padding

    def spy(*given):
        threads.append(threading.current_thread())
        return find(*given)

    monkeypatch.setattr(safe_padding, "find_safe_padding", spy)
    recipe = project.onnx_recipe(precision="fp16", profiles=[{"batch": [1, 4, 4096]}])
    early = trtbuild.build(recipe)
    trtbuild.build(recipe)
    monkeypatch.setattr(machine, "cores", lambda: 1)
    in_turn = trtbuild.build(recipe, force=True)
    assert [each is threading.main_thread() for each in threads] == [False, True]
    assert early.padding == in_turn.padding and early.padding.dimensions == ("batch",)


def test_each_part_is_built_early(project, builds):
    proto = graphs.model(
        """(float[n] x) => (float[m] y) <int64 zero = {0}, int64 one = {1}, float level = {0}> {
            positive = Greater(x, level) ones = Cast<to = 7>(positive)
            count = ReduceSum<keepdims = 0>(ones) total = Add(count, one)
            steps = Range(zero, total, one)
            floats = Cast<to = 1>(steps) y = Tanh(floats)
        }"""
    )
    keys = {"profiles": [{"n": [1, 2, 4], "length": [1, 3, 8]}], "split": ["total"]}
    trtbuild.build(project.onnx_recipe(proto, precision="fp16", **keys))
    assert builds == [True, True]


@pytest.mark.parametrize("scarce", ["memory", "weights"])
def test_nothing_overlaps_without_room(project, builds, monkeypatch, scarce):
    if scarce == "memory":
        monkeypatch.setattr(machine, "memory", lambda: 1 << 30)
    else:
        monkeypatch.setattr(prefetch, "_MOST_WEIGHTS", 100)
    trtbuild.build(project.onnx_recipe())
    assert builds == [False]


def test_a_build_with_a_time_limit_is_not_started_early(project, builds):
    trtbuild.build(project.onnx_recipe(builder={"timeout": 600}))
    assert builds == [False]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RecipeError("the check failed")])
def test_a_check_that_raises_kills_the_builder(project, monkeypatch, tmp_path, error):
    children, has_started = [], threading.Event()

    class Child(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            children.append(self)
            has_started.set()

    def failing(*_, **__):
        has_started.wait()
        raise error

    monkeypatch.setattr(process.subprocess, "Popen", Child)
    monkeypatch.setattr(check, "emulated_plan", failing)
    with pytest.raises(type(error)):
        trtbuild.build(project.onnx_recipe(precision="fp16"))
    assert children[-1].returncode not in (None, 0)
    left = {each.name.partition("-")[0] for each in (tmp_path / "cache" / "entries").iterdir()}
    assert left == {"export", "ranges"}


@pytest.mark.parametrize("has_data", [False, True])
def test_a_wrong_pass_is_blamed_before_calibration(project, monkeypatch, has_data):
    def wrong(graph, context):
        graph.nodes[-1].op, graph.nodes[-1].inputs = "Cos", graph.nodes[-1].inputs[:1]
        graph.nodes[-1].attrs.clear()

    def failing(*_):
        raise RecipeError("calibration failed")

    passes = [
        replace(each, run=wrong) if each.name == "dtypes" else each for each in registry.PASSES
    ]
    monkeypatch.setattr(registry, "PASSES", passes)
    monkeypatch.setattr(Calibrator, "calibrate", failing)
    keys = {"precision": "fp16"}
    recipe = with_samples(project, **keys) if has_data else project.onnx_recipe(**keys)
    with pytest.raises(trtbuild.AccuracyError, match="the passes stage is wrong"):
        trtbuild.export(recipe)


def test_one_run_of_each_random_case_serves_the_check_and_calibration(
    project, monkeypatch, tmp_path
):
    runs, call = [], Session.__call__
    trtbuild.export(project.onnx_recipe(precision="bf16"))
    monkeypatch.setattr(Session, "__call__", lambda *given: runs.append(1) or call(*given))
    manifest = trtbuild.export(project.onnx_recipe(precision="fp16"))
    (path,) = (tmp_path / "cache").rglob("cases.npz")
    cases = load_cases(path)
    assert [len(each.cases) for each in manifest.accuracy[2:4]] == [len(cases)] * 2
    assert len(runs) < 2.5 * len(cases)


def test_the_summary_ends_with_the_time_of_each_stage(project):
    recipe = project.onnx_recipe(precision="fp16")
    reports = "--junit", "junit.xml", "--markdown", "summary.md", "--report", "page.html"
    (outcome,) = json.loads(project.run("build", recipe, "--json", *reports).stdout)
    stages = ["load", "export", "passes", "calibration", "precision", "plan"]
    assert list(outcome["stage_seconds"])[:6] == stages
    assert ElementTree.parse("junit.xml").find(".//property[@name='seconds.plan']") is not None
    assert all(", plan " in Path(each).read_text() for each in ("summary.md", "page.html"))
    stored = Path("build/net.json").read_bytes()
    label, _, unit = project.run("build", recipe).stdout.splitlines()[-1].split()
    assert (label, unit) == ("time", "s")
    assert Path("build/net.json").read_bytes() == stored
    last = project.run("build", recipe, "--set", "builder.optimization_level=1").stdout
    assert " s: plan " in last.splitlines()[-1]
