"""Scores trtbuild on all that a library's own registry lists.

    python -m benchmarks.sweeps transformers transformers.tsv --jobs 2
    python -m benchmarks.sweeps timm timm.tsv
    python -m benchmarks.sweeps operators operators.tsv

A subject is `ok` if it builds and its graph agrees with torch on a call that the build did not
see. It is `refused` if trtbuild names a cause. These fail the run: `wrong`, `recovered` (it built
only without one of our optional steps), `traceback` (an internal error) and `hang`. One that torch
itself cannot run here is `skipped`, and not counted.

A run resumes from its table. Subjects run in forked processes, so this needs POSIX.
"""

from __future__ import annotations

import argparse
import csv
import importlib
import multiprocessing
import os
import random
import re
import sys
import sysconfig
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

import trtbuild
from benchmarks.sweeps.judging import Recovered, Skipped, Wrong, warm_up
from trtbuild.engine.library import load_tensorrt
from trtbuild.engine.worker import attempt, builder
from trtbuild.errors import InternalError
from trtbuild.targets.target import resolve

_SECONDS_A_SUBJECT = 300
_DIED = "the process died"
_FAILURES = ("wrong", "recovered", "traceback", "hang")


class Row(NamedTuple):
    name: str
    status: str
    seconds: str
    detail: str


def _run_here(job: Any, answer: type, timeout: float | None = None) -> Any:
    return builder.handle(load_tensorrt(job.module), job)


def _score(sweep: Any, name: str, isolated: bool, folder: Path, pipe: Any) -> None:
    if not isolated:  # starting TensorRT's own process would take longer than most subjects
        attempt.run_job = _run_here
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.environ["TRTBUILD_CACHE_DIR"] = str(folder / "cache")
    try:
        pipe.send(("ok", sweep.examine(name, folder)))
    except (Recovered, Skipped, Wrong) as verdict:
        pipe.send((type(verdict).__name__.lower(), str(verdict)))
    except Exception as error:
        if isinstance(error, InternalError) or not isinstance(error, trtbuild.TrtbuildError):
            pipe.send(("traceback", traceback.format_exc(limit=-4)))
        else:
            status = "wrong" if error.key == ("passes",) else "refused"  # our rewrite is at fault
            pipe.send((status, f"{error.what} FIX: {error.fix}"))


def scored(sweep: Any, names: list[str], jobs: int) -> Iterator[Row]:
    """Each has a process of its own, since it may crash, hang, or patch its library."""
    waiting, running, crashed = names[::-1], {}, set()
    while waiting or running:
        while waiting and len(running) < jobs:
            name, folder = waiting.pop(), tempfile.TemporaryDirectory()
            ours, theirs = multiprocessing.Pipe(duplex=False)
            arguments = sweep, name, name in crashed, Path(folder.name), theirs
            child = multiprocessing.get_context("fork").Process(target=_score, args=arguments)
            child.start()
            theirs.close()
            running[ours] = name, child, folder, time.monotonic()
        ready = wait(list(running), timeout=5)
        for pipe, (name, child, folder, started) in list(running.items()):
            seconds = time.monotonic() - started
            if pipe not in ready and seconds < _SECONDS_A_SUBJECT:
                continue
            try:
                status, detail = pipe.recv() if pipe in ready else ("hang", "")
            except EOFError:
                status, detail = "traceback", _DIED
            child.kill()
            child.join()
            folder.cleanup()
            del running[pipe]
            if detail == _DIED and name not in crashed:
                crashed.add(name)
                waiting.append(name)
            else:
                for place in (sysconfig.get_path("purelib"), folder.name):
                    detail = detail.replace(f"{place}/", "")
                yield Row(name, status, f"{seconds:.0f}", " ".join(detail.split()))


def drawn(library: str, count: int) -> list[str]:
    """Return a seeded sample of the subjects that pass on a CPU, for a run on a GPU."""
    with (
        Path(__file__).with_name("tables").joinpath(f"{library}.tsv").open(encoding="utf-8") as file
    ):
        passing = [name for name, status, *_ in csv.reader(file, "excel-tab") if status == "ok"]
    return random.Random(0).sample(passing, min(count, len(passing)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("library", choices=["transformers", "timm", "operators"])
    add("table", type=Path, help="one row a subject; those that it has are not run again")
    add("--again", default="", metavar="STATUS,...", help="redo the rows with these statuses")
    add("--match", default="", help="only the subjects whose name this regular expression finds")
    add("--sample", type=int, metavar="N", help="draw N of the published table's `ok` subjects")
    add("--jobs", type=int, default=1)
    args = parser.parse_args()

    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    sweep = importlib.import_module(f"{__package__}.of_{args.library}")
    rows: dict[str, Row] = {}
    with args.table.open("a+", newline="", encoding="utf-8", buffering=1) as file:
        file.seek(0)
        rows = {row[0]: Row(*row) for row in csv.reader(file, "excel-tab")}  # the last one counts
        done = {name for name, row in rows.items() if row.status not in args.again.split(",")}
        subjects = drawn(args.library, args.sample) if args.sample else sweep.subjects()
        names = [n for n in subjects if re.search(args.match, n) and n not in done]
        if names:
            warm_up()
            load_tensorrt(resolve("auto").module)
        for row in scored(sweep, names, args.jobs):
            rows[row.name] = row
            csv.writer(file, "excel-tab").writerow(row)
            print(f"{row.status}: {row.name} ({row.seconds} s) {row.detail[:400]}", flush=True)
    counts = Counter(row.status for row in rows.values())
    print(f"{counts['ok']} of {counts.total() - counts['skipped']} are ok: {dict(counts)}")
    sys.exit(any(counts[status] for status in _FAILURES))


if __name__ == "__main__":
    main()
