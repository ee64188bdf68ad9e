"""trtbuild against NVIDIA's Model Optimizer on pretrained ResNet-50 and MiniLM. Linux, no GPU.

    python benchmarks/quantization.py FOLDER --peer PYTHON [--only PART...] [--models MODEL...]

PYTHON is that of an environment with `nvidia-modelopt[onnx]`, transformers and TensorRT-RTX;
without it only trtbuild runs. Each route is a fresh process with an empty cache. Memory is the
peak of all its processes together.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import quantization_data as data
import yaml

from trtbuild.accuracy import metrics
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.session import Session
from trtbuild.graph import files, walk

PEER = str(Path(__file__).with_name("quantization_peer.py"))
SCORED = 240


@dataclass(frozen=True)
class Run:
    onnx: Path | None
    """None if it failed."""
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB" + ("" if self.onnx else ", FAILED")

    def over(self, other: Run) -> str:
        time, memory = self.seconds / other.seconds, self.megabytes / other.megabytes
        return f"time {time:.2f}, memory {memory:.2f}"


def run(command: list[Any], folder: Path, result: Path) -> Run:
    environment = os.environ | {"TRTBUILD_CACHE_DIR": str(folder / "cache")}
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
    peak = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        found = list(_memory(process.pid))
        peak = max([peak, sum(now for now, _ in found), *(most for _, most in found)])
        time.sleep(0.05)
    shutil.rmtree(folder / "cache", ignore_errors=True)
    _, status, usage = ended
    return Run(None if status else result, usage.ru_utime + usage.ru_stime, peak / 1024)


def _memory(pid: int) -> Iterator[tuple[int, int]]:
    """In kB, the resident memory of a process and of each descendant: now, and at its most."""
    with suppress(OSError, KeyError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        fields = {key: value for key, value, *_ in (f"{line} -".split() for line in lines)}
        yield int(fields["VmRSS:"]), int(fields["VmHWM:"])
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield from _memory(int(child))


@dataclass
class Comparison:
    model: str
    folder: Path
    python: str | None

    def accuracy(self) -> None:
        """Calibrated on 96 samples, and scored on 240 others under real rounding."""
        routes = {"int8": self.ours("int8", 96)}
        if self.model == "resnet50":
            limit = {"top_k": {"agreement": 0.98}}
            routes["int8, top_k 0.98"] = self.ours("int8", 256, "searched", verify=limit)
            methods = [("int8", "max"), ("int8", "entropy")]
        else:
            routes["fp8"] = self.ours("fp8", 96)
            methods = [("int8", "max"), ("fp8", "max")]
        for precision, method in methods if self.python else ():
            routes[f"peer {precision} {method}"] = self.peers(precision, method, 96)
        expected = self.outputs(self.onnx)
        for name, route in routes.items():
            self.report(name, route, self.score(route.onnx, expected) if route.onnx else "")

    def calibration(self) -> None:
        """From one fp32 ONNX file to an int8 one. `max` is the peer's cheapest method."""
        ours = {count: self.ours("int8", count) for count in (16, 160)}
        for count, own in ours.items():
            self.against(
                f"int8, {count} samples", own, self.python and self.peers("int8", "max", count)
            )
        self.report("160 samples over 16", ours[160].over(ours[16]))

    def build(self) -> None:
        """From the Hugging Face checkpoint to an fp16 plan, on 48 samples."""
        source = {"model": {"huggingface": data.HUB[self.model]}, "target": "rtx"}
        if self.model == "resnet50":
            source["inputs"] = {"pixel_values": {"shape": ["batch", 3, 224, 224]}}
        else:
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
        arguments = ["-m", "trtbuild", command, place / "net.yaml", "--out", place]
        return run([sys.executable, *arguments], place, place / "net.onnx")

    def peers(self, precision: str, method: str, count: int) -> Run:
        out = self.place(f"peer-{precision}-{method}-{count}") / "net.onnx"
        arguments = ["quantize", self.onnx, self.samples(count), precision, method, out]
        return run([self.python, PEER, *arguments], out.parent, out)

    @cached_property
    def onnx(self) -> Path:
        """What torch.onnx.export writes."""
        if not (path := self.place("source") / "net.onnx").exists():
            run([sys.executable, PEER, "export", self.model, path], path.parent, path)
        return path

    def samples(self, count: int) -> Path:
        return data.write(self.model, count, self.place(f"samples-{count}"))

    def outputs(self, onnx: Path) -> Any:
        """One row for each image or token."""
        session = Session(emulated(files.load(onnx)))
        results = (session(each) for each in data.samples(self.model, SCORED, unseen=True))
        return np.concatenate(
            [y.reshape(-1, y.shape[-1]) for each in results for y in each.values()]
        )

    def score(self, onnx: Path, expected: Any) -> str:
        actual = self.outputs(onnx)
        if self.model == "resnet50":
            value, ops = (
                f"top-1 {metrics.top_k_agreement(actual, expected, 1, -1):.1%}",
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
        self.report(name, own, *([f"peer {peer}", own.over(peer)] if isinstance(peer, Run) else []))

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
