import json
import signal
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from support.project import statuses

PASSES = """
    import os, pathlib, time
    from filelock import FileLock

    def meet(graph):
        print("noise")
        pathlib.Path(f"{os.getpid()}.here").touch()
        for _ in range(2400):
            if len(list(pathlib.Path().glob("*.here"))) == 2:
                return
            time.sleep(0.05)
        raise TimeoutError

    def die(graph):
        os._exit(7)

    def hang(graph):
        with FileLock(f"{os.getpid()}.lock"):
            pathlib.Path(f"{os.getpid()}.here").touch()
            time.sleep(600)
"""


def recipes(project, **passes):
    project.write("own.py", PASSES)
    for name, function in passes.items():
        project.onnx_recipe(stem=name, passes={"extra": function and [f"own.py:{function}"]})
    return [f"{name}.yaml" for name in passes]


def test_recipes_build_at_once_and_are_reported_in_order(project):
    command = [sys.executable, "-m", "trtbuild", "build", "-j", "2", "--json"]
    found = json.loads(subprocess.check_output([*command, *recipes(project, a="meet", b="meet")]))
    assert [each["name"] for each in found] == ["a", "b"]
    assert all(statuses(each["result"])["passes"] == "passed" for each in found)


def test_a_process_that_dies_costs_its_own_recipe_only(project):
    files = recipes(project, a="die", b="die", c=None)
    found = json.loads(project.run("export", *files, "-j2", "--json", exits=3).stdout)
    assert [each["exit_code"] for each in found] == [3, 3, 0]
    assert found[0]["error"]["what"] == "the recipe's process ended with status 7"


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_no_child_outlives_the_command(project, name, code):
    files = recipes(project, a="hang", b="hang")
    with subprocess.Popen(
        [sys.executable, "-m", "trtbuild", "export", "-j2", "-q", *files],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job lacks it
    ) as command:
        while len(children := list(project.folder.glob("*.here"))) < 2:
            assert command.poll() is None
            time.sleep(0.05)
        command.send_signal(getattr(signal, name))
        said = command.communicate(timeout=60)[1]  # every descendant holds this pipe
    assert command.returncode == code and b"Traceback" not in said
    for child in children:
        FileLock(child.with_suffix(".lock"), timeout=5).acquire()
