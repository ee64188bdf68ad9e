"""The test models, exported for mainline TensorRT: no form remains that its parser gets wrong."""

import pytest

from support import models
from support.project import statuses
from trtbuild.graph import target_limits, walk
from trtbuild.graph.io import files
from trtbuild.targets.target import resolve

TARGETS = ("tensorrt-10.3", "tensorrt-10.16", "tensorrt-11")
PRECISIONS = ("fp32", "fp16", "bf16")
QUICK = ("gru_cvae",)
# These are refused in their source, before any target matters: see `tests/test_models.py`.
NEVER_EXPORTED = "gru_cvae_data_branch shape_branch skip_connection squeeze_all unbind_loop".split()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in models.CASES
        if name not in NEVER_EXPORTED
    ],
)
def test_no_refused_form_remains(project, name):
    for target in TARGETS:
        for precision in PRECISIONS:
            project.run("export", project.case_recipe(name, target=target, precision=precision))
            nodes = list(walk.nodes(files.load(project.folder / "build" / f"{name}.onnx")))
            assert [n.op for n in nodes if not resolve(target).imports(n.op)] == []
            assert [row for n in nodes for row in target_limits.faults(n, resolve(target))] == []


MIXTURE = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.conv, self.norm = nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4)
            self.cell, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 8)

        def forward(self, x, grid):
            x = F.mish(self.norm(F.hardswish(self.conv(F.pad(x, (-1, 2, 1, -2))))))
            x = F.grid_sample(x, grid, align_corners=False)
            x[..., :2] = x[..., :2].sigmoid()
            last = self.cell(x.flatten(2).transpose(1, 2))[0][:, -1]
            y = torch.addmm(self.head.bias, last, self.head.weight, alpha=2.0, beta=0.5)
            return y.log_softmax(-1), y.logsumexp(-1)
"""


@pytest.fixture
def mixture(project):
    """Makes a recipe for one model with many of the table's forms."""
    project.write("net.py", MIXTURE)
    inputs = {
        "x": {"shape": ["batch", 4, 8, 8]},
        "grid": {"shape": ["batch", 2, 3, 2], "range": [-1, 1]},
    }
    keys = {"model": {"torch": "net.py:Net"}, "inputs": inputs, "profiles": {"batch": [1, 2, 4]}}
    return lambda **more: project.recipe(**keys, **more)


def test_no_refused_form_remains_in_a_mixture_of_them(project, mixture):
    for target, precision in zip(
        (*TARGETS, TARGETS[0]), ("fp16", "bf16", "fp32", "bf16"), strict=True
    ):
        project.run("export", mixture(target=target, precision=precision))
        nodes = list(walk.nodes(files.load(project.folder / "build" / "net.onnx")))
        assert [row for n in nodes for row in target_limits.faults(n, resolve(target))] == []
        if target == "tensorrt-10.3":
            assert [n.attrs for n in nodes if n.op == "ScatterND"] == [{}]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_mixture_is_right_on_the_gpu(project, mixture, precision):
    assert statuses(project.result("build", mixture(precision=precision)))["engine"] == "passed"
