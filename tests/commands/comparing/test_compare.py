"""`compare`. Most builds here are exports, since only the timing needs a plan."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import graphs
from support.project import REPOSITORY
from trtbuild.commands.comparing import speed

ADDER = "(float[batch, 4] a, float[batch, 4] b) => (float[batch, 4] y) { y = Add(a, b) }"
SPAN = {"profiles": [{"batch": [1, 3, 5]}]}


def made(project, out, model=None, command="export", **keys):
    project.run(command, project.onnx_recipe(model or graphs.dense(), **SPAN | keys), "--out", out)


def compared(project, *options, exits):
    run = project.run("compare", "old/net.json", "new/net.json", "--json", *options, exits=exits)
    found = json.loads(run.stdout)
    gates = {
        each["name"]: f"{each['status']}: {' '.join(each['details'])}" for each in found["gates"]
    }
    return gates, [f"{each['of']} {each['what']}" for each in found["changes"]]


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        (ADDER.replace("y", "z"), {}, "the output `y` is gone"),
        (ADDER.replace("a, float[batch, 4] b", "b, float[batch, 4] a"), {}, "in the order a, b"),
        (ADDER.replace("4", "5"), {}, "is now a: float32[batch, 5]"),
        (ADDER, {"bindings": {"a": "float16"}}, "is now a: float16"),
        (ADDER, {"profiles": [{"batch": [1, 3, 4]}]}, "no longer takes batch=5"),
        (ADDER, {"profiles": [{"batch": {"min": 1, "opt": 3, "max": 5, "step": 2}}]}, "batch=2"),
        (ADDER, {"profiles": [{"batch": 9}, *SPAN["profiles"]]}, "profile 0 no longer takes"),
        (ADDER, {"state": {"b": "y"}}, "`b` was fed by the caller"),
    ],
)
def test_what_breaks_a_caller_fails_whatever_is_accepted(project, text, keys, words):
    made(project, "old", graphs.model(ADDER))
    made(project, "new", graphs.model(text), **keys)
    gates, _ = compared(project, "--accept-drift", exits=1)
    assert gates["interface"].startswith("failed") and words in gates["interface"]


def test_a_wider_range_another_name_for_it_and_a_lower_precision_pass(project):
    made(project, "old")
    keys = {"inputs": {"x": {"shape": ["rows", 32]}}, "profiles": [{"rows": [1, 3, 9]}]}
    made(project, "new", precision="fp16", **keys)
    gates, changes = compared(project, exits=0)
    assert gates["results"].startswith("passed") and "worst error 0.000" in gates["results"]
    assert gates["speed"] == "not run: the old build has no plan here"
    assert "recipe precision: fp32 to fp16" in changes
    assert "precision compute: 100% fp32 to 100% fp16" in changes


def test_an_exact_profile_holds_its_index_and_a_bucket_that_auto_chose_need_not(project):
    made(project, "old", command="build", builder={"buckets": "auto"})
    made(project, "new", command="build")
    assert compared(project, "--max-slowdown", "900%", exits=0)[0]["interface"] == "passed: "
    made(project, "new", command="build", profiles=[{"batch": [1, 2, 5]}])
    assert "profile 1 no longer takes batch=3" in compared(project, exits=1)[0]["interface"]


def test_other_weights_fail_until_the_drift_is_accepted(project):
    made(project, "old")
    made(project, "new", graphs.dense(seed=1))
    gates, changes = compared(project, "--junit", "r/a.xml", "--markdown", "r/a.md", exits=1)
    assert gates["results"].startswith("failed") and "`y`" in gates["results"]
    assert "weights 1 of 2 weights are not in the old graph: w2" in changes
    counts = ElementTree.parse("r/a.xml").getroot().attrib
    assert (counts["tests"], counts["failures"], counts["skipped"]) == ("3", "1", "1")
    assert "### Results: **failed**" in Path("r/a.md").read_text(encoding="utf-8")
    assert compared(project, "--accept-drift", exits=0)[0]["results"].startswith("accepted")


def test_a_drift_that_only_builds_up_in_the_state_fails(project):
    text = """(float[batch, 4] x, float[batch, 4] h) => (float[batch, 4] next) {
        kept = Mul(h, rate)
        next = Add(x, kept)
    }"""
    for out, rate in (("old", 1), ("new", 1.0008)):
        model = graphs.model(text, rate=graphs.normal(4, scale=0) + rate)
        made(project, out, model, state={"h": "next"}, inputs={"x": {"range": [1, 2]}})
    assert "step" in compared(project, exits=1)[0]["results"]


def test_a_manifest_of_the_first_release_is_compared(project):
    shutil.copytree(REPOSITORY / "tests/release/stored", project.folder, dirs_exist_ok=True)
    Path("build").rename("old")
    project.run("export", "net.yaml", "--out", "new")
    gates, changes = compared(project, exits=0)
    assert gates["interface"] == "passed: " and gates["results"].startswith("passed")
    assert not [each for each in changes if each.startswith("recipe")]


def test_a_build_that_is_not_whole_is_an_error_and_no_verdict(project):
    made(project, "old")
    made(project, "new", graphs.dense(seed=1))
    shutil.copy("old/net.onnx", "new/net.onnx")
    asked = ["compare", "old/net.json"]
    assert "not the file that" in project.run(*asked, "new/net.json", exits=2).stderr
    assert "is not a manifest" in project.run(*asked, "net.yaml", exits=2).stderr
    assert "add the %" in project.run(*asked, asked[1], "--max-slowdown", "5", exits=2).stderr


@pytest.mark.parametrize(("new", "status"), [(1.09, "passed"), (1.11, "failed")])
def test_one_shape_past_the_share_is_enough(new, status):
    assert speed.judged([("small", 1, new), ("large", 9, 5)], 0.1).status == status


@pytest.mark.gpu
def test_both_plans_are_timed(project):
    made(project, "old", command="build")
    made(project, "new", command="build", precision="fp16")
    gates, _ = compared(project, "--max-slowdown", "10000%", exits=0)
    assert gates["speed"].startswith("passed: at batch=3: ")
