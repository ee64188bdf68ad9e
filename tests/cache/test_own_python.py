"""A recipe's own Python runs every time, and its results decide what is reused."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

import trtbuild

MODEL = """
    import concurrent.futures, os, pathlib, numpy as np, safetensors, torch
    def native(): return safetensors.safe_open("gain.safetensors", "pt").get_tensor("k").item()
    def threaded():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return float(pool.submit(pathlib.Path("gain.txt").read_text).result())
    def appearing(): return 3.0 if os.path.exists("tuned") else 2.0
    def linked(): return np.load(pathlib.Path("latest.npy").resolve()).item()
    def variable(): return float(os.environ["GAIN"])
    AT_IMPORT = {read}()
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.number = {read}()
            self.weight = torch.nn.Parameter(torch.tensor({read}()))
        def forward(self, x):
            return {result}
"""


def set_gain(gain, monkeypatch):
    save_file({"k": np.float32([gain])}, "gain.safetensors")
    np.savetxt("gain.txt", [gain])
    np.save(f"epoch{gain}.npy", gain * 1.0)
    if gain == 3:
        Path("tuned").touch()
        Path("latest.npy").unlink()
    Path("latest.npy").symlink_to(f"epoch{gain}.npy")
    monkeypatch.setenv("GAIN", str(gain))


def answer(name="net", rows=1):
    session = onnxruntime.InferenceSession(f"build/{name}.onnx")
    return session.run(None, {"x": np.ones(rows, np.float32)})[0].ravel()[0]


@pytest.mark.parametrize(
    ("read", "result"),
    [
        ("native", "x * self.weight"),
        ("threaded", "x * self.number"),
        ("appearing", "x * AT_IMPORT"),
        ("linked", "x * self.weight"),
        ("variable", "x * variable()"),
        # No result at a small shape shows this one.
        ("variable", "x * torch.where(x.sum() + x.shape[0] > 50, variable(), 1.0)"),
    ],
)
def test_a_change_that_no_open_shows(project, monkeypatch, redone, read, result):
    project.write("model.py", MODEL.format(read=read, result=result))
    inputs = {"x": {"shape": ["n"]}}
    project.recipe(model={"torch": "model.py:Net"}, inputs=inputs, profiles={"n": [1, 4, 99]})
    for gain in (2, 3):
        set_gain(gain, monkeypatch)
        assert redone(command="export") == ["export", "graph"]
        assert redone(command="export") == []
        assert answer(rows=99) == gain


def test_the_manifest_lists_what_this_load_read(project, redone):
    project.write(
        "model.py",
        """
        import pathlib, torch
        pathlib.Path("notes.txt").read_text()
        net = torch.nn.ReLU()""",
    )
    project.recipe(model={"torch": "model.py:net"}, inputs={"input": {"shape": [1]}})
    hashes = []
    for text, stages in (("one", ["export", "graph"]), ("two", [])):
        project.write("notes.txt", text)
        assert redone(command="export") == stages
        sources = json.loads((project.folder / "build" / "net.json").read_bytes())["sources"]
        hashes.append(sources["../notes.txt"])
    assert hashes[0] != hashes[1]


@pytest.mark.parametrize(
    ("keys", "stage"),
    [
        ({"data": "own.py:samples"}, "export"),
        ({"precision": "fp16", "data": "own.py:late_samples"}, "export"),
        ({"passes": {"extra": ["own.py:rename"]}}, "graph"),
        ({"verify": {"metric": "own.py:metric"}}, "export"),
        ({"precision": "fp16", "verify": {"metric": "own.py:metric"}}, "graph"),
    ],
)
def test_generators_passes_and_metrics(project, monkeypatch, redone, keys, stage):
    project.write(
        "own.py",
        """
        import os, numpy as np
        def gain(): return float(os.environ["GAIN"])
        def samples(): yield np.full((1, 32), gain(), "f4")
        def late_samples(): return (np.full((1, 32), 1 + gain() * (i > 290), "f4") for i in range(300))
        def rename(graph): graph.nodes[0].name = f"times {gain()}"
        def metric(actual, expected): return gain() * abs(actual - expected).mean() / 100
        """,  # noqa: E501
    )
    project.onnx_recipe(builder={"tf32": False}, **keys)  # Constant rows cancel in the matmul.
    monkeypatch.setenv("GAIN", "1")
    redone(command="export")
    assert redone(command="export") == []
    monkeypatch.setenv("GAIN", "2")
    assert redone(command="export")[0] == stage


@pytest.fixture
def twins(project):
    """Two recipes that each import a `utils` of their own, and change torch for good."""
    for name, factor in (("a", 2), ("b", 3)):
        project.write(f"{name}/src/utils.py", f"FACTOR = {factor}")
        project.write(
            f"{name}/deploy/model.py",
            """
            import pathlib, sys, torch
            sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "src"))
            import utils
            class Net(torch.nn.Module):
                def forward(self, x): return x * utils.FACTOR + getattr(torch, "offset", 0)
            def meddling():
                torch.offset = getattr(torch, "offset", -1) + 1
                return Net()""",
        )
        model = {"torch": "model.py:Net"}
        project.recipe(f"{name}/deploy/{name}", model=model, inputs={"x": {"shape": [1]}})
    return ["a/deploy/a.yaml", "b/deploy/b.yaml"]


def test_each_recipe_of_a_command_has_its_own_process(project, twins):
    for name in "ab":
        recipe = project.folder / name / "deploy" / f"{name}.yaml"
        recipe.write_text(recipe.read_text().replace(":Net", ":meddling"))
    project.run("export", *twins)
    assert [answer("a"), answer("b")] == [2, 3]


def test_calls_from_python_do_not_share_local_modules(twins):
    for recipe in twins:
        trtbuild.export(recipe)
    assert [answer("a"), answer("b")] == [2, 3]


def test_a_class_of_the_callers_own_script_is_seen_to_change(project):
    project.recipe(model={"torch": "__main__:Net"}, inputs={"x": {"shape": [1]}})
    script = """
import onnxruntime, torch, trtbuild
for gain in (2, 3):
    exec(f"class Net(torch.nn.Module):\\n def forward(self, x): return x * {gain}")
    trtbuild.export("net.yaml")
    print(onnxruntime.InferenceSession("build/net.onnx").run(None, {"x": [1.0]})[0].item())
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"2.0", b"3.0"]
