"""Takes three unchanged programs through `record`, `build` and `run`, and compares with torch.

    python -m benchmarks.programs [--small] [NAME...]

Without a GPU the plans are emulated, so only the errors are reported. The last line is the host's
time for a swapped call, apart from the plan itself.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch

import trtbuild

PROGRAMS = ("diffusion", "segmentation", "sentiment")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=PROGRAMS, metavar="NAME")
    parser.add_argument("--small", action="store_true", help="narrow models, for a CPU")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(Path(__file__).with_name(f"{name}.py"), folder)
            program = [f"{name}.py", *(["--small"] if options.small else [])]
            print(f"{name}: {compared(program, Path(folder))}", flush=True)
    print(f"a swapped call: {overhead()}")


def compared(program: list[str], folder: Path) -> str:
    def python(*words: object) -> tuple[np.ndarray, float]:
        """Return a command's result, and the seconds of its last, warmed-up round."""
        command = [sys.executable, *map(str, words)]
        subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
        return np.load(folder / "result.npy"), json.loads((folder / "seconds.json").read_text())[-1]

    has_gpu = torch.cuda.is_available()
    run = ["-m", "trtbuild", "run", *([] if has_gpu else ["--emulate"])]
    expected, eager = python(*program)
    python("-m", "trtbuild", "record", *program)
    python("-m", "trtbuild", "build", *sorted(folder.glob("recipes/*.yaml")))
    python(*run, "--check", *program)
    actual, swapped = python(*run, *program)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    text = f"the final result is off by {error:.2g} (relative L2)"
    if has_gpu:
        text += f"; {eager / swapped:.2f} times as fast as eager"
    if has_gpu and program[0] == "diffusion.py":
        text += f", and {python(*program, '--compile')[1] / swapped:.2f} times torch.compile"
    return text


@torch.no_grad()
def overhead() -> str:
    """Time a swapped call whose plan does nothing, against the same call in eager torch."""
    model, x = torch.nn.Linear(8, 8).eval(), torch.ones(2, 8)
    fast = trtbuild.compile(model, [x], emulate=True)
    outputs = {"output": fast(x)}
    fast.forward.swap.plans[0]._run = lambda _: outputs
    swapped, eager = (
        min(timeit.repeat(lambda m=m: m(x), number=2000)) / 2000 for m in (fast, model)
    )
    return (
        f"{1e6 * swapped:.0f} µs on the host, {swapped / eager:.1f} times an eager nn.Linear call"
    )


if __name__ == "__main__":
    main()
