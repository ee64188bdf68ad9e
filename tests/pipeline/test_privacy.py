"""Nothing private goes where the user did not send it. Every token here is made up."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import graphs
from trtbuild.cli import main
from trtbuild.pipeline.artifacts.locations import shortened
from trtbuild.recipe import secrets
from trtbuild.records.accuracy import DetectionCounts, DetectionImage
from trtbuild.report.outcome import Outcome

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
MODEL = """
    import torch
    class Net(torch.nn.Module):
        def __init__(self, api_key=None, config=None, fail=False):
            super().__init__()
            if fail:
                raise ValueError(f"{api_key} was rejected")
        def forward(self, x):
            return x * 2
"""
NOBODY = 65534
KEY = "made-up-key-123"


def torch_recipe(project, **args):
    project.write("model.py", MODEL)
    return project.recipe(
        model={"torch": "model.py:Net", "args": args}, inputs={"x": {"shape": [2]}}
    )


def holding(text, folder):
    return [f for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


def test_a_secret_is_neither_stored_nor_printed(project, tmp_path):
    recipe = torch_recipe(project, api_key=KEY)
    said = project.run("export", recipe, "--json", "--report", "a.html", "--junit", "a.xml").output
    said += CliRunner().invoke(main, "export net.yaml -v --set model.args.fail=true").output
    assert "Traceback" in said
    assert "<hidden> was rejected" in said
    assert KEY not in said
    assert holding(KEY, tmp_path) == [recipe]
    assert "--set model.args.api_key=" in project.error("export", "build/net.json", exits=2)
    project.run("export", "build/net.json", "--set", f"model.args.api_key={KEY}")


def test_a_secret_in_an_old_manifest(project):
    project.run("build", torch_recipe(project))
    shutil.copytree("build", "old")
    old = json.loads(Path("old/net.json").read_bytes())
    old["recipe"]["model"]["args"] = {"token": "hf_OLDER", "config": "https://me:pw-123@host/a"}
    old["warnings"] = ["hf_OLDER is deprecated"]
    Path("old/net.json").write_text(json.dumps(old))
    said = project.run("compare", "old/net.json", "build/net.json", "--markdown", "a.md").output
    said += Path("a.md").read_text() + project.run("inspect", "old/net.plan", "--json").output
    said += project.run("package", "old/net.json", "--triton", "models", "--json").output
    assert "is deprecated" in said
    assert "hf_OLDER" not in said
    assert "pw-123" not in said


@pytest.mark.parametrize(
    "args",
    [
        {"use_auth_token": "abcdef123"},
        {"accessToken": "abcdef123"},
        {"storage": {"aws_secret_access_key": "abcdef123"}},
        {"headers": {"Authorization": "Bearer abcdef123"}},
        {"proxies": {"https": "http://me:abcdef123@proxy:80"}},
        {"url": "https://host/w.pt?X-Amz-Signature=abcdef123&a=1"},
        {"anything": ["hf_abcdef123abcdef123abcdef123"]},
    ],
)
def test_the_forms_of_a_secret(args):
    assert "abcdef123" not in json.dumps(secrets.hidden_in({"data": {"args": args}}))


def test_what_only_sounds_like_a_secret_is_kept():
    args = {"pad_token": "padding", "image_token": "<image>", "class_token": True, "token": True}
    args |= {"max_tokens": 5, "eos_token_id": 2, "key": "state_dict", "hub": "hf_hub_download"}
    recipe = {"model": {"args": args}, "inputs": {"token": {"dtype": "float32"}}}
    assert secrets.hidden_in(recipe) == recipe


def test_images_are_in_no_json(project):
    manifest = trtbuild.export(project.onnx_recipe())
    image = DetectionImage(
        case="", size=(1, 1), jpeg="/9j/image", tally=DetectionCounts(), expected=(), actual=()
    )
    manifest = manifest.with_engine_check(
        manifest.accuracy[-1].model_copy(update={"pictures": (image,)})
    )
    whole = manifest.model_copy(update={"parts": {"first": manifest}})
    assert whole.accuracy[-1].pictures
    assert "/9j/" not in Outcome(recipe="", name="", result=whole).model_dump_json()


@pytest.fixture
def far(tmp_path):
    """A folder that shares only the root with the project."""
    if not os.access("/dev/shm", os.W_OK) or tmp_path.is_relative_to("/dev"):
        pytest.skip("needs a second top-level folder")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.parametrize("is_far", [False, True])
def test_a_manifest_names_no_absolute_path_and_no_sample(project, tmp_path, request, is_far):
    out = request.getfixturevalue("far") if is_far else Path("build")
    Path("samples/patient-7").mkdir(parents=True)
    np.save("samples/patient-7/alice.npy", graphs.normal(3, 2))
    torch_recipe(project, config=str(project.write("config.txt", "")))
    project.write("mine.py", "def note(graph): return f'see {__file__}:3, and /model/Conv'")
    keys = ["--set", "data=samples", "--set", "passes.extra=mine.py:note", "--out", out]
    assert "holds copies of your samples" in project.run("export", "net.yaml", *keys).stdout
    text = (out / "net.json").read_text()
    assert "see mine.py:3, and /model/Conv" in text
    assert [word for word in (tmp_path.name, "alice", "patient") if word in text] == []
    again = project.result("export", out / "net.json")
    assert again["files"] == json.loads(text)["files"]


@given(st.text(alphabet="/\\:. ab\0\n", max_size=30))
def test_text_that_names_no_file_stays_as_it_is(text):
    if ".." not in text and "/." not in text:
        assert shortened(text, Path()) == text


def test_paths_in_messages(tmp_path):
    (file := tmp_path / "my models" / "net.py").parent.mkdir()
    file.touch()
    assert shortened(f"at {file}:12.", tmp_path) == "at my models/net.py:12."
    assert shortened(f"({file})", Path("/other")) == "(net.py)"
    assert shortened(f"{np.__file__}:1", tmp_path) == "numpy/__init__.py:1"


@posix_only
@pytest.mark.parametrize(
    ("file", "folder", "copy"),
    [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600)],
)
def test_copies_of_samples_keep_the_originals_readers(project, tmp_path, file, folder, copy):
    Path("samples").mkdir()
    np.save("samples/a.npy", graphs.normal(2, 32))
    umask = os.umask(0o022)
    try:
        project.run("export", project.onnx_recipe(data="samples"))
        Path("samples/a.npy").chmod(file)
        Path("samples").chmod(folder)
        project.run("export", "net.yaml")
    finally:
        os.umask(umask)
    assert Path("build/net.npz").stat().st_mode & 0o777 == copy
    assert Path("build/net.onnx").stat().st_mode & 0o777 == 0o644
    assert (tmp_path / "cache" / "entries").stat().st_mode & 0o077 == 0


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root is two users")
def test_a_second_user_shares_the_cache_the_output_folder_and_the_locks(project, monkeypatch):
    np.save("samples.npy", graphs.normal(2, 32))
    project.onnx_recipe(data="samples.npy")
    with tempfile.TemporaryDirectory() as folder:
        shared = shutil.copytree(project.folder, Path(folder), dirs_exist_ok=True)
        for each in (shared, shared / "cache", shared / "build"):
            each.mkdir(exist_ok=True)
            each.chmod(0o777)
        (shared / "tmp").mkdir()
        (shared / "tmp").chmod(0o1777)
        monkeypatch.setattr(tempfile, "tempdir", str(shared / "tmp"))
        project.folder = shared
        monkeypatch.chdir(shared)
        monkeypatch.setenv("TRTBUILD_CACHE_DIR", str(shared / "cache"))
        project.run("build", "net.yaml")
        project.run("package", "net.yaml", "--triton", "first")
        Path("build/net.npz").chmod(0o600)
        Path("build/.net.json.partial-killed/new").mkdir(parents=True)
        for lock in Path("tmp").glob("*.lock"):
            os.chown(lock, NOBODY - 1, -1)  # as an ordinary user leaves it
        os.setresuid(NOBODY, NOBODY, 0)
        try:
            project.run("package", "net.yaml", "--triton", "second")
            project.run("export", "net.yaml")
        finally:
            os.setresuid(0, 0, 0)
        assert Path("build/net.json").stat().st_uid == NOBODY
        assert any(Path(f"cache/user-{NOBODY}/entries").iterdir())


def test_a_folder_that_only_another_machine_knows(project, far):
    project.run("export", project.onnx_recipe(), "--out", far)
    assert "--set" in project.error("export", far / "net.json", "--cache-dir", "other", exits=2)
