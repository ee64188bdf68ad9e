"""Recipes for torch modules that a test writes out, as a user would."""

import textwrap

HEADER = """\
import math
import torch
import torch.nn.functional as F
from torch import nn
"""


def recipe(project, source, inputs=None, profiles=None, model=None, **keys):
    """`source` defines `Net`, which by default takes `x: float32[batch, 4]`."""
    project.write("net.py", HEADER + textwrap.dedent(source))
    inputs = inputs or {"x": {"shape": ["batch", 4]}}
    profiles = [{"batch": [1, 2, 4]}] if profiles is None else profiles
    model = {"torch": "net.py:Net"} | (model or {})
    return project.recipe(model=model, inputs=inputs, profiles=profiles, **keys)


def forward(body, arguments="x"):
    """The source of a `Net` with nothing but this forward()."""
    indented = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return f"class Net(nn.Module):\n    def forward(self, {arguments}):\n{indented}\n"


def place(project, code):
    """`net.py:LINE` of the line that holds `code`."""
    lines = (project.folder / "net.py").read_text(encoding="utf-8").splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if code in line)
    return f"net.py:{number}:"


def output_names(manifest):
    return [each["name"] for each in manifest["bindings"]["outputs"]]
