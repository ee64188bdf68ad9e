import functools
from unittest import mock

import pytest
from hypothesis import settings

from support import built
from support.project import Project
from support.rewriting import Rewriting
from trtbuild.engine.gpu import find_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def translations_parsed_once():
    """torch's exporter parses the source of each of its ONNX translations again at every export."""
    from onnxscript.values import TracedOnnxFunction

    parsed = property(functools.cache(TracedOnnxFunction.function_ir.fget))
    with mock.patch.object(TracedOnnxFunction, "function_ir", parsed):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and find_gpu() is None:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("no_gpu") and find_gpu() is not None:
        pytest.skip("needs a machine with no GPU")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder with a cache of its own."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TRTBUILD_CACHE_DIR", str(tmp_path / "cache"))
    yield (project := Project(folder))
    project.assert_nothing_was_dropped()  # also by a build through the Python API


@pytest.fixture(params=["built", pytest.param("run", marks=pytest.mark.gpu)])
def rewriting(request, tmp_path):
    """The checks that every pass gets. On a GPU they include running the plan."""
    return Rewriting(tmp_path, on_gpu=request.param == "run")


@pytest.fixture
def opened(request):
    """Opens a build by its manifest. `built.EITHER_WAY` asks for both kinds."""
    return built.engine if request.param == "run" else built.emulation
