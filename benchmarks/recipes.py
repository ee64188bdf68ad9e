"""How the command line's time grows with the number of recipes in one call.

    python benchmarks/recipes.py 30 300

Each recipe has a small ONNX file of its own. The figures are CPU seconds, start-up included.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx.parser

MODEL = """<ir_version: 10, opset_import: ["": 20]>
main (float[batch, {width}] x) => (float[batch, {width}] y) {{ y = Relu(x) }}"""
STEPS = {
    "build --check": ["build", "--check"],
    "export": ["export"],
    "export, unchanged": ["export"],
}


def measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "base.yaml").write_text("profiles: [{batch: [1, 4, 8]}]")
        for index in range(count):
            model = onnx.parser.parse_model(MODEL.format(width=index + 1))
            onnx.save(model, Path(scratch, f"{index}.onnx"))
            recipe = f"extends: base.yaml\nmodel: {{onnx: {index}.onnx}}"
            Path(scratch, f"{index}.yaml").write_text(recipe)
        shared = [*(f"{index}.yaml" for index in range(count)), "-q", "--cache-dir", "cache"]
        return {step: cpu_seconds([*words, *shared], scratch) for step, words in STEPS.items()}


def cpu_seconds(arguments: list[str], folder: str) -> float:
    before = os.times()
    subprocess.run([sys.executable, "-m", "trtbuild", *arguments], cwd=folder, check=True)
    after = os.times()
    return after.children_user + after.children_system - sum(before[2:4])


def main(few: int = 30, many: int = 300) -> None:
    small, large = measure(few), measure(many)
    print(f"| Command | {few} recipes | {many} recipes | Ratio |\n|---|---|---|---|")
    for step in STEPS:
        ratio = large[step] / small[step]
        print(f"| `{step}` | {small[step]:.1f} s | {large[step]:.1f} s | {ratio:.1f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
