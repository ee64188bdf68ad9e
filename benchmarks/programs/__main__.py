"""Takes three unchanged programs through `record`, `build` and `run`, and compares with torch.

    python -m benchmarks.programs [--small] [NAME...]

Without a GPU the plans are emulated, so only the errors are reported. With one, it needs
`nvidia-ml-py`. The last line is the host's time for a swapped call, apart from the plan itself.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch

import trtbuild
from benchmarks.measuring import TRTBUILD
from benchmarks.programs.running import ran
from trtbuild.accuracy.metrics import relative_error

PROGRAMS = ("diffusion", "segmentation", "sentiment")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=PROGRAMS, metavar="NAME")
    parser.add_argument("--small", action="store_true", help="narrow models, for a CPU")
    parser.add_argument("--samples", type=int, default=2, help="how many each build checks")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(Path(__file__).with_name(f"{name}.py"), folder)
            program = [f"{name}.py", *(["--small"] if options.small else [])]
            print(f"{name}: {compared(program, Path(folder), options.samples)}", flush=True)
    print(f"a swapped call: {overhead()}")


def compared(program: list[str], folder: Path, samples: int) -> str:
    has_gpu = torch.cuda.is_available()
    run = ["-m", "trtbuild", "run", *([] if has_gpu else ["--emulate"])]
    eager = ran(program, folder)
    trtbuild_in(folder, "record", *program)
    recipes = sorted(folder.glob("recipes/*.yaml"))
    trtbuild_in(folder, "build", *recipes, "--set", f"verify.max_samples={samples}")
    ran([*run, "--check", *program], folder)
    swapped = ran([*run, *program], folder)
    error = relative_error(swapped.result, eager.result)
    text = f"the final result is off by {error:.2g} (relative L2)"
    if has_gpu:
        text += f"; against eager, {swapped.against(eager)}"
    if has_gpu and program[0] == "diffusion.py":
        text += f"; against torch.compile, {swapped.against(ran([*program, '--compile'], folder))}"
    return text


def trtbuild_in(folder: Path, *words: object) -> None:
    subprocess.run([*TRTBUILD, *map(str, words)], cwd=folder, check=True, stdout=sys.stderr)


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
