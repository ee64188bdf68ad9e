"""Every file that a command writes outside the cache goes through `trtbuild.writing`."""

import ast
import errno
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.project import REPOSITORY
from trtbuild import RecipeError, writing
from trtbuild.cli import main

PACKAGE = REPOSITORY / "trtbuild"
# These write only where a stage or the cache tells them to: in a folder of the cache.
IN_THE_CACHE = """
    cache/* data/archive.py graph/io/files.py precision/calibrate/ranges.py diagnosis/*
    engine/worker/builder.py pipeline/stages/* pipeline/exporting/*
    pipeline/checks/parts_check.py commands/selftest_models.py
"""
IN_A_TEMPORARY_FOLDER = "programs/recording/samples.py"
# A lock file, the null device, `Engine.save_kernels`, and a script that maintains the docs.
NO_OUTPUTS = "locks.py engine/locks.py logs.py engine/runtime/kernel_cache.py targets/page.py"
METHODS = {"write_text", "write_bytes", "touch", "unlink", "rename", "hardlink_to", "symlink_to"}
METHODS |= {"mkdir", "rmdir", "tofile", "save_pretrained"}
FUNCTIONS = {
    "shutil": {"copy", "copy2", "copyfile", "copytree", "move", "rmtree"},
    "os": {"replace", "remove", "link", "makedirs"},
    "np": {"save", "savez", "savez_compressed", "savetxt"},
    "onnx": {"save", "save_model"},
    "torch": {"save"},
}


def is_a_write(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    owner = getattr(getattr(call.func, "value", None), "id", "")
    if name == "open":
        given = [*call.args, *(each.value for each in call.keywords if each.arg == "mode")]
        texts = (n.value for each in given for n in ast.walk(each) if isinstance(n, ast.Constant))
        return any(str(text).rstrip("bt") in ("w", "a", "x", "w+", "r+") for text in texts)
    return name in METHODS or name in FUNCTIONS.get(owner, ())


def test_no_other_module_has_a_call_that_writes():
    patterns = [*IN_THE_CACHE.split(), *NO_OUTPUTS.split(), IN_A_TEMPORARY_FOLDER]
    allowed = {file for pattern in patterns for file in PACKAGE.glob(pattern)}
    writers = {
        file.relative_to(PACKAGE).as_posix()
        for file in set(PACKAGE.rglob("*.py")) - allowed
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call) and is_a_write(node)
    }
    assert writers == {"writing.py"}


COMMANDS = [
    "export net.yaml --junit a.xml --markdown a.md --report a.html",
    "build net.yaml",
    "package net.yaml --triton models --markdown b.md",
    "compare build/net.json build/net.json --junit c.xml --markdown c.md",
    "init net.onnx -o new/net.yaml",
    "inspect build/net.plan",
    "schema",
    "record program.py",
]
NEED_A_GPU = {"verify", "bench", "selftest", "run"}  # the first two write reports as `export` does


def test_each_file_that_a_command_leaves_went_through_the_guard(project):
    assert {line.split()[0] for line in COMMANDS} | NEED_A_GPU == main.commands.keys()
    project.onnx_recipe()
    project.write("program.py", "import torch\ntorch.nn.Tanh()(torch.ones(2))")
    before = set(project.folder.rglob("*"))
    with writing.guarded() as guard:
        for line in COMMANDS:
            project.run(*line.split())
    left = {file for file in set(project.folder.rglob("*")) - before if file.is_file()}
    assert len(left) > 10
    assert left == set(guard.written)


def test_nothing_is_written_outside_a_guard(project):
    with pytest.raises(LookupError):
        writing.write(Path("a.txt"), "text", "fix")
    assert not Path("a.txt").exists()


def test_a_file_that_was_opened_is_protected_without_being_announced(project):
    project.write("names.txt", "cat")
    Path("link.txt").symlink_to("names.txt")
    with writing.guarded():
        Path("names.txt").read_text()
        with pytest.raises(RecipeError, match="would overwrite"):
            writing.write(Path("link.txt"), "report", "fix")
        with pytest.raises(RecipeError, match="would overwrite"):
            writing.publish(Path(), {"other.txt": "", "names.txt": b""}, "fix")
    assert Path("names.txt").read_text() == "cat"
    assert not Path("other.txt").exists()


@pytest.mark.parametrize("command", ["export", "build"])
@pytest.mark.parametrize(
    ("number", "code", "word"), [(errno.ENOSPC, 4, "is full"), (errno.EROFS, 2, "read-only")]
)
def test_an_output_folder_that_takes_no_file_is_named_before_the_work(
    project, tmp_path, monkeypatch, command, number, code, word
):
    probe = tempfile.TemporaryFile

    def failing(dir):
        if Path(dir).name == "drive":
            raise OSError(number, os.strerror(number))
        return probe(dir=dir)

    Path("drive").mkdir()
    monkeypatch.setattr(tempfile, "TemporaryFile", failing)
    said = project.error(command, project.onnx_recipe(), "--out", "drive/out", exits=code)
    assert f"the output folder {Path('drive/out')}" in said
    assert word in said
    assert not any((tmp_path / "cache").glob("entries/*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_every_user_can_open_a_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with writing.lock(Path("build/net.json")):
        (lock,) = tmp_path.iterdir()
        assert lock.stat().st_mode & 0o666 == 0o666
    assert not lock.exists()


def test_a_lock_keeps_others_out_though_its_file_comes_and_goes(tmp_path, monkeypatch):
    monkeypatch.setattr("trtbuild.locks._POLL_S", 0)
    inside = []

    def count_holders(_):
        with writing.lock(tmp_path / "net.json"):
            inside.append(1)
            time.sleep(0.0005)
            return len(inside) * inside.pop()

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(count_holders, range(400))) == {1}
