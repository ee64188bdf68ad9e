"""What fp32 sums cost and gain in fp16 layers, and how well the emulation predicts a plan's error.

    python -m benchmarks.accumulation [LAYER...]

Each layer is built as it is, and with casts to fp32 around its matmuls or its convolution. The time
is that of the GPU's kernels. With no GPU, only the predicted error is printed.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import trtbuild
from trtbuild.accuracy.cpu.emulation import emulated, emulated_plan
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.metrics import relative_error
from trtbuild.graph.io import files

ATTENTION = """k = Transpose<perm = [0, 1, 3, 2]>(x); q = Mul(x, scale);
    scores = MatMul(q, k); weights = Softmax(scores); y = MatMul(weights, x)"""
LAYERS = {
    "matmul_768": ((16, 128, 768), (768, 3072), "y = MatMul(x, w)"),
    "matmul_3072": ((16, 128, 3072), (3072, 768), "y = MatMul(x, w)"),
    "attention": ((4, 6, 1024, 64), (1,), ATTENTION),
    "conv_3x3": ((16, 256, 28, 28), (256, 256, 3, 3), "y = Conv<pads = [1, 1, 1, 1]>(x, w)"),
}
WITH_CASTS = (
    r"\1_a = Cast<to = 1>(\3); \1_b = Cast<to = 1>(\4); "
    r"\1_c = \2(\1_a, \1_b); \1 = Cast<to = 10>(\1_c)"
)


def model_of(name: str, *, is_wide: bool) -> onnx.ModelProto:
    shape, weight, nodes = LAYERS[name]
    if is_wide:
        nodes = re.sub(r"(\w+) = (MatMul|Conv<.*>)\((\w+), (\w+)\)", WITH_CASTS, nodes)
    result = ", ".join("?" * len(shape))
    body = f"(float16{list(shape)} x) => (float16[{result}] y) {{ {nodes.replace(';', ' ')} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> main {body}')
    values = np.random.default_rng(0).standard_normal(weight) / math.sqrt(math.prod(weight) / 768)
    for key, array in {"w": values, "scale": np.array(0.125)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float16), key))
    return model


def kernel_time(engine: Any, x: np.ndarray) -> float:
    import torch
    from torch.profiler import ProfilerActivity, profile

    on_gpu = torch.from_numpy(x).cuda()
    engine(x=on_gpu)
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(20):
            engine(x=on_gpu)
        torch.cuda.synchronize()
    kernels = (each for each in recorded.key_averages() if "memcpy" not in each.key.lower())
    return sum(each.device_time_total for each in kernels)


def examine(name: str, folder: Path) -> str:
    x = (np.random.default_rng(1).standard_normal(LAYERS[name][0]) / 2).astype(np.float16)
    # These passes would add the casts, or fold them into the weights.
    skipped = ["wide_sums", "fuse_attention", "fold_weights", "simplify"]
    recipe = {"model": {"onnx": "source.onnx"}, "passes": {"skip": skipped}}
    (folder / "net.yaml").write_text(json.dumps(recipe), encoding="utf-8")
    cells, times = [name], []
    for is_wide in (False, True):
        onnx.save(model_of(name, is_wide=is_wide), folder / "source.onnx")
        manifest = trtbuild.build(folder / "net.yaml", folder / "build")
        graph = files.load(folder / "build" / "net.onnx")
        if not is_wide:
            reference = Session(emulated(graph))({"x": x})["y"]
            predicted = Session(emulated_plan(graph))({"x": x})["y"]
            cells.append(f"predicted {relative_error(predicted, reference):.1e}")
        if manifest.gpu:
            engine = trtbuild.Engine(folder / "build" / "net.json")
            error = relative_error(engine(x=x)["y"], reference)
            cells.append(f"{'fp32' if is_wide else 'fp16'} sums {error:.1e}")
            times.append(kernel_time(engine, x))
    if times:
        cells.append(f"time with fp32 sums {times[1] / times[0]:.2f}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    for name in parser.parse_args().layers:
        with tempfile.TemporaryDirectory() as scratch:
            print(examine(name, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
