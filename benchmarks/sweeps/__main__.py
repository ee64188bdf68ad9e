"""Scores trtbuild on all that a library's own registry lists.

    python -m benchmarks.sweeps transformers transformers.tsv --jobs 2
    python -m benchmarks.sweeps timm timm.tsv
    python -m benchmarks.sweeps operators operators.tsv

A subject is `ok` if it builds and its graph agrees with torch on a call that the build did not
see. It is `refused` if trtbuild names a cause. These fail the run: `wrong`, `recovered` (it built
only without one of our optional steps), `traceback` (an internal error) and `hang`. One that torch
itself cannot run here is `skipped`, and not counted.

On a GPU, each build also runs its engine check, and `--sample` draws the subjects for that.

A run resumes from its table. Subjects run in forked processes, so this needs POSIX.
"""

from __future__ import annotations

import argparse
import csv
import random
import re
import sys
from collections import Counter
from pathlib import Path

import torch

from benchmarks.sweeps.scoring import Row, scored, sweep_of

_FAILURES = ("wrong", "recovered", "traceback", "hang")


def drawn(library: str, count: int) -> list[str]:
    """Return a seeded sample of the subjects that pass on a CPU, for a run on a GPU."""
    table = Path(__file__).with_name("tables") / f"{library}.tsv"
    with table.open(encoding="utf-8") as file:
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
    with args.table.open("a+", newline="", encoding="utf-8", buffering=1) as file:
        file.seek(0)
        rows = {row[0]: Row(*row) for row in csv.reader(file, "excel-tab")}  # the last one counts
        done = {name for name, row in rows.items() if row.status not in args.again.split(",")}
        subjects = (
            drawn(args.library, args.sample) if args.sample else sweep_of(args.library).subjects()
        )
        names = [n for n in subjects if re.search(args.match, n) and n not in done]
        for row in scored(args.library, names, args.jobs):
            rows[row.name] = row
            csv.writer(file, "excel-tab").writerow(row)
            print(f"{row.status}: {row.name} ({row.seconds} s) {row.detail[:400]}", flush=True)
    counts = Counter(row.status for row in rows.values())
    print(f"{counts['ok']} of {counts.total() - counts['skipped']} are ok: {dict(counts)}")
    sys.exit(any(counts[status] for status in _FAILURES))


if __name__ == "__main__":
    main()
