import pytest

from trtbuild.graph.origins import innermost_line
from trtbuild.tracking import installed


@pytest.mark.parametrize("environment", ["venv", "torch", "trtbuild"])
def test_a_librarys_line_is_named_whatever_its_environment_is_called(monkeypatch, environment):
    monkeypatch.setattr(installed, "is_library", lambda file: True)
    packages = f"/conda/envs/{environment}/lib/python3.12/site-packages"
    frames = [(f"{packages}/timm/layers/mlp.py", "44"), (f"{packages}/torch/nn/linear.py", "9")]
    assert innermost_line(frames) == f"{packages}/timm/layers/mlp.py:44"
