"""One message, the right exit code, no traceback, and the earlier outputs as they were."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import graphs
from trtbuild.pipeline import context
from trtbuild.records.manifest import Gpu

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
DAMAGE = {
    "empty": (lambda _: b"", "it is empty"),
    "pointer": (lambda _: POINTER, "git lfs pull"),
    "cut": (lambda content: content[: len(content) // 2], ""),
}
PROFILES = [{"batch": [1, 4, 8]}]


def outputs():
    return {path.name: path.read_bytes() for path in Path("build").iterdir()}


@pytest.fixture
def earlier(project):
    """The outputs of an export from a model with external weights, and samples."""
    np.savez("samples.npz", x=graphs.normal(8, 64))
    recipe = project.onnx_recipe(graphs.dense(64), profiles=PROFILES, data="samples.npz")
    onnx.save(graphs.dense(64), "net.onnx", save_as_external_data=True, location="weights.bin")
    project.run("export", recipe)
    return outputs()


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("name", ["net.onnx", "weights.bin", "samples.npz"])
def test_a_damaged_file(project, earlier, name, kind):
    damage, advice = DAMAGE[kind]
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    error = project.error("export", "net.yaml", exits=2)
    assert name in error
    assert advice in error
    assert outputs() == earlier


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_a_damaged_checkpoint(project, name, kind):
    import safetensors.torch
    import torch

    save = torch.save if name.endswith(".pt") else safetensors.torch.save_file
    save(torch.nn.Linear(4, 4).state_dict(), name)
    damage, advice = DAMAGE[kind]
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    args = {"in_features": 4, "out_features": 4}
    model = {"torch": "torch.nn:Linear", "args": args, "weights": name}
    recipe = project.recipe(model=model, inputs={"input": {"shape": [1, 4]}})
    error = project.error("export", recipe, exits=2)
    assert f"{name} is not a checkpoint" in error
    assert advice in error


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_outside_the_models_folder_are_not_read(project, earlier, way):
    outside = Path("weights.bin").rename(project.folder.parent / "weights.bin")
    model = onnx.load("net.onnx", load_external_data=False)
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "weights.bin"}[way]
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    Path("net.onnx").write_bytes(model.SerializeToString())
    if way == "link":
        Path("weights.bin").symlink_to(outside)
    assert "outside its folder" in project.error("export", "net.yaml", "--force", exits=2)
    assert outputs() == earlier


def test_nan_in_a_sample(project, earlier):
    np.savez("samples.npz", x=np.full((8, 64), np.nan, np.float32))
    assert "samples.npz: `x` holds NaN" in project.error("export", "net.yaml", exits=2)
    assert outputs() == earlier


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "name": "ne', b"[]", b"\xff\x00"])
def test_a_damaged_manifest_is_refused_and_then_written_anew(project, earlier, content):
    Path("build/net.json").write_bytes(content)
    assert "net.json" in project.error("verify", "build/net.json", exits=2)
    project.run("export", "net.yaml")
    assert outputs() == earlier


def test_a_manifest_from_a_later_release(project, earlier):
    Path("build/net.json").write_text(json.dumps(json.loads(earlier["net.json"]) | {"format": 2}))
    assert "newer trtbuild" in project.error("verify", "build/net.json", exits=2)


def test_a_max_that_this_gpu_cannot_hold(project, monkeypatch):
    small = Gpu(name="A small GPU", compute_capability="8.9", memory=4 << 30, driver="")
    monkeypatch.setattr(context, "find_gpu", lambda _: small)
    recipe = project.onnx_recipe(profiles=[{"batch": [1, 4, 1 << 26]}])
    assert "8.0 GiB, and A small GPU has 4 GiB" in project.error("build", recipe, exits=4)


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)
)
AXES = ", ".join(f"key{n}: [1, 2]" for n in range(40))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("profiles: [{batch: [1, 4, 2000000000]}]", "238.4 GiB, and the limit is 128 GiB"),
        ("profiles: [{batch: [1, 100000000, 100000000]}]", "lower the opt of profile 0"),
        (ALIASES, "at most 100000 values"),
        (f"matrix: {{{AXES}}}", "the limit is 1024"),
        ("#" * (1 << 21), "larger than 1 MiB"),
    ],
    ids=["max", "opt", "aliases", "matrix", "size"],
)
def test_past_a_limit_the_refusal_needs_little_memory(project, text, message):
    project.onnx_recipe()
    project.write("net.yaml", f"model: {{onnx: net.onnx}}\n{text}")
    capped = (
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2);"
        "from trtbuild.cli import main; main()"
    )
    command = [sys.executable, "-c", capped, "export", "net.yaml", "-q"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False)
    assert message in ended.stderr


@pytest.mark.parametrize("option", [[], ["net.yaml", "--out"], ["net.yaml", "--junit"]])
def test_a_link_to_itself_is_named(project, option):
    (project.folder / "loop").symlink_to("loop")
    assert "cannot use loop" in project.error("build", *option, "loop", exits=2)
