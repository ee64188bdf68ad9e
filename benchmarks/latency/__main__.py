"""The latency of trtbuild's plans against three peers, in one run on one GPU.

    python -m benchmarks.latency results.jsonl [MODEL...]

Every route is prepared in a process of its own, all at once, and then timed one at a time. It needs
`nvidia-modelopt[onnx]` and diffusers, and for all models about 100 GB of memory.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from pathlib import Path

import torch

from benchmarks import networks
from benchmarks.latency import report, routes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path, help="one line of JSON is added for each figure")
    parser.add_argument("models", nargs="*", default=list(networks.ARCHITECTURES))
    parser.add_argument("--minutes", type=float, default=120, help="then time what is ready")
    args = parser.parse_args()

    work = [(route, model) for route in routes.ROUTES for model in args.models]
    context, deadline = multiprocessing.get_context("spawn"), time.time() + 60 * args.minutes
    barrier = context.Barrier(len(work))
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ[name] = "1"  # the routes fill the cores as it is
    processes = [
        context.Process(target=routes.run, args=(*each, args.results, barrier, deadline))
        for each in work
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    report.print_tables(args.results)


if __name__ == "__main__":
    main()
