import json
import subprocess
import sys
from pathlib import Path

import pytest

TORCH = {"model": {"torch": "net.py:Net"}, "inputs": {"x": {"shape": ["batch", 3]}}}


def test_a_check_runs_no_code_and_writes_nothing(project):
    project.write("net.py", "open('ran', 'w')")
    project.recipe(**TORCH, profiles=[{"batch": 1}], matrix={"target": ["rtx", "tensorrt"]})
    said = project.run("build", "net.yaml", "--check").stdout
    assert said == "net-rtx: valid\nnet-tensorrt: valid\n2 recipes: 2 valid\n"
    assert {path.name for path in project.folder.iterdir()} == {"net.py", "net.yaml"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data": "absent.npz"}, "`data` names"),
        ({"passes": {"extra": ["absent.py:fuse"]}}, "`passes.extra[0]` names"),
        ({"passes": {"skip": ["simplfy"]}}, "did you mean `simplify`"),
        ({"profiles": [{"bach": 1}]}, "did you mean `batch`"),
        ({"profiles": []}, "needs a profile"),
        ({"inputs": {"x": {"shape": ["batch", 31]}}}, "fixes axis 1"),
        ({"target": "rtx", "builder": {"timing_cache": "new"}}, "no `builder.timing_cache`"),
    ],
)
def test_a_check_finds_what_a_build_would(project, keys, words):
    error = project.error("build", project.onnx_recipe(**keys).name, "--check", exits=2)
    assert words in error and error.startswith("error: net.yaml")


def test_a_node_name_that_starts_with_a_slash_is_not_a_path(project):
    passes = {"only": {"subpixels": ["/up/ConvTranspose"]}}
    project.run("build", project.onnx_recipe(passes=passes), "--check")
    project.run("export", "net.yaml")
    manifest = json.loads(Path("build/net.json").read_text())
    assert manifest["recipe"]["passes"]["only"] == passes["only"]


def test_a_torch_recipes_profiles_are_checked(project):
    project.write("net.py", "")
    assert "needs a profile" in project.error("build", project.recipe(**TORCH), "--check", exits=2)


def test_init_check_and_inspect_need_no_extra(project):
    project.onnx_recipe(passes={"skip": ["simplify"]})
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "tensorrt_rtx", "cuda", "polygraphy"]))
        from trtbuild.cli import main
        for line in ("init net.onnx -o -", "inspect", "inspect net.onnx", "build net.yaml --check"):
            main(line.split(), standalone_mode=False)
        """
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "`tensorrt_rtx`, which is not installed" in said and said.endswith("net: valid\n")
