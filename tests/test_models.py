"""Whole models through the command line."""

import pytest

from support.project import REPOSITORY, statuses

NETWORKS = [
    "gru_cvae",
    "pyramid_pooling",
    "anchor_grid",
    "train_mode_batchnorm",
    "face_detector",
    "implicit_knowledge",
]


@pytest.mark.parametrize("name", NETWORKS)
def test_builds(project, name):
    manifest = project.result("build", project.case_recipe(name))
    assert [statuses(manifest)[stage] for stage in ("source", "export", "passes")] == ["passed"] * 3
    assert (project.folder / "build" / f"{name}.plan").read_bytes()[1:4] == b"trt"


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_is_right_on_the_gpu(project, name):
    assert statuses(project.result("build", project.case_recipe(name)))["engine"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_a_pretrained_plan_is_half_the_size_in_fp16(project, name):
    recipe = REPOSITORY / "configs" / f"{name}.yaml"
    half, full = (
        project.result("build", recipe, "--set", f"precision={precision}")["files"]["plan"]["bytes"]
        for precision in ("fp16", "fp32")
    )
    assert 0.45 < half / full < 0.6
