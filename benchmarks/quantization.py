"""trtbuild against NVIDIA's Model Optimizer on pretrained ResNet-50 and MiniLM. Linux, no GPU.

    python benchmarks/quantization.py FOLDER --peer PYTHON [--only PART...] [--models MODEL...]

PYTHON is that of an environment with `nvidia-modelopt[onnx]`, transformers and TensorRT-RTX;
without it only trtbuild runs. Each route is a fresh process with an empty cache. Memory is the
peak of all its processes together.
"""

from __future__ import annotations

import argparse
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import quantization_data as data
import yaml
from measuring import TRTBUILD, Cost, cost_of

from trtbuild.accuracy import metrics
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import walk
from trtbuild.graph.io import files

PEER = str(Path(__file__).with_name("quantization_peer.py"))
SCORED = 240


class Run(NamedTuple):
    onnx: Path
    cost: Cost


def run(command: list[Any], folder: Path, result: Path) -> Run:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return Run(result, cost_of(command, folder))


@dataclass
class Comparison:
    model: str
    folder: Path
    python: str | None

    def accuracy(self) -> None:
        """Calibrate on 96 samples, and score on 240 others under real rounding."""
        routes = {"int8": self.ours("int8", 96)}
        if self.model == "resnet50":
            limit = {"top_k": {"agreement": 0.96}}
            routes["int8, top_k 0.96"] = self.ours("int8", 256, "searched", verify=limit)
            methods = [("int8", "max"), ("int8", "entropy")]
        else:
            routes["fp8"] = self.ours("fp8", 96)
            methods = [("int8", "max"), ("fp8", "max")]
        if self.python:
            for precision, method in methods:
                routes[f"peer {precision} {method}"] = self.peers(precision, method, 96)
        expected = self.outputs(self.onnx)
        for name, route in routes.items():
            score = self.score(route.onnx, expected) if route.cost.succeeded else ""
            self.report(name, route.cost, score)

    def calibration(self) -> None:
        """Measure converting an fp32 ONNX file to int8. `max` is the peer's cheapest method.

        The peer has no accuracy search, so ours gets limits that start none. Both round plainly.
        """
        limits = {"metric": "trtbuild.accuracy.metrics:relative_error", "tolerance": 1}
        keys: dict[str, Any] = {"verify": limits, "calibration": {"rounding": "nearest"}}
        ours = {count: self.ours("int8", count, **keys) for count in (16, 160)}
        for count, own in ours.items():
            self.against(
                f"int8, {count} samples", own, self.python and self.peers("int8", "max", count)
            )
        self.report("160 samples over 16", ours[160].cost.over(ours[16].cost))

    def build(self) -> None:
        """Measure building an fp16 plan from the Hugging Face checkpoint, on 48 samples."""
        source = {"model": {"huggingface": data.HUB[self.model]}, "target": "rtx"}
        if self.model == "resnet50":
            source["inputs"] = {"pixel_values": {"shape": ["batch", 3, 224, 224]}}
        else:
            source["inputs"] = {"token_type_ids": {"value": 0}}  # the peer's graph has none either
            source["outputs"] = ["last_hidden_state"]
        own, place = self.ours("fp16", 48, command="build", **source), self.place("peer-fp16")
        command = [self.python, PEER, "build", self.model, self.samples(48), place]
        self.against("fp16 plan", own, self.python and run(command, place, place / "fp16.onnx"))

    def ours(
        self, precision: str, count: int, label: str = "", command: str = "export", **keys: Any
    ) -> Run:
        place = self.place(f"{precision}-{count}{label}")
        recipe = {"profiles": data.PROFILES[self.model], "precision": precision} | keys
        recipe["model"] = keys.get("model") or {"onnx": str(self.onnx)}
        (place / "net.yaml").write_text(yaml.safe_dump(recipe | {"data": str(self.samples(count))}))
        arguments = [command, place / "net.yaml", "--out", place]
        return run([*TRTBUILD, *arguments], place, place / "net.onnx")

    def peers(self, precision: str, method: str, count: int) -> Run:
        out = self.place(f"peer-{precision}-{method}-{count}") / "net.onnx"
        arguments = ["quantize", self.onnx, self.samples(count), precision, method, out]
        return run([self.python, PEER, *arguments], out.parent, out)

    @cached_property
    def onnx(self) -> Path:
        """The fp32 file that torch.onnx.export writes."""
        if not (path := self.place("source") / "net.onnx").exists():
            run([sys.executable, PEER, "export", self.model, path], path.parent, path)
        return path

    def samples(self, count: int) -> Path:
        return data.write(self.model, count, self.place(f"samples-{count}"))

    def outputs(self, onnx: Path) -> Any:
        """Return the outputs on the unseen samples, with one row for each image or token."""
        session = Session(emulated(files.load(onnx)))
        results = (session(each) for each in data.samples(self.model, SCORED, unseen=True))
        return np.concatenate(
            [y.reshape(-1, y.shape[-1]) for each in results for y in each.values()]
        )

    def score(self, onnx: Path, expected: Any) -> str:
        actual = self.outputs(onnx)
        if self.model == "resnet50":
            value, ops = (
                f"top-1 {metrics.keeps_best_class(actual, expected, 1, -1).mean():.1%}",
                ("Conv", "Gemm"),
            )
        else:
            value, ops = f"token cosine {metrics.cosine(actual, expected, -1):.4f}", ("MatMul",)
        layers = [node.inputs[1] for node in files.load(onnx).nodes if node.op in ops]
        quantized = sum(not _is_computed(w) for w in layers if walk.producer(w, "DequantizeLinear"))
        return (
            f"{value}, {quantized} of {sum(not _is_computed(w) for w in layers)} weights quantized"
        )

    def against(self, name: str, own: Run, peer: Run | str | None) -> None:
        ratios = [f"peer {peer.cost}", own.cost.over(peer.cost)] if isinstance(peer, Run) else []
        self.report(name, own.cost, *ratios)

    def report(self, *cells: object) -> None:
        print(self.model, *cells, sep=" | ", flush=True)

    def place(self, name: str) -> Path:
        (path := self.folder / self.model / name).mkdir(parents=True, exist_ok=True)
        return path


def _is_computed(tensor: Any) -> bool:
    while node := walk.producer(tensor, "QuantizeLinear", "DequantizeLinear", "Cast", "Transpose"):
        tensor = node.inputs[0]
    return walk.constant(tensor) is None


def main() -> None:
    parts = ["accuracy", "calibration", "build"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=list(data.HUB), default=list(data.HUB))
    options = parser.parse_args()
    for part in options.only:
        for model in options.models:
            getattr(Comparison(model, options.folder.absolute(), options.peer), part)()


if __name__ == "__main__":
    main()
