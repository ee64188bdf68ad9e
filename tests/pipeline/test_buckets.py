"""`builder.buckets`: a call is padded only where that was seen to change nothing."""

import numpy as np
import pytest

import trtbuild
from support import graphs
from support.project import statuses
from trtbuild.accuracy.cpu.session import Session
from trtbuild.engine.runtime.bucket_picker import BucketPicker
from trtbuild.graph.io import files
from trtbuild.records.manifest import Manifest

PROFILES = [{"batch": [1, 4, 8], "length": [2, 8, 32]}]
BUCKETS = {"batch": [2, 8], "length": [8, 32]}
POOLINGS = {
    "none": "y = Tanh(x)",
    "masked": """m = Cast<to=1>(attention_mask) w = Unsqueeze(m, two) kept = Mul(x, w)
                 total = ReduceSum(kept, one) y = Add(x, total)""",
    "finite fill": """m = Cast<to=9>(attention_mask) w = Unsqueeze(m, two) s = Where(w, x, low)
                      p = Softmax<axis=1>(s) px = Mul(p, x) t = ReduceSum(px, one) y = Add(x, t)""",
    "window": """m = Cast<to=1>(attention_mask) by = Unsqueeze(m, one)
                 near = MaxPool<kernel_shape=[9], pads=[8, 0]>(by) far = Sub(unit, near)
                 flag = Transpose<perm=[0,2,1]>(far) mean = ReduceMean(x, one)
                 leak = Mul(flag, mean) y = Add(x, leak)""",
    "mean": "mean = ReduceMean(x, one) y = Sub(x, mean)",
    "sum": "total = ReduceSum(x, one) y = Sub(x, total)",
    "maximum": "size = Abs(x) top = ReduceMax(size, one) y = Sub(x, top)",
    "over the batch": "mean = ReduceMean(x, zero) y = Sub(x, mean)",
    "reversed": "y = CumSum<reverse=1>(x, axis)",
    "causal": "y = CumSum(x, axis)",
    "doubled": "y = Concat<axis=1>(x, x)",
}


def recipe(project, pooling, buckets=BUCKETS):
    text = f"""(float[batch, length, 4] x, int32[batch, length] attention_mask)
               => (float[batch, ?, 4] y) {{ {POOLINGS[pooling]} }}"""
    axes = {name: graphs.ints(axis) for axis, name in enumerate(["zero", "one", "two"])}
    proto = graphs.model(text, axis=np.array(1), low=np.float32(-1e9), unit=np.float32(1), **axes)
    return project.onnx_recipe(proto, profiles=PROFILES, builder={"buckets": buckets})


@pytest.mark.parametrize(
    ("pooling", "refused"),
    [
        *((pooling, []) for pooling in ("none", "masked", "causal", "finite fill")),
        *((pooling, ["length"]) for pooling in ("mean", "sum", "maximum", "reversed", "doubled")),
        ("window", ["length"]),
        ("over the batch", ["batch"]),
    ],
)
def test_pads_only_where_the_result_stays(project, pooling, refused):
    manifest = project.result("build", recipe(project, pooling))
    padded = [name for name in BUCKETS if name not in refused]
    assert list(manifest["padding"]["refused"]) == refused
    assert manifest["padding"]["dimensions"] == padded
    assert [axis for axis in manifest["padding"]["output_axes"]["y"] if axis] == padded
    assert list(manifest["profiles"][-1]["pads_from"]) == padded
    assert manifest["padding"]["needs_first_token"] == ["length"] * (pooling == "finite fill")
    assert not manifest["left_out"]


def test_a_finite_fill_is_padded_only_while_every_first_token_is_visible(project):
    project.run("build", recipe(project, "finite fill"))
    picker = BucketPicker.of(Manifest.read(project.folder / "build" / "net.json"))

    def is_padded(*rows):
        mask = np.array(rows)
        fit = picker.fit({"x": (*mask.shape, 4), "attention_mask": mask.shape})
        return bool(fit.shapes) and fit.suits({"attention_mask": mask})

    assert is_padded([1, 1, 1], [1, 0, 0])
    assert not is_padded([1, 1, 1], [0, 0, 0])
    assert not is_padded([1, 1, 1], [0, 1, 1])
    assert is_padded([0] * 8)  # Only the batch grows.


def test_the_summary_gives_the_reason_and_the_cost(project):
    summary = project.run("build", recipe(project, "mean")).stdout
    assert "`length` is never padded, since padded from" in summary
    assert "batch=8, length=32 (bucket, padded from batch=3)" in summary
    assert "without them, a plan of" in summary


def test_buckets_follow_the_released_profiles_and_repeat_none(project):
    manifest = project.result(
        "build", project.onnx_recipe(builder={"buckets": {"batch": [8, 4, 1]}})
    )
    found = [
        (p["dimensions"]["batch"]["max"], p["bucket"], p["pads_from"]) for p in manifest["profiles"]
    ]
    assert found == [
        (8, None, None),
        (4, None, {"batch": 2}),
        (1, "listed", {"batch": 1}),
        (8, "listed", {"batch": 5}),
    ]


@pytest.mark.no_gpu
def test_auto_marks_its_rungs_and_prints_them(project):
    path = project.onnx_recipe(builder={"buckets": "AUTO"})
    assert 'buckets: {"batch": [1, 2, 3, 4, 6, 8]}' in project.run("build", path).stdout
    assert [p["bucket"] for p in project.result("build", path)["profiles"][2:]] == ["auto"] * 5


def test_off_as_yaml_reads_it(project):
    path = project.onnx_recipe()
    path.write_text(path.read_text() + "builder:\n  buckets: off\n")
    assert project.result("build", path)["padding"] is None


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"bach": [1]}, "did you mean `batch`"),
        ({"batch": [1, 9]}, "no profile holds the bucket batch=9"),
        ({"batch": list(range(1, 70))}, "the limit is 64"),
        ({"batch": [0]}, "batch"),
        ([1, 2], "sizes by dimension"),
    ],
)
def test_a_ladder_that_cannot_be(project, buckets, message):
    path = project.onnx_recipe(builder={"buckets": buckets})
    for options in (["--check"], []):
        error = project.error("build", path, *options, exits=2)
        assert message in error and "net.yaml:" in error


@pytest.mark.gpu
@pytest.mark.parametrize("pooling", ["masked", "finite fill", "mean"])
def test_engine_pads_a_call_and_cuts_its_result(project, pooling):
    import torch

    manifest = project.result("build", recipe(project, pooling))
    ran_in = {case["plan_profile"] for case in manifest["accuracy"][-1]["cases"]}
    assert ran_in == set(range(len(manifest["profiles"])))
    assert statuses(project.result("verify", "build/net.json"))["engine"] == "passed"
    engine, source = (
        trtbuild.Engine("build/net.plan"),
        Session(files.load(project.folder / "net.onnx")),
    )
    for shape in [(8, 32), (3, 9), (1, 2), (3, 8), (3, 9), (7, 31), (3, 9)]:
        inputs = {"x": graphs.normal(*shape, 4), "attention_mask": np.ones(shape, np.int32)}
        inputs["attention_mask"][0] = shape != (7, 31)
        on_gpu = {name: torch.tensor(values).cuda() for name, values in inputs.items()}
        for result in (engine(inputs)["y"], engine(on_gpu)["y"].cpu()):
            np.testing.assert_allclose(result, source(inputs)["y"], atol=1e-4)
    assert (engine._caller.latest_profile > 0) == (pooling != "mean")


@pytest.mark.gpu
def test_auto_times_its_rungs(project):
    path = project.onnx_recipe(profiles=[{"batch": [1, 2, 3]}], builder={"buckets": "auto"})
    assert "chosen by timing" in project.run("build", path).stdout
    traffic = project.result("bench", path, "--calls", 200)["traffic"]
    assert (traffic["calls"], traffic["shapes"]) == (200, 3)
    assert 0 < traffic["median_ms"] <= traffic["p99_ms"] <= traffic["slowest_ms"]
