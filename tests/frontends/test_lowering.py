"""Lowering each distinct call once gives the graph that torch gives, down to its names."""

import contextlib
import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from trtbuild.accuracy.cpu.session import Session
from trtbuild.frontends.torch.calling.adapter import Adapter, Invocation
from trtbuild.frontends.torch.exporting import export, lowering
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec

ROWS = TensorSpec(name="x", dtype="float32", shape=("batch", "length", 4))
PROFILE = {"batch": Span(min=1, opt=3, max=4), "length": Span(min=1, opt=5, max=9)}


class Repeated(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layers, self.step = nn.ModuleList(nn.Linear(4, 4) for _ in range(4)), step

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = self.step(layer(x), index)
        return x


@pytest.fixture
def lowered(monkeypatch):
    """The programs that were lowered call by call."""
    programs, finish = [], lowering._finished
    monkeypatch.setattr(lowering, "FEWEST_REPEATS", 1)
    monkeypatch.setattr(lowering, "_finished", lambda *a: programs.append(a) or finish(*a))
    return programs


def exported(model, spec, example, folder):
    adapter = Adapter(model, Invocation([spec.name]))
    outputs = list(adapter.named_outputs(example))
    request = export.ExportRequest(adapter, [spec], (example,), outputs, [PROFILE], folder)
    return export.export("dynamo", request)


def described(result):
    floats = [node for node in result.graph.nodes if node.outputs[0].dtype == np.float32]
    named = [(n.name, n.outputs[0].name, n.outputs[0].shape) for n in floats]
    origins = [result.origins.get(node.name) for node in floats]
    return [node.op for node in result.graph.nodes], named, origins, result.branches


def test_a_transformer_keeps_its_nodes_names_and_origins(lowered, monkeypatch, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=9,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    model = transformers.LlamaModel(config).eval()
    spec = TensorSpec(name="input_ids", dtype="int64", shape=("batch", "length"))
    arguments = model, spec, torch.ones(3, 5, dtype=torch.int64), tmp_path
    ours = exported(*arguments)
    monkeypatch.setattr(lowering, "FEWEST_REPEATS", math.inf)
    monkeypatch.setattr(export, "caching_shapes", contextlib.contextmanager(lambda: (yield)))
    assert described(ours) == described(exported(*arguments))
    assert len(lowered) == 1
    assert "layers.1.mlp.up_proj" in {origin.module for origin in ours.origins.values()}


def write_to_a_view(x, _):
    x[..., 0].mul_(2)
    return x


def write_under_a_view(x, _):
    first = x[..., :1]
    x.add_(1)
    return x * first


def branch(x, _):
    return torch.cond(x.sum() > 0, torch.add, torch.sub, (x.sin(), x.sin()))


@pytest.mark.parametrize(
    ("step", "is_lowered_by_call"),
    [
        (lambda x, i: x * i + x.roll(i, 2), True),
        (lambda x, i: x + (x > 0) * (True, 1, 1.0, 1.5)[i], True),
        (lambda x, i: x.sin() - x.cos() if i % 2 else x - x, True),
        (lambda x, i: torch.cat(x.chunk(2, -1)[::-1], -1) / x.shape[i % 2], True),
        (lambda x, _: x.relu_().add_(1), True),
        (write_to_a_view, False),
        (write_under_a_view, False),
        (branch, False),
    ],
)
def test_calls_that_only_look_alike_stay_apart(step, is_lowered_by_call, lowered, tmp_path):
    torch.manual_seed(0)
    model, other = Repeated(step).eval(), torch.randn(2, 7, 4)
    graph = exported(model, ROWS, torch.randn(3, 5, 4), tmp_path).graph
    (actual,) = Session(graph)({"x": other.numpy()}).values()
    np.testing.assert_allclose(actual, model(other).detach(), rtol=1e-5, atol=1e-5)
    assert bool(lowered) == is_lowered_by_call
