"""`trtbuild record` writes recipes and samples for the modules of an unchanged program."""

import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from support.programs import LOOP, write


def recipe(name="Net"):
    return yaml.safe_load(Path(f"recipes/{name}.yaml").read_text(encoding="utf-8-sig"))


def recipes():
    return sorted(each.stem for each in Path("recipes").glob("*.yaml"))


def test_recording_again_widens_a_recipe_until_it_is_edited(project):
    write(project, LOOP)
    said = project.run("record", "--", "python", "program.py", 2, 4, 4).stdout
    assert said.splitlines()[1].split() == ["Net", "100%", "3", "2", str(Path("recipes/Net.yaml"))]
    assert recipe() == {
        "model": {"program": ["../program.py", "2", "4", "4"], "module": "Net"},
        "inputs": {"x": {"shape": ["batch", 8]}},
        "profiles": [{"batch": [2, 4, 4]}],
        "data": "Net.samples",
        "precision": "fp16",
    }
    samples = list(Path("recipes/Net.samples").iterdir())
    assert len(samples) == 3
    assert sys.platform == "win32" or {stat.S_IMODE(f.stat().st_mode) for f in samples} == {0o600}

    path = Path("recipes/Net.yaml")  # Git on Windows converts it, which is no edit.
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    project.run("record", "program.py", 9)
    assert recipe()["profiles"] == [{"batch": [2, 9, 9]}]
    assert {len(np.load(f)["x"]) for f in Path("recipes/Net.samples").iterdir()} == {2, 4, 9}

    path.write_text(edited := path.read_text().replace("precision: fp16", "precision: bf16"))
    said = project.run("record", "program.py", 12).stdout
    assert (recipes(), path.read_text()) == (["Net"], edited)
    assert "add `- {batch: [2, 9, 12]}`" in said


def test_a_module_that_does_not_export_gives_way_to_its_children(project):
    write(
        project,
        """
        class Outer(Net):
            def forward(self, x):
                return self.body(x) + zlib.crc32(x.numpy().tobytes()) / 1e9
        net = Outer().eval()
        with torch.no_grad():
            for rows in [3] * 400 + [5]:
                net(torch.randn(rows, 8))
            nn.Identity()(torch.ones(1))
        """,
    )
    said = project.run("record", "program.py").stdout
    assert "program.py:" in said and "crc32" in said
    assert recipes() == ["Outer-body"] and "under 2%, and so in torch: Identity" in said
    assert recipe("Outer-body")["model"]["module"] == "Outer.body"
    assert recipe("Outer-body")["profiles"] == [{"batch": [3, 3, 5]}]
    assert next(line for line in said.splitlines() if "Outer.body" in line).split()[2] == "401"


def test_arguments_are_copied_before_a_call_that_changes_them(project):
    write(
        project,
        """
        class Outer(Net):
            def forward(self, batch):
                batch["y"] = self.body(batch["x"].clone())
                batch["x"].zero_()
                return batch
        with torch.no_grad():
            Outer().eval()({"x": torch.ones(2, 8)})
        """,
    )
    assert "changes its argument" in project.run("record", "program.py").stdout
    (sample,) = Path("recipes/Outer-body.samples").iterdir()
    assert np.load(sample)["input"].all()


def test_each_constant_gets_a_recipe_until_a_number_varies_too_much(project):
    write(
        project,
        """
        one, two = Net().eval(), Net().eval()
        with torch.no_grad():
            for step in range(200):
                one(torch.randn(2, 8), gain=(0.5, 1.0)[step % 2])
                two(torch.randn(2, 8), 1 + step / 100)
        """,
    )
    project.run("record", "program.py")
    assert recipes() == ["Net", "Net-2", "Net_2"]
    assert recipe("Net")["inputs"]["gain"] == {"value": 0.5}
    assert "gain" not in recipe("Net_2")["inputs"]
    assert recipe("Net-2")["model"]["module"] == "Net#2"
    assert recipe("Net-2")["inputs"]["gain"] == {"shape": []}
    gains = [np.load(file)["gain"] for file in Path("recipes/Net-2.samples").iterdir()]
    assert len(gains) < 24 and max(gains) == np.float32(2.99)


def test_a_model_that_takes_only_some_sizes_gets_a_step(project):
    write(
        project,
        """
        class Patches(nn.Module):
            def forward(self, x):
                return x.view(len(x), -1, 16).sum(-1)
        patches = Patches().eval()
        for length in (32, 48, 96):
            patches(torch.randn(1, length))
        """,
    )
    project.run("record", "program.py")
    assert recipe("Patches")["profiles"][0]["length"]["step"] == 16


def test_a_module_that_is_trained_stays_in_torch(project):
    write(project, "net = Net()\nnet(torch.ones(2, 8)).sum().backward()")
    result = project.run("record", "program.py", exits=3)
    assert "backpropagated" in result.stdout
    assert not Path("recipes").exists()


def test_a_secret_in_the_command_line_is_not_written(project):
    write(project, "Net().eval()(torch.ones(2, 8))")
    said = project.run("record", "program.py", "--api-key", "sesame123", "token=opensesame").output
    assert "sesame" not in said + Path("recipes/Net.yaml").read_text()
    assert "--set model.program[2]=" in project.error("export", "recipes/Net.yaml", exits=2)
    secrets = ("--set", "model.program[2]=sesame123", "--set", "model.program[3]=token=opensesame")
    said = project.run("export", "recipes/Net.yaml", "--json", *secrets).output
    assert "sesame" not in said + Path("build/Net.json").read_text()


@pytest.mark.parametrize(
    ("body", "words", "code", "said"),
    [
        ("print('own'); sys.exit(7)", [], 7, "failed with exit code 7"),
        ("print('own'); sys.exit('no input')", [], 1, "no input"),
        ("print('own')", [], 2, "calls no torch module"),
        ("print('own'); Net()(torch.ones(8))", ["--module", "Nett"], 2, "did you mean `Net`"),
    ],
)
def test_a_program_that_goes_wrong_keeps_its_output_and_exit_code(project, body, words, code, said):
    write(project, body)
    result = project.run("record", *words, "program.py", exits=code)
    assert result.stdout == "own\n"
    assert said in result.stderr
    assert not Path("recipes").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["absent.py"], "there is no script"),
        (["-m", "absent"], "no module `absent`"),
        (["job.sh"], "not a Python program"),
        (["python", "-O", "job.py"], "`-O` is not supported"),
    ],
)
def test_what_is_no_python_program_is_refused(project, words, said):
    project.write("job.sh", "#!/bin/sh\npython job.py --all $1")
    assert said in project.run("record", "--", *words, exits=2).stderr
    assert torch.nn.Module.__call__.__module__.startswith("torch.")
