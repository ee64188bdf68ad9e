"""Builds and checks a few small models with this machine's TensorRT and GPU."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx.parser

from trtbuild import api, progress
from trtbuild.cache.store import Cache
from trtbuild.engine.builder_options import lacking
from trtbuild.engine.gpu import find_gpu
from trtbuild.errors import MachineError, TrtbuildError
from trtbuild.records import Record
from trtbuild.records.build_view import BuildView


@dataclass(frozen=True)
class _TestModel:
    text: str
    dimensions: dict[str, list[int]]
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)


_DENSE = _TestModel(
    """(float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w1) b = Gelu(a) y = MatMul(b, w2) }""",
    {"n": [1, 8, 32]},
    {"w1": (64, 64), "w2": (64, 64)},
)
_CONVOLUTION = _TestModel(
    """(float[n, 32, side, side] x) => (float[n, 32, ?, ?] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1) b = Relu(a) c = Conv(b, w2) y = Add(c, x) }""",
    {"n": [1, 2, 4], "side": [8, 16, 32]},
    {"w1": (32, 32, 3, 3), "w2": (32, 32, 1, 1)},
)
_ATTENTION = _TestModel(
    """(float[n, 4, s, 32] q, float[n, 4, s, 32] k, float[n, 4, s, 32] v) => (float[n, 4, s, ?] y) {
        t = Transpose<perm=[0, 1, 3, 2]>(k) a = MatMul(q, t) b = Softmax(a) y = MatMul(b, v) }""",
    {"n": [1, 2, 4], "s": [4, 32, 100]},
)
_LOOKUP = _TestModel(
    "(int64[n, 5] ids) => (float[n, 5, 16] y) { y = Gather(table, ids) }",
    {"n": [1, 4, 8]},
    {"table": (100, 16)},
    {"ids": {"range": [0, 100]}},
)
_SHAPE_TENSOR = _TestModel(
    "(float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }",
    {"n": [1, 4, 8]},
    inputs={"size": {"values": ["n"]}},
)
_BRANCH = _TestModel(
    """(float[n, 4] x, bool flag) => (float[n, 4] y) { y = If(flag) <
        then_branch = a () => (float[n, 4] p) { p = Exp(x) },
        else_branch = b () => (float[n, 4] q) { q = Neg(x) }> }""",
    {"n": [1, 4, 8]},
)
TESTS = {
    "dense": (_DENSE, ["fp32", "fp16", "bf16", "int8", "fp8"]),
    "convolution": (_CONVOLUTION, ["fp32", "fp16", "int8"]),
    "attention": (_ATTENTION, ["fp16"]),
    "lookup": (_LOOKUP, ["fp32"]),
    "shape tensor": (_SHAPE_TENSOR, ["fp32"]),
    "branch": (_BRANCH, ["fp32"]),
}


Status = Literal["passed", "built, not run", "skipped", "failed"]


class SelftestResult(Record):
    model: str
    precision: str
    status: Status
    error: float | None = None
    note: str = ""
    exit_code: int = 0


def selftest(target: str = "auto", device: int = 0) -> Iterator[SelftestResult]:
    """Yield a result for each test model. Raise MachineError if this machine cannot build."""
    tests = [
        (name, model, each) for name, (model, precisions) in TESTS.items() for each in precisions
    ]
    with Cache() as cache:
        folder = cache.scratch()
        for name, model, precision in progress.track("testing", tests):
            result = partial(SelftestResult, model=name, precision=precision)
            if reason := lacking(find_gpu(device), precision):
                yield result(status="skipped", note=reason)
                continue
            keys = {"precision": precision, "target": target, "builder": {"device": device}}
            recipe = _write(model, keys, folder)
            try:
                manifest = api.build(recipe, folder / "out", cache_dir=folder / "cache")
            except MachineError:
                raise
            except TrtbuildError as error:
                note = " ".join(error.what.split())
                yield result(status="failed", note=note, exit_code=error.exit_code)
                continue
            engine = BuildView(manifest).check("engine")
            status: Status = "passed" if engine.status == "passed" else "built, not run"
            yield result(status=status, error=engine.worst_error, note=engine.note)


def _write(model: _TestModel, keys: dict[str, Any], folder: Path) -> Path:
    """Write a test model and its recipe to `folder`, and return the recipe's path."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> test {model.text}')
    rng = np.random.default_rng(0)
    for name, shape in model.weights.items():
        values = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(proto, folder / "test.onnx")
    recipe = {
        "model": {"onnx": "test.onnx"},
        "inputs": model.inputs,
        "profiles": [model.dimensions],
        "data": "random",
        "calibration": {"if_faster": False},
    }
    (folder / "test.yaml").write_text(json.dumps(recipe | keys), "utf-8")
    return folder / "test.yaml"
