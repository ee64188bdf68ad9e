"""A build is verified on another machine, where the checkout has another path."""

import shutil
import sys
from pathlib import Path

import pytest

from support.project import REPOSITORY
from trtbuild import pipeline


def test_a_moved_build_needs_no_export_until_its_source_changes(project, monkeypatch):
    shutil.copytree(REPOSITORY / "configs", "first/configs")
    project.run("export", "first/configs/example.yaml", "--out", "first/build")
    shutil.move("first", "second")
    monkeypatch.setitem(sys.modules, "trtbuild.stages.export", None)  # importing it now fails

    def graph():
        with pipeline.started("second/configs/example.yaml") as job:
            return pipeline._current_graph(job, Path("second/build"))[1]["onnx"]

    assert graph() == Path("second/build/example.onnx")
    with Path("second/configs/example_model.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(ImportError):
        graph()
