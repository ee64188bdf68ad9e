"""How the cost of a build grows, and what it costs when there is nothing to do. Linux, no GPU.

    python benchmarks/scale.py [weights] [decoder] [nodes] [samples] [recipes] [waiting]

`weights` needs 8 GB of memory and 12 GB of disk, and `decoder` twice that.
"""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import yaml
from measuring import TRTBUILD, Cost, cost_of

WIDE = 4096
# Each model has about 2.4 GB of fp32. The pass `layer_widths` transposes weights of the second.
WIDTHS = {"one width": [WIDE] * 37, "two widths": [WIDE, WIDE, 2 * WIDE] * 7 + [WIDE]}
LARGE_DECODER = """
import transformers as hf

sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
config = hf.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4)
hf.LlamaForCausalLM(config).save_pretrained("model")
"""
LARGE_MODEL = """
from itertools import pairwise
from torch import nn
def make():
    blocks = ([nn.Linear(a, b), nn.LayerNorm(b), nn.ReLU()] for a, b in pairwise({}))
    return nn.Sequential(*sum(blocks, [])).eval()
"""
PROFILES = [{"batch": [1, 4, 8]}]


def write_recipe(folder: Path, **keys: Any) -> None:
    recipe = {"model": {"onnx": "net.onnx"}, "profiles": PROFILES, "precision": "fp16"} | keys
    (folder / "net.yaml").write_text(yaml.safe_dump(recipe))


def write_chain(path: Path, blocks: int, width: int) -> None:
    """Write residual blocks of five nodes, with a weight each and one constant that all share."""
    nodes = "".join(
        f" a{n} = MatMul(x{n}, w{n}) b{n} = Tanh(a{n}) c{n} = Mul(b{n}, gain)"
        f" d{n} = Add(c{n}, x{n}) x{n + 1} = Softsign(d{n})"
        for n in range(blocks)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> main (float[batch, {width}] x0) '
        f"=> (float[batch, {width}] x{blocks}) <float gain = {{0.5}}> {{ {nodes} }}"
    )
    rng = np.random.default_rng(0)
    for n in range(blocks):
        weight = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{n}"))
    onnx.save(model, path)


def run(folder: Path, *arguments: str) -> Cost:
    cost = cost_of([*TRTBUILD, *arguments], folder)
    if not cost.succeeded:
        print((folder / "log.txt").read_text()[-2000:], file=sys.stderr)
    return cost


def tenfold(root: Path, unit: str, few: int, measure: Callable[[Path, int], Cost]) -> None:
    costs = []
    for count in (few, 10 * few):
        costs.append(measure(Path(tempfile.mkdtemp(dir=root)), count))
        print(f"{count} {unit}: {costs[-1]}", flush=True)
    print(f"ten times the {unit}: {costs[1].over(costs[0])}")


def weights(root: Path) -> None:
    for name, widths in WIDTHS.items():
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            (folder := Path(scratch)).joinpath("large.py").write_text(LARGE_MODEL.format(widths))
            inputs = {"input": {"shape": ["batch", WIDE]}}
            write_recipe(folder, model={"torch": "large.py:make"}, inputs=inputs)
            cost = run(folder, "build", "net.yaml")
        megabytes = 4 * sum(a * b for a, b in itertools.pairwise(widths)) / 1e6
        print(f"{name}, {megabytes:.0f} MB: {cost}, {cost.megabytes / megabytes:.2f} times that")


def decoder(folder: Path) -> None:
    """Measure the build of a decoder with TinyLlama's sizes and random weights."""
    subprocess.run([sys.executable, "-c", LARGE_DECODER], cwd=folder, check=True)
    profiles = [{"batch": 1, "sequence": [1, 16, 32]}]
    write_recipe(
        folder, model={"huggingface": "model"}, kv_cache={"length": 128}, profiles=profiles
    )
    megabytes = sum(each.stat().st_size for each in folder.glob("model/*.safetensors")) / 1e6
    cost = run(folder, "build", "net.yaml")
    print(f"a decoder of {megabytes:.0f} MB: {cost}, {cost.megabytes / megabytes:.2f} times that")


def nodes(root: Path) -> None:
    def measure(folder: Path, count: int) -> Cost:
        write_chain(folder / "net.onnx", count // 5, 8)
        write_recipe(folder)
        return run(folder, "export", "net.yaml")

    tenfold(root, "nodes", 5000, measure)


def samples(root: Path) -> None:
    def measure(folder: Path, count: int) -> Cost:
        write_chain(folder / "net.onnx", 8, 512)
        np.save(folder / "x.npy", np.random.default_rng(0).standard_normal((count, 512), "float32"))
        write_recipe(folder, precision="int8", data="x.npy")
        return run(folder, "export", "net.yaml")

    tenfold(root, "samples", 1000, measure)


def recipes(root: Path) -> None:
    def measure(folder: Path, count: int) -> Cost:
        write_recipe(folder)
        for n in range(count):
            write_chain(folder / f"{n}.onnx", 1, n + 1)
            (folder / f"{n}.yaml").write_text(f"extends: net.yaml\nmodel: {{onnx: {n}.onnx}}")
        return run(folder, "export", *(f"{n}.yaml" for n in range(count)))

    tenfold(root, "recipes", 30, measure)


def waiting(folder: Path) -> None:
    """Time start-up and an unchanged build on the wall clock, so the machine should be idle."""
    recipe = Path(__file__).parents[1] / "configs" / "resnet50.yaml"
    rebuild = [*TRTBUILD, "build", str(recipe), "--cache-dir", "cache"]
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "trtbuild --help": [*TRTBUILD, "--help"],
        "an unchanged build of ResNet-50": rebuild,
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for name, command in [*commands.items()] * 10:
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.3f} s, {median / medians['python -c pass']:.1f} times Python's")


PARTS = {part.__name__: part for part in (weights, decoder, nodes, samples, recipes, waiting)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))
