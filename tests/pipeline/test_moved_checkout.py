"""A build is verified on another machine, where the checkout has another path."""

import shutil
import sys
from pathlib import Path

from trtbuild import api
from trtbuild.pipeline.artifacts import stored


def test_a_moved_build_needs_no_export_until_its_source_changes(project, monkeypatch):
    project.write("first/net.py", "from torch import nn\nnet = nn.Linear(4, 2).eval()\n")
    inputs = {"input": {"shape": [1, 4]}}
    recipe = project.recipe(
        "first/configs/example", model={"torch": "../net.py:net"}, inputs=inputs
    )
    project.run("export", recipe, "--out", "first/build")
    shutil.move("first", "second")
    monkeypatch.setitem(
        sys.modules, "trtbuild.pipeline.exporting.whole_model", None
    )  # importing it now fails

    def current():
        with api.started("second/configs/example.yaml") as pipeline:
            return stored._current(pipeline, Path("second/build"))

    assert current().name == "example"
    with Path("second/net.py").open("a") as file:
        file.write("# edited\n")
    assert current() is None
