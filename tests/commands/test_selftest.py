import json

import pytest

from trtbuild.commands import selftest_models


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
