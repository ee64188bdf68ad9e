import json

import pytest

from trtbuild.commands import selftest_models
from trtbuild.records.manifest import Gpu


@pytest.mark.no_gpu
def test_every_model_builds_and_none_is_called_passed(project):
    lines = project.run("selftest").stdout.splitlines()
    assert any("tensorrt_rtx" in line for line in lines)
    rows = [line.split(" | ") for line in lines if line.startswith("| ")][1:]
    assert [row[2] for row in rows] == ["built, not run"] * 12


def test_a_failure_is_a_row_and_sets_the_exit_code(project, monkeypatch):
    unknown = selftest_models._TestModel(
        "(float[n] x) => (float[n] y) { y = NoSuchOp(x) }", {"n": [1, 2, 3]}
    )
    tests = {"unknown": (unknown, ["fp32"]), "lookup": selftest_models.TESTS["lookup"]}
    monkeypatch.setattr(selftest_models, "TESTS", tests)
    failed, following = json.loads(project.run("selftest", "--json", exits=3).stdout)["tests"]
    assert failed["status"] == "failed" and "NoSuchOp" in failed["note"]
    assert following["status"] != "failed"


def test_a_target_that_is_not_installed(project):
    assert "pip install" in project.run("selftest", "--target", "tensorrt", exits=4).stderr


def test_a_precision_that_the_gpu_lacks_is_skipped(project, monkeypatch):
    orin = Gpu(name="Orin", compute_capability="8.7", memory=1 << 33, driver="CUDA 12.6")
    monkeypatch.setattr(selftest_models, "find_gpu", lambda index: orin)
    tests = {"dense": (selftest_models.TESTS["dense"][0], ["bf16", "fp8"])}
    monkeypatch.setattr(selftest_models, "TESTS", tests)
    bf16, fp8 = json.loads(project.run("selftest", "--json").stdout)["tests"]
    assert bf16["status"] != "skipped" == fp8["status"]
    assert "needs compute capability 8.9" in fp8["note"]
