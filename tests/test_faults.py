"""Whatever goes wrong, the earlier outputs stay whole and the next run works."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trtbuild
from support import graphs
from trtbuild import progress

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sends signals")


def outputs():
    return {path.name: path.read_bytes() for path in Path("build").iterdir()}


def assert_consistent():
    files = outputs()
    listed = json.loads(files.pop("net.json"))["files"].values()
    actual = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert {file["name"]: file["sha256"] for file in listed} == actual


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


def builders_of(pid):
    """Waits for one."""
    for _ in range(600):
        found = [
            c for c in children_of(pid) if b"worker" in Path(f"/proc/{c}/cmdline").read_bytes()
        ]
        if found:
            return found
        time.sleep(0.05)
    raise AssertionError("no builder started")


def has_ended(pid):
    for _ in range(300):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


@pytest.fixture
def earlier(project):
    """The outputs of a build, after which the model has changed."""
    project.run("build", project.onnx_recipe())
    project.onnx_recipe(graphs.dense(seed=9), profiles=[{"batch": [1, 4, 8]}])
    return outputs()


def start(*options):
    command = [sys.executable, "-m", "trtbuild", "build", "net.yaml", *options]
    # A job in the background of a shell would inherit an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
    finally:
        signal.signal(signal.SIGINT, previous)


@linux_only
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
@pytest.mark.parametrize("stage", ["loading the model", "rewriting the graph", "parsing the graph"])
def test_a_signal_at_any_stage(project, earlier, tmp_path, stage, name):
    with start() as build:
        next(line for line in build.stderr if stage in line)
        children = children_of(build.pid)
        build.send_signal(getattr(signal, name))
        assert "Traceback" not in build.stderr.read()
    assert build.returncode not in (0, 1)  # 1 says that the result is wrong
    assert all(map(has_ended, children))
    assert outputs() == earlier
    project.run("build", "net.yaml")
    assert_consistent()
    assert all((e / "index.json").exists() for e in (tmp_path / "cache" / "entries").iterdir())


def test_an_interrupt_between_two_renames_is_undone(project, earlier, monkeypatch):
    rename = Path.replace

    def dying(source, target):
        if Path(target).name == "net.json":
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        trtbuild.build("net.yaml")
    assert outputs() == earlier
    project.run("build", "net.yaml")
    assert_consistent()


@pytest.mark.parametrize("failing", [(shutil, "copyfile"), (Path, "write_text")])
def test_a_full_disk(project, earlier, monkeypatch, failing):
    def full(path, *_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    with monkeypatch.context() as patch:
        patch.setattr(*failing, full)
        assert "No space left" in project.error("build", "net.yaml", exits=4)
    assert outputs() == earlier
    project.run("build", "net.yaml")
    assert_consistent()


@linux_only
@pytest.mark.parametrize(
    ("name", "message"), [("SIGSTOP", "did not finish within 3 s"), ("SIGKILL", "SIGKILL")]
)
def test_a_builder_that_hangs_or_is_killed(project, earlier, name, message):
    trtbuild.export("net.yaml", "elsewhere")
    builders = []

    def interfere(activity, *_):
        if activity == "parsing the graph":
            builders.extend(builders_of(os.getpid()))
            os.kill(builders[0], getattr(signal, name))

    recipe = trtbuild.load_recipe("net.yaml", {"builder.timeout": 3})
    with progress.listening(interfere), pytest.raises(trtbuild.ModelError, match=message):
        trtbuild.build(recipe)
    assert all(map(has_ended, builders))
    assert outputs() == earlier


def test_two_builds_into_one_folder(project, earlier):
    builds = [start("-q", "--set", f"precision={precision}") for precision in ("fp32", "fp16")]
    assert [(build.communicate()[1], build.returncode) for build in builds] == [("", 0)] * 2
    assert_consistent()
