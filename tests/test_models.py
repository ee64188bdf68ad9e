"""Whole models through the command line."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import models
from support.project import REPOSITORY, statuses

# The exit code, the code on the line that is blamed, and what else the error must say.
REFUSED = {
    "squeeze_all": (3, ".squeeze())", "`batch` makes it 1"),
    "keep_above_threshold": (3, "rows[rows[:, 4] > 0.5]", "depends on the data"),
    "skip_connection": (2, "torch.cat([x, F.interpolate", "`width` a `step: 4`"),
}
BUILT = [
    name for name, case in models.CASES.items() if not ("precision" in case or name in REFUSED)
]


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", BUILT)
def test_builds(project, name):
    manifest = project.result("build", project.case_recipe(name))
    assert [statuses(manifest)[stage] for stage in ("source", "export", "passes")] == ["passed"] * 3
    assert (project.folder / "build" / f"{name}.plan").read_bytes()[1:4] == b"trt"
    declared = {input: each["shape"] for input, each in models.CASES[name]["inputs"].items()}
    assert {each["name"]: each["shape"] for each in manifest["bindings"]["inputs"]} == declared
    warnings = "\n".join(manifest["warnings"])
    assert ("the input `mood`" in warnings) == (name == "gru_cvae_unused_input")


@pytest.mark.gpu
@pytest.mark.parametrize("name", BUILT)
def test_is_right_on_the_gpu(project, name):
    assert statuses(project.result("build", project.case_recipe(name)))["engine"] == "passed"


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_at_its_line(project, name):
    exits, code, words = REFUSED[name]
    error = project.error("build", project.case_recipe(name), exits=exits)
    source = Path(models.__file__).read_text(encoding="utf-8").splitlines()
    assert any(code in source[int(line) - 1] for line in re.findall(r"models\.py:(\d+)", error))
    assert words in error
    assert not (project.folder / "build" / f"{name}.plan").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "distilgpt2 t5-encoder whisper-encoder dinov2 wav2vec2 detr embeddings reranker unet".split(),
)
def test_a_hugging_face_recipe_builds(project, name):
    if name == "detr" and not find_spec("timm"):
        pytest.skip("its backbone needs timm")
    checks = statuses(project.result("build", REPOSITORY / "configs" / f"{name}.yaml"))
    assert [checks[stage] for stage in ("export", "passes", "precision")] == ["passed"] * 3


@pytest.mark.slow
def test_mask_r_cnn_builds_with_its_masks_pasted_in_another_form(project):
    pytest.importorskip("torchvision")
    manifest = project.result("build", REPOSITORY / "configs" / "mask-rcnn.yaml")
    assert statuses(manifest)["passes"] == "passed"
    assert "output_0.masks" in [each["name"] for each in manifest["bindings"]["outputs"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm2", "t5", "whisper"])
def test_a_pretrained_decoder_chooses_the_tokens_of_torch(project, name):
    checks = statuses(project.result("build", REPOSITORY / "configs" / f"{name}.yaml"))
    assert checks["whole"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_a_pretrained_plan_is_half_the_size_in_fp16(project, name):
    recipe = REPOSITORY / "configs" / f"{name}.yaml"
    half, full = (
        project.result("build", recipe, "--set", f"precision={precision}")["files"]["plan"]["bytes"]
        for precision in ("fp16", "fp32")
    )
    assert 0.45 < half / full < 0.6
