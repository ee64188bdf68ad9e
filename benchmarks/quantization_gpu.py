"""Which int8 and fp8 graphs a GPU and its TensorRT compute rightly, and whether the checks tell.

    python -m benchmarks.quantization_gpu [--jobs N] [--precisions P...] [GRAPH...]

For each graph: the emulation's and the engine's worst error against fp32, the engine's against
the emulation, and what `build` and `verify` say of the plan. With no GPU it only builds.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import yaml

import trtbuild
from trtbuild import api
from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.metrics import relative_error
from trtbuild.data import Arrays
from trtbuild.engine.worker.jobs import RunJob
from trtbuild.errors import TrtbuildError
from trtbuild.graph.io import files
from trtbuild.pipeline.checks.plan_runs import run_on_the_gpu
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.export import export_parts
from trtbuild.records.stages import CASES

MAPS, ROWS, TOKENS = "batch, 32, 16, 16", "batch, 64", "batch, 16, 64"
SAME = "Conv<pads = [1, 1, 1, 1]>"
WEIGHTS = {
    "k1": (32, 32, 1, 1),
    "k3": (32, 32, 3, 3),
    "each": (32, 1, 3, 3),
    "b32": (32,),
    "m": (64, 64),
    "up": (64, 256),
    "down": (256, 64),
    "b64": (64,),
}
OPS = {
    "conv1x1": (MAPS, "y = Conv(x, k1)"),
    "conv3x3": (MAPS, f"y = {SAME}(x, k3, b32)"),
    "conv_conv": (MAPS, f"a = {SAME}(x, k3, b32); b = Relu(a); y = Conv(b, k1)"),
    "depthwise": (MAPS, "y = Conv<group = 32>(x, each, b32)"),
    "transposed": (MAPS, "y = ConvTranspose<strides = [2, 2]>(x, k3, b32)"),
    "residual": (MAPS, f"a = {SAME}(x, k3, b32); b = Add(a, x); c = Relu(b); y = Conv(c, k1)"),
    "pooling": (
        MAPS,
        "a = Conv(x, k1); b = MaxPool<kernel_shape = [2, 2]>(a); c = Conv(b, k3);"
        "d = AveragePool<kernel_shape = [2, 2]>(c); y = Conv(d, k1)",
    ),
    "matmul": (TOKENS, "y = MatMul(x, m)"),
    "gemm": (ROWS, "y = Gemm<transB = 1>(x, m, b64)"),
    "shared_input": (
        TOKENS,
        "a = MatMul(x, m); b = MatMul(x, up); c = MatMul(b, down); y = Mul(a, c)",
    ),
    "feed_forward": (
        TOKENS,
        "a = MatMul(x, up); b = Gelu(a); c = MatMul(b, down); d = Add(c, b64); e = Add(d, x);"
        "f = LayerNormalization(e, b64); y = MatMul(f, m)",
    ),
}
NETWORKS = {
    "resnet50": {"depths": [1, 2], "hidden_sizes": [128, 256]},
    "bert": {
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
    },
}


def source(name: str, folder: Path) -> dict[str, Any]:
    if name in NETWORKS:
        return _network(name)
    shape, nodes = OPS[name]
    result = ", ".join(["batch", *"?" * shape.count(",")])
    body = f"(float[{shape}] x) => (float[{result}] y) {{ {nodes.replace(';', ' ')} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> main {body}')
    rng = np.random.default_rng(0)
    for weight, sizes in WEIGHTS.items():
        values = rng.standard_normal(sizes, np.float32) / math.sqrt(math.prod(sizes[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
    onnx.save(model, folder / "source.onnx")
    return {"model": {"onnx": "source.onnx"}, "profiles": [{"batch": [1, 8, 16]}]}


def _network(name: str) -> dict[str, Any]:
    from benchmarks import networks

    recipe = networks.recipe(name)
    recipe["model"]["args"] |= NETWORKS[name]
    length = {"length": [8, 64, 128]} if name == "bert" else {}
    return recipe | {"profiles": [{"batch": [1, 2, 4]} | length]}


def examine(name: str, precisions: list[str]) -> list[str]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for precision in precisions:
            keys = {"precision": precision, "data": "random", "verify": {"max_trials": 0}}
            keys["calibration"] = {"if_faster": False}
            (folder / "net.yaml").write_text(yaml.safe_dump(source(name, folder) | keys))
            cells = [name, precision]
            try:
                with api.started(folder / "net.yaml", folder / "cache") as context:
                    pipeline = Pipeline(context, export_parts(context).parts[0], context.recipe)
                    cells.extend(_errors(pipeline, folder))
            except TrtbuildError as error:
                cells.append(f"exit {error.exit_code}: {' '.join(error.what.split())[:400]}")
            rows.append(" | ".join(cells))
    return rows


def _errors(pipeline: Pipeline, folder: Path) -> Iterator[str]:
    lowered = pipeline.lowered.record
    yield f"{lowered.precision.compute_share.get(pipeline.recipe.precision, 0):.0%} of compute"
    yield f"emulation {lowered.accuracy[-1].worst_error:.2g}"
    plan = pipeline.runnable.files["plan"]
    if pipeline.context.gpu is None:
        yield "built, not run"
        return
    # Edge cases lie outside the calibrated ranges, where 8 bits need only stay finite.
    stored = load_cases(pipeline.part.exported.folder / CASES)
    cases = [case for case in stored if case.expected and not case.is_edge_case]
    emulation = Session(emulated(files.load(pipeline.runnable.files["onnx"])))
    answers = {
        "engine": [case.expected for case in cases],
        "engine to emulation": [emulation(case.inputs) for case in cases],
    }
    results = _run(pipeline, [case.inputs for case in cases], folder)
    for title, wanted in answers.items():
        errors = [relative_error(y[name], wanted[case][name]) for case, y in results for name in y]
        yield f"{title} {np.max(errors):.2g}"
    yield _verdict("build", lambda: pipeline.engine_check)
    yield _verdict(
        "verify",
        lambda: trtbuild.verify(
            pipeline.recipe, folder, plan=plan, cache_dir=pipeline.context.cache.folder
        ),
    )


def _run(pipeline: Pipeline, inputs: list[Arrays], folder: Path) -> list[tuple[int, Arrays]]:
    """Run the plan in a worker process, and return each result with the index of its inputs."""
    paths = {name: folder / f"{name}.npz" for name in ("inputs", "outputs")}
    built = pipeline.runnable.files
    options = {"module": pipeline.context.target.module, "options": pipeline.recipe.builder}
    job = RunJob(onnx=built["onnx"], plan=built["plan"], **options, **paths)
    runs, results = run_on_the_gpu(job, inputs)
    return list(zip((run.case for run in runs), results, strict=True))


def _verdict(command: str, check: Callable[[], object]) -> str:
    try:
        check()
    except TrtbuildError as error:
        return f"{command} exits {error.exit_code}"
    return f"{command} passes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=[*NETWORKS, *OPS])
    parser.add_argument("--precisions", nargs="+", default=["int8", "fp8"])
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(examine, name, options.precisions) for name in options.graphs]
        for finished in as_completed(running):
            print(*finished.result(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
