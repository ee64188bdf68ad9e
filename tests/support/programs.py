"""Small programs, as users write them, for `record`, `run` and `model.program`."""

import textwrap

import pytest

PRELUDE = """
import dataclasses, os, sys, zlib
import numpy as np, torch
from torch import nn

torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))
        self.shift = 0.0

    def forward(self, x, gain=1.0):
        return gain * self.body(x) + self.shift
"""
LOOP = """
    net = Net().eval()
    with torch.no_grad():
        results = [net(torch.randn(int(rows), 8)) for rows in sys.argv[1:]]
    np.save("result.npy", torch.cat(results).numpy())
"""
EITHER_WAY = pytest.mark.parametrize(
    "emulate", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["emulated", "run"]
)


def write(project, body, name="program.py"):
    return project.write(name, PRELUDE + textwrap.dedent(body))
