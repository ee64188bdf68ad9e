import textwrap

import numpy as np
import onnx
import pytest
import yaml

import trtbuild
from support import graphs
from support.graphs import normal
from support.precisions import BATCHES, Export, chain, save_samples
from support.project import statuses
from trtbuild import progress
from trtbuild.passes import registry
from trtbuild.passes.framework import Pass

TRUE_FP32 = {"builder": {"tf32": False}}


def fallbacks(export, precision):
    return {name for name, found in export.layers.items() if found != precision}


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_only_the_sensitive_layers_fall_back(project, precision):
    keys = {"precision": precision, "data": save_samples(project, 32, count=64)}
    export = Export.of(project, chain(5, fragile=(1, 4), offset=30), **keys)
    assert export.report["keep"] == {"layer1": "fp16", "layer4": "fp16"}
    assert fallbacks(export, precision) == {"layer1", "layer4"}
    ranking = sorted(export.report["layers"], key=lambda layer: -layer["sensitivity"])
    assert {layer["node"] for layer in ranking[:2]} == {"layer1", "layer4"}
    assert export.error(x0=normal(64, 32, seed=3)) < 0.2


def test_fp16_falls_back_where_digits_are_lost_though_the_range_fits(project):
    export = Export.of(project, chain(fragile=(2,), offset=1000), precision="fp16", **TRUE_FP32)
    assert export.report["keep"] == dict.fromkeys(["up2", "layer2", "down2"], "fp32")


@pytest.mark.parametrize("engine", ["built", pytest.param("passed", marks=pytest.mark.gpu)])
def test_tf32_is_turned_off_where_it_would_lose_the_same_digits(project, engine):
    project.expects_recovery = True
    recipe = project.onnx_recipe(
        chain(fragile=(2,), offset=1000), precision="fp16", profiles=BATCHES
    )
    manifest = project.result("build", recipe)
    assert [each["name"] for each in manifest["left_out"]] == ["builder.tf32"]
    assert manifest["precision"]["keep"] == dict.fromkeys(["up2", "layer2", "down2"], "fp32")
    assert engine == "built" or statuses(manifest)["engine"] == engine


def test_tf32_is_turned_off_if_it_misses_a_limit_only_on_the_samples_of_the_search(project):
    project.expects_recovery = True
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        [mean] m = ReduceMean(x, last) [centre] c = Sub(x, m) [exact] e = MatMul(c, v)
        [up] u = Add(e, offset) [fragile] p = MatMul(u, w) [down] y = Sub(p, back)
    }"""
    v, w = normal(32, 32, seed=1) / 6, normal(32, 32, seed=2)
    proto = graphs.model(
        text, last=np.array([1]), v=v, w=w, offset=np.float32(8), back=8 * w.sum(0)
    )
    samples = normal(16, 32)
    samples[1] = 1 + samples[1] / 100  # TF32 loses this one next to the offset.
    samples[3::4] += 1000  # The held-out samples fail only in fp16.
    np.save(project.folder / "d.npy", samples)
    export = Export.of(project, proto, precision="fp16", data="d.npy", verify={"max_samples": 1})
    assert [each["name"] for each in export.manifest["left_out"]] == ["builder.tf32"]
    assert fallbacks(export, "fp16") == {"fragile"}


def test_one_fragile_layer_among_many_takes_fewer_trials_than_there_are_nodes(project):
    export = Export.of(
        project, chain(60, fragile=(41,), offset=1000), precision="fp16", **TRUE_FP32
    )
    assert export.report["keep"] == dict.fromkeys(["up41", "layer41", "down41"], "fp32")
    assert export.report["trials"] < 80 and "max_trials" not in export.warnings


def test_a_fault_that_only_a_held_out_sample_shows_keeps_few_layers(project):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        [mean] m = ReduceMean(x, last) [centre] c = Sub(x, m) [layer] y = MatMul(c, w)
    }"""
    proto = graphs.model(text, last=np.array([1]), w=normal(32, 32))
    samples = normal(16, 32)
    samples[3::4] += 1000
    np.save(project.folder / "d.npy", samples)
    export = Export.of(project, proto, precision="fp16", data="d.npy")
    assert export.report["trials"] and not fallbacks(export, "fp16")


def test_int8_rises_to_fp32_where_fp16_is_not_enough(project):
    keys = {"precision": "int8", "data": "random"} | TRUE_FP32
    export = Export.of(project, chain(fragile=(2,), offset=3000), **keys)
    assert export.report["keep"] == dict.fromkeys(["up2", "layer2", "down2"], "fp32")
    assert fallbacks(export, "int8") == {"layer2"}


def test_the_printed_block_gives_the_same_graph_with_no_search(project):
    proto, keys = chain(fragile=(1,), offset=100), {"precision": "int8", "data": "random"}
    searched = Export.of(project, proto, keep={"layer5": "fp32"}, **keys)
    lines = project.run("export", "net.yaml").stdout.splitlines()
    start = [line.strip() for line in lines].index("keep:")
    block = yaml.safe_load(
        textwrap.dedent("\n".join(lines[start : start + 1 + len(searched.report["keep"])]))
    )
    pinned = Export.of(project, proto, verify={"max_trials": 0}, **keys, **block)
    assert pinned.manifest["files"]["onnx"] == searched.manifest["files"]["onnx"]


def test_a_tighter_tolerance_keeps_more_layers_and_at_last_warns(project):
    def export(tolerance):
        keys = {"data": save_samples(project, 32, count=200), "verify": {"tolerance": tolerance}}
        return Export.of(project, chain(), precision="int8", **keys | TRUE_FP32)

    loose, tight, tightest = map(export, (0.2, 0.02, 1e-5))
    assert len(fallbacks(loose, "int8")) == 0 < len(fallbacks(tight, "int8")) < 6
    assert "ALMOST NOTHING" not in tight.warnings
    assert "ALMOST NOTHING IS IN INT8: only 0.0%" in tightest.warnings


@pytest.mark.parametrize("limit", [{"cosine": 0.99}, {"top_k": {"agreement": 0.85}}])
def test_other_metrics_drive_the_search(project, limit):
    keys = {"data": save_samples(project, 32, count=256), "verify": {"tolerance": 5} | limit}
    export = Export.of(project, chain(4, fragile=(3,), offset=40), precision="int8", **keys)
    assert fallbacks(export, "int8") == {"layer3"}


@pytest.mark.parametrize("budget", [1, 6, 40])
def test_the_cost_is_bounded(project, budget):
    keys = {"data": "random", "verify": {"max_trials": budget}}
    export = Export.of(project, chain(20, fragile=(3,), offset=30), precision="int8", **keys)
    assert export.report["trials"] <= budget
    assert "layer3" in fallbacks(export, "int8")
    assert (
        fallbacks(export, "int8") == {"layer3"} if budget == 40 else "max_trials" in export.warnings
    )


def test_a_search_that_runs_out_of_time_still_meets_the_limits(project):
    keys = {"precision": "int8", "data": "random", "verify": {"max_seconds": 1e-6}}
    export = Export.of(project, chain(fragile=(3,), offset=30), **keys)
    assert export.report["trials"] == 0 and "layer3" in fallbacks(export, "int8")
    assert "`verify.max_seconds`" in export.warnings


def test_what_cannot_be_built_is_refused_before_any_search(project):
    proto = chain(fragile=(2,), offset=1000)
    proto.graph.node.add(op_type="Det", input=["square"], output=["determinant"], name="det")
    proto.graph.input.append(onnx.helper.make_tensor_value_info("square", 1, [9, 9]))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("determinant", 1, []))
    recipe = project.onnx_recipe(proto, precision="fp16", profiles=BATCHES)
    steps = []
    with (
        progress.listening(lambda activity, *_: steps.append(activity)),
        pytest.raises(trtbuild.ModelError, match="Det `det`"),
    ):
        trtbuild.build(project.folder / recipe, project.folder / "build")
    assert "checking the precision stage" in steps and not any("search" in each for each in steps)


def test_with_no_trials_a_miss_fails_and_names_the_layer(project):
    keys = {"precision": "int8", "data": "random", "verify": {"max_trials": 0}, "profiles": BATCHES}
    error = project.error("export", project.onnx_recipe(chain(fragile=(2,)), **keys), exits=1)
    assert "the precision stage is wrong" in error
    assert "`down2`" in error


def test_limits_that_fp32_misses_fail_with_the_most_sensitive_layers(project):
    project.write(
        "never.py", "def met(actual, expected):\n    return 1 + abs(actual - expected).max()"
    )
    keys = {"precision": "int8", "data": "random", "verify": {"metric": "never.py:met"}}
    recipe = project.onnx_recipe(chain(3, fragile=(1,)), profiles=BATCHES, **keys)
    error = project.error("export", recipe, exits=1)
    assert "the most sensitive layers are MatMul `layer1`" in error


def test_a_faulty_later_pass_is_not_hidden_by_a_fallback(project, monkeypatch):
    def break_half_precision(graph, context):
        for node in graph.nodes:
            if node.op == "Relu" and node.outputs[0].dtype == "float16":
                node.op = "Abs"

    faulty = Pass("faulty", break_half_precision, after_precision=True)
    monkeypatch.setattr(registry, "PASSES", (*registry.PASSES, faulty))
    error = project.error("export", project.onnx_recipe(precision="fp16"), exits=1)
    assert "`hidden`" in error
    assert "passes.skip" in error
