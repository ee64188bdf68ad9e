"""Builds a subject, and compares its graph with torch by a measure that the build does not use."""

from __future__ import annotations

import atexit
import gc
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import trtbuild
from trtbuild.accuracy.cpu.emulation import emulated, session_for_tensors
from trtbuild.accuracy.cpu.session import Session
from trtbuild.errors import first_line, listed
from trtbuild.graph.io import files
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest

_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
_NEAR_TIE = 0.01


class Skipped(Exception):
    """The subject is outside the sweep, for a reason that has nothing to do with trtbuild."""


class Wrong(Exception):
    """The build passed, and its graph disagrees with torch."""


class Recovered(Exception):
    """The build passed only after it dropped one of trtbuild's own optional steps."""


@contextmanager
def skipping_if_it_fails(what: str) -> Iterator[None]:
    try:
        yield
    except Skipped:
        raise
    except Exception as error:
        raise Skipped(f"{what}: {first_line(error)[:200]}") from error


def build(recipe: dict[str, Any], folder: Path) -> Manifest:
    (folder / "subject.yaml").write_text(json.dumps(recipe))
    manifest = trtbuild.build(folder / "subject.yaml", folder / "build")
    if dropped := [each for part in BuildView(manifest).parts for each in part.left_out]:
        raise Recovered("; ".join(f"without {each.name}: {each.reason}" for each in dropped))
    return manifest


def judge(
    manifest: Manifest, folder: Path, inputs: Mapping[str, Any], expected: Mapping[str, Any]
) -> str:
    """Raise Wrong if the graph disagrees with `expected`, or else describe its largest error."""
    graph = files.load(folder / "build" / manifest.files["onnx"].name)
    errors = [0.0]
    for name, actual in Session(emulated(graph))(dict(inputs)).items():
        field = name if name in expected else name.removeprefix("out_")
        wanted = expected[field].detach().double().numpy()
        if actual.shape != wanted.shape:
            raise Wrong(f"`{name}` is {list(actual.shape)}, not {list(wanted.shape)}")
        actual, ordinary = actual.astype(float), np.abs(wanted) < 1e30
        if (np.abs(actual[~ordinary]) < 1e4).any():
            raise Wrong(f"`{name}` lacks some of the mask values and infinities")
        difference = np.linalg.norm(actual[ordinary] - wanted[ordinary])
        errors.append(difference / (np.linalg.norm(wanted[ordinary]) or 1))
        if not errors[-1] <= _TOLERANCES[manifest.recipe["precision"]]:
            raise Wrong(f"`{name}` has a relative error of {errors[-1]:.2g}")
    text = f"error {max(errors):.1e}"
    if manifest.gpu:
        text += f"; engine check {BuildView(manifest).check('engine').status}"
        if repairs := [f"{each.form} at `{each.node}`" for each in manifest.repairs]:
            text += f"; repaired by {listed(repairs, 3)}"
    return text


class ChoosingAsTheGraph(TorchFunctionMode):
    """Makes each `topk` in torch pick the graph's indices, provided their scores nearly tie."""

    def __init__(self, manifest: Manifest, folder: Path, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        graph = files.load(folder / "build" / manifest.files["onnx"].name)
        names = [node.outputs[1].name for node in graph.nodes if node.op == "TopK"]
        self.choices = iter(
            session_for_tensors(graph, names)(dict(inputs)).values() if names else ()
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        choice = next(self.choices, None) if function in (torch.topk, torch.Tensor.topk) else None
        if choice is None or choice.size != result.indices.numel():
            return result
        indices = torch.tensor(choice).long().reshape(result.indices.shape)
        values = args[0].gather(-1, indices)
        gaps = (values.sort().values - result.values.sort().values).abs()
        if gaps.max() > _NEAR_TIE * result.values.abs().max():
            raise Wrong(f"a TopK picks a score that is off by {gaps.max():.2g}")
        return torch.return_types.topk((values, indices))


def warm_up() -> None:
    """Run one export, which loads all that each subject would otherwise import after its fork."""
    with tempfile.TemporaryDirectory() as name:
        recipe = {
            "model": {"torch": "torch.nn:Linear", "args": {"in_features": 4, "out_features": 4}},
            "inputs": {"input": {"shape": ["batch", 4]}},
            "profiles": [{"batch": [1, 2, 4]}],
            "precision": "fp16",
        }
        Path(name, "first.yaml").write_text(json.dumps(recipe))
        trtbuild.export(Path(name, "first.yaml"), name, cache_dir=Path(name, "cache"))
    gc.freeze()
    atexit.register(gc.unfreeze)


def settle(model: Any, run: Callable[[], object]) -> None:
    """Make random weights behave more like trained ones, with the statistics of `run`'s inputs."""
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector += 0.02 * torch.randn_like(vector)
    norms = [each for each in model.modules() if getattr(each, "track_running_stats", False)]
    for norm in norms:
        norm.train().momentum = None
        if norm.bias is not None:
            norm.bias += 1  # a random network that cuts off half of each channel amplifies rounding
    run()
    model.eval()
