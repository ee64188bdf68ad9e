"""`model.program` takes a recipe's model from the user's running program."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trtbuild
from support import built
from support.programs import write
from trtbuild.tracking.program import sharing_a_run

ROW = {"x": {"shape": [2, 8]}}


def recipe(project, module="Net", program="program.py", inputs=ROW, **more):
    return project.recipe(model={"program": program, "module": module, **more}, inputs=inputs)


def output():
    return built.emulation()({"x": np.zeros((2, 8), "f4")})["output"]


def test_the_program_runs_in_its_folder_until_the_first_call_and_its_files_are_sources(project):
    write(
        project,
        """
        import helper
        torch.set_default_dtype(torch.bfloat16)
        net = Net()
        net.shift = helper.FACTOR * float(open(sys.argv[1]).read())
        net.register_forward_hook(lambda *_: torch.zeros(2, 8))
        try:
            net(torch.ones(2, 8))
        except BaseException:
            net(torch.ones(2, 8))
        open("finished", "w")
        """,
        "app/program.py",
    )
    project.write("app/helper.py", "FACTOR = 10")
    project.write("app/my shift.txt", "10")
    path, main = list(sys.path), sys.modules["__main__"]
    project.run("export", recipe(project, program="python app/program.py 'my shift.txt'"))
    assert np.allclose(output(), 100, atol=2)
    manifest = json.loads(Path("build/net.json").read_text())
    assert manifest["recipe"]["model"]["program"] == ["../app/program.py", "my shift.txt"]
    assert set(manifest["sources"]) == {
        f"../app/{name}" for name in ("program.py", "helper.py", "my shift.txt")
    }
    assert not Path("app/finished").exists()
    assert (sys.path, sys.modules["__main__"]) == (path, main) and "helper" not in sys.modules
    assert torch.get_default_dtype() is torch.float32
    project.write("app/my shift.txt", "20")
    project.run("export", "build/net.json")
    assert np.allclose(output(), 200, atol=2)


def test_a_function_of_the_script_can_be_replaced_without_running_it_again(project):
    write(
        project,
        """
        def bend(x): return torch.tensor(x.tolist()) + 5
        class Bent(Net):
            def forward(self, x): return bend(x)
        open("runs", "a").write("*")
        Bent()(torch.ones(2, 8))
        """,
    )
    project.write("forms.py", "def bend(x): return x + 5")
    project.run("export", recipe(project, "Bent", replace={"program.bend": "forms.py:bend"}))
    assert (output() == 5).all() and Path("runs").read_text() == "*"


def test_a_module_that_changes_before_a_shared_run_ends_is_taken_from_a_run_of_its_own(project):
    write(
        project,
        """
        one, two = Net(), Net()
        one(torch.ones(2, 8))
        one.body[2].bias.data += 100
        two(torch.ones(2, 8))
        """,
        "package/__main__.py",
    )
    with sharing_a_run(["Net", "Net#2"]):
        trtbuild.export(recipe(project, program=["-m", "package"]))
    assert output().max() < 10


@pytest.mark.parametrize(
    ("body", "module", "said"),
    [
        ("sys.exit(3)", "Net", "failed with exit code 3 before it called `Net`"),
        ("pass", "Net", "calls no torch module"),
        ("Net()(torch.ones(8))", "Net#2", "never calls `Net#2`"),
        ("Net()(torch.ones(8))", "Net.bdy", "did you mean `Net.body`"),
        ("Net()(torch.ones(8))", "Sequential", "so write `Net.body`"),
        ("pass", "Net#0", "does not name a module"),
        ("pass", None, "needs a `module`"),
    ],
)
def test_a_module_that_is_not_reached_is_named(project, body, module, said):
    write(project, body)
    error = project.error("export", recipe(project, module), exits=2)
    assert said in error and "net.yaml:" in error


def test_a_programs_arguments_keep_their_spelling(project):
    text = "model: {program: [python, -u, run.py, --tag, 1.10, 007, yes], module: 'Tower #1'}"
    model = trtbuild.load_recipe(project.write("net.yaml", text)).model
    assert model.program == (str(project.folder / "run.py"), "--tag", "1.10", "007", "yes")
    assert model.module == "Tower"
