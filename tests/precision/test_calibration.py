import json
import struct

import numpy as np
import pytest

from support import graphs
from support.graphs import normal
from support.precisions import BATCHES, Export, residual_block, save_samples
from trtbuild.precision.calibrate import probes
from trtbuild.precision.calibrate.clipping import Histogram
from trtbuild.recipe.schema.accuracy import Calibration

HEAVY = np.random.default_rng(0).laplace(size=400_000).astype(np.float32)


def clip(values, precision="int8", **options):
    histogram = Histogram()
    for part in np.array_split(values, 4):
        histogram.add(part)
    return histogram.clip(float(np.abs(values).max()), precision, Calibration(**options))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_max_and_percentile(scale):
    values = HEAVY * np.float32(scale)
    assert clip(values, method="max") == np.abs(values).max()
    exact = np.percentile(np.abs(values), 99.9)
    assert clip(values, method="percentile", percentile=99.9) == pytest.approx(exact, rel=0.01)


def test_mse_finds_the_least_squared_error():
    def error(end):
        return np.mean((np.clip(np.rint(HEAVY / end * 127), -127, 127) * end / 127 - HEAVY) ** 2)

    assert error(clip(HEAVY, method="mse")) < 1.02 * min(map(error, np.linspace(4, 14, 41)))


def test_entropy_cuts_off_an_outlier_and_nothing_of_an_even_spread():
    assert 5 < clip(np.append(HEAVY, np.float32(100)), method="entropy") < 16
    assert clip(np.linspace(-1, 1, 99_999, dtype=np.float32), method="entropy") > 0.98


@pytest.mark.parametrize("method", ["max", "percentile", "entropy", "mse"])
def test_degenerate_tensors(method):
    assert clip(np.zeros(8, np.float32), method=method) == 0
    assert clip(np.full(999_999, 3, np.float32), method=method) == pytest.approx(3, rel=0.02)
    assert clip(np.float32([0] * 999_999 + [5]), method=method) == pytest.approx(5, rel=0.02)


def saved_ranges(project):
    return json.loads((project.folder / "build" / "net.ranges").read_text())


@pytest.mark.parametrize("method", ["MAX", "percentile", "entropy", "mse"])
def test_each_method_builds(project, method):
    keys = {"data": save_samples(project, 3, 8, 8), "calibration": {"method": method}}
    export = Export.of(project, residual_block(), precision="int8", **keys)
    assert export.report["calibration"]["method"] == method.lower()
    assert export.report["compute_share"]["int8"] > 0.7


def test_the_profile_sets_the_shapes_of_the_measuring(project):
    text = """(float[batch, length, 16] x) => (float[batch, 16] y) {
        total = ReduceSum<keepdims = 0>(x, axes)
        y = MatMul(total, w)
    }"""
    np.save(project.folder / "ones.npy", np.ones((16, 3, 16), np.float32))
    proto = graphs.model(text, axes=[1], w=normal(16, 16))
    keys = {
        "precision": "int8",
        "data": "ones.npy",
        "profiles": [{"batch": [1, 2, 4], "length": [1, 2, 9]}],
    }
    own = Export.of(project, proto, **keys)
    assert (saved_ranges(project)["largest"]["total"], own.report["calibration"]["runs"]) == (3, 12)
    fixed = Export.of(project, proto, calibration={"profile": {"batch": 4, "length": 9}}, **keys)
    assert (saved_ranges(project)["largest"]["total"], fixed.report["calibration"]["runs"]) == (
        9,
        3,
    )
    assert fixed.manifest["profiles"] == own.manifest["profiles"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"calibration": {"profile": {"batch": 64}}}, "(batch=64) lies in no optimization profile"),
        ({"calibration": {"profile": {"bacth": 2}}}, "did you mean `batch`"),
        ({"calibration": {"profile": {"batch": 2}}, "profiles": []}, "needs a profile"),
        ({"calibration": {"method": "entrophy"}}, "did you mean `entropy`"),
        ({"calibration": {"data": "absent"}}, "no file or folder"),
        ({"calibration": {"cache": "absent"}}, "cannot read"),
        ({"data": None}, "int8 needs samples"),
    ],
)
def test_refusals(project, keys, words):
    recipe = project.onnx_recipe(**{"precision": "int8", "data": "random"} | keys)
    assert words in project.error("export", recipe, exits=2)


def test_samples_that_judge_set_no_scale_and_yet_must_fit_16_bits(project):
    x = np.ones((8, 32), np.float32)
    x[3::4] = 1.01
    np.save(project.folder / "x.npy", x)
    np.save(project.folder / "other.npy", x * 2)
    keys = {"precision": "int8", "data": "x.npy"}
    Export.of(project, graphs.dense(), **keys, calibration={"method": "max"})
    assert [saved_ranges(project)[table]["x"] for table in ("clip", "largest")] == [1, 1.01]
    Export.of(project, graphs.dense(), **keys, calibration={"method": "max", "data": "other.npy"})
    assert saved_ranges(project)["clip"]["x"] == 2.02


def test_too_few_samples_to_keep_any_apart(project):
    data = save_samples(project, 32, count=3)
    export = Export.of(project, graphs.dense(), precision="int8", calibration={"data": data})
    assert "the same ones calibrate and verify" in export.warnings


def test_a_new_keep_reuses_the_ranges_and_new_samples_do_not(project, monkeypatch):
    calls, measure = [], probes.measure
    monkeypatch.setattr(probes, "measure", lambda *given: calls.append(1) or measure(*given))
    keys = {
        "precision": "int8",
        "calibration": {"data": "other.npy"},
        "data": save_samples(project, 32),
    }
    save_samples(project, 32, name="other.npy")
    Export.of(project, graphs.dense(), **keys)
    Export.of(project, graphs.dense(), keep={"first": "fp16"}, verify={"tolerance": 0.1}, **keys)
    assert len(calls) == 1
    before = saved_ranges(project)
    save_samples(project, 32, name="other.npy", scale=2)
    Export.of(project, graphs.dense(), **keys)
    assert saved_ranges(project)["largest"]["x"] == pytest.approx(2 * before["largest"]["x"], 1e-3)


def test_saved_ranges_give_the_same_graph(project):
    proto = residual_block(np.geomspace(0.1, 10, 16))
    keys = {"data": save_samples(project, 3, 8, 8), "calibration": {"rounding": "nearest"}}
    first = Export.of(project, proto, precision="int8", **keys)
    (project.folder / "build" / "net.ranges").rename(project.folder / "kept.ranges")
    again = Export.of(project, proto, precision="int8", calibration={"cache": "kept.ranges"})
    assert again.manifest["files"]["onnx"] == first.manifest["files"]["onnx"]
    assert (again.report["calibration"]["runs"], again.report["calibration"]["imported"]) == (0, 4)
    assert "rounded to its nearest code" in again.warnings


def tensorrt_cache(
    project, scales, header="TRT-8601-EntropyCalibration2", end="\n", encoding="utf-8"
):
    lines = [header, *(f"{name}: {struct.pack('>f', s).hex()}" for name, s in scales.items()), ""]
    (project.folder / "old.cache").write_bytes(end.join(lines).encode(encoding))
    return {"precision": "int8", "calibration": {"cache": "old.cache"}}


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"header": "TRT-100300-MinMaxCalibration ", "end": "\r\n", "encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
    ],
)
def test_scales_are_imported_from_a_tensorrt_cache(project, style):
    scales = {"x": 2**-5, "hidden": 2**-4, "(Unnamed Layer* 4) [Shuffle]_output: 0": 1}
    export = Export.of(project, graphs.dense(), **tensorrt_cache(project, scales, **style))
    found = [node.inputs[1].values for node in export.graph.nodes if node.op == "QuantizeLinear"]
    assert found == [2**-5, 2**-4]
    assert "2 of 2 tensors (100%)" in project.run("export", "net.yaml").stdout


@pytest.mark.parametrize(
    ("data", "second", "words"),
    [(None, "fp16", "are not quantized"), ("random", "int8", "were measured")],
)
def test_a_cache_that_covers_half(project, data, second, words):
    keys = tensorrt_cache(project, {"x": 2**-5, "hidden": np.inf})
    export = Export.of(project, graphs.dense(), data=data, **keys)
    assert export.layers == {"first": "int8", "second": second}
    assert f"covers 1 of the 2 tensors to quantize; the others {words}" in export.warnings


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("TRT-8601-EntropyCalibration2\nimages: 3c010204", "a range for none of the 2 tensors"),
        ("TRT-8601-EntropyCalibration2\nx: 0.5", "old.cache:2"),
        ("", "neither a file of ranges nor"),
        ('{"format": 1, "clip": {"x": -1}}', "clip: x"),
        ('{"format": 1, "clip": {"x": 1}, "smoothing": {"x": [1, 2]}}', "32 channels, not 2"),
    ],
)
def test_a_wrong_cache_is_refused(project, content, words):
    project.write("old.cache", content)
    recipe = project.onnx_recipe(
        precision="int8", calibration={"cache": "old.cache"}, profiles=BATCHES
    )
    assert words in project.error("export", recipe, exits=2)
