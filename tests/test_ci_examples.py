"""The commands in the shipped CI files, run as their runners would run them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import yaml

from support import graphs
from support.project import REPOSITORY
from trtbuild.engine.gpu import find_gpu

EXAMPLES = REPOSITORY / "configs" / "ci"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the examples are for bash")


def run(commands, **environment):
    own = [each for each in commands if "trtbuild " in each and not each.startswith("pip ")]
    script = "\n".join(['trtbuild() { "$PYTHON" -m trtbuild "$@"; }', *own])
    environment |= {"PYTHON": sys.executable, "GITHUB_STEP_SUMMARY": "summary"}
    return subprocess.run(["bash", "-ec", script], env=os.environ | environment).returncode


@pytest.fixture
def checkout(project):
    project.onnx_recipe()
    project.recipe("recipes/net", extends="../net.yaml", matrix={"precision": ["fp16"]})


def verify_elsewhere(commands, **environment):
    for path in Path().iterdir():
        if path.name != "build":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert run(commands, **environment) == (0 if find_gpu() else 4)
    assert ('errors="0"' if find_gpu() else "needs an NVIDIA GPU") in Path(
        "checks/junit.xml"
    ).read_text(encoding="utf-8")


def test_github(checkout):
    jobs = yaml.safe_load((EXAMPLES / "github.yml").read_bytes())["jobs"]
    commands = {name: [step.get("run", "") for step in job["steps"]] for name, job in jobs.items()}
    assert run(commands["list"], GITHUB_OUTPUT="output") == 0
    (entry,) = json.loads(Path("output").read_text().removeprefix("recipes="))
    names = {"RECIPE": entry["recipe"], "NAME": entry["name"]}
    assert run(commands["build"], **names) == 0
    assert "`net-fp16`" in Path("summary").read_text(encoding="utf-8")
    shutil.copytree(".", "base", ignore=shutil.ignore_patterns("base", "build"))
    onnx.save(graphs.dense(seed=1), "base/net.onnx")
    assert run(commands["build"][-2:], **names) == 1
    assert run(commands["build"][-2:], **names, DRIFT="yes") == 0
    assert "Results: accepted" in Path("summary").read_text(encoding="utf-8")
    verify_elsewhere(commands["verify"], NAME=entry["name"])


def test_gitlab(checkout):
    jobs = yaml.safe_load((EXAMPLES / "gitlab.yml").read_bytes())
    (pattern,) = jobs["build"]["parallel"]["matrix"][0]["RECIPES"]
    assert run(jobs["build"]["script"], RECIPES=pattern, CI_NODE_INDEX="1") == 0
    assert Path(jobs["build"]["artifacts"]["reports"]["junit"]).is_file()
    verify_elsewhere(jobs["verify"]["script"])


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    subprocess.run(["actionlint", EXAMPLES / "github.yml"], check=True)
