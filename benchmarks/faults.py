"""How many faults the checks catch, and how often they fail a right model. No GPU is needed.

    python benchmarks/faults.py FOLDER [damage] [judge] [alarms] [--only MODEL...] [--jobs N]

`damage` writes mutants of each model's final graph into FOLDER, `judge` hands them to the check
that the model's build ran, and `alarms` builds the undamaged models over ten seeds. Each step
saves its result for each model, so a run that was stopped goes on where it was. To measure
another trtbuild on the same mutants, put it on PYTHONPATH and give `judge` a new `--label`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_graphsurgeon as gs
from faults_damage import KINDS, Victim
from faults_oracle import MATTERS, Oracle, through
from faults_subjects import SUBJECTS, Subject

import trtbuild
from trtbuild.accuracy.check import Checker
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE, Limits
from trtbuild.graph.io import files, skeleton
from trtbuild.records.build_view import BuildView

EACH_KIND = 5
SEEDS = 10

Row = dict[str, Any]
Step = Callable[[Path, Subject, int], Iterator[Row]]


@dataclass(frozen=True)
class Check:
    """One call of the checker in a real build."""

    checker: Checker
    stage: Any
    graph: gs.Graph
    limits: Limits

    def catches(self, graph: gs.Graph) -> bool:
        try:
            self.checker.check(self.stage, graph, self.limits)
        except trtbuild.AccuracyError:
            return True
        return False


def export(recipe: Path, precision: str) -> tuple[Any, list[Check]]:
    """Export a recipe, and return its manifest and the checks that were made."""
    checks, check = [], Checker.check

    def recorded(checker: Checker, stage: Any, graph: gs.Graph, limits: Limits) -> Any:
        checks.append(Check(checker, stage, skeleton.copy(graph), limits))
        return check(checker, stage, graph, limits)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRTBUILD_CACHE_DIR=f"{folder}/cache"),
        mock.patch.object(Checker, "check", recorded),
    ):
        loaded = trtbuild.load_recipe(recipe, {"precision": precision})
        return trtbuild.export(loaded, f"{folder}/build"), checks


def final_checks(checks: Sequence[Check]) -> list[Check]:
    """Return the check of each part's final graph, in the order in which the parts run."""
    lowered = (each for each in checks if each.stage != "export")
    return list({tuple(t.name for t in each.graph.outputs): each for each in lowered}.values())


def mutants(
    subject: Subject, parts: Sequence[gs.Graph], seed: int
) -> Iterator[tuple[str, str, gs.Graph]]:
    """Damage the last of `parts`, in ways that run at the opt shape and keep its shapes."""
    rng, graph = np.random.default_rng(seed), parts[-1]
    example = through([Session(emulated(g)) for g in parts[:-1]], subject.draw(rng, subject.opt))
    victim = Victim(graph, example, subject.state, rng)
    for kind in KINDS:
        places, found = list(kind(victim)), 0
        for index in rng.permutation(len(places)):
            what, make = places[index]
            with suppress(CannotLoad, RunFailed):
                outputs = Session(emulated(mutant := make()))(example)
                if all(outputs[t.name].shape == victim.shape(t) for t in graph.outputs):
                    yield kind.__name__.replace("_", " "), what, mutant
                    if (found := found + 1) == EACH_KIND:
                        break


def damage(folder: Path, subject: Subject, seed: int) -> Iterator[Row]:
    recipe, names = subject.write(folder, seed), (f"{n}.onnx" for n in itertools.count())
    oracle = Oracle(subject, recipe.with_suffix(".onnx"))
    for number, precision in enumerate(subject.precisions, 3 * seed):
        parts = [check.graph for check in final_checks(export(recipe, precision)[1])]
        tolerance = DEFAULT_TOLERANCE[precision]
        if oracle.severity(parts, tolerance) > MATTERS:
            yield {"precision": precision, "problem": "it is wrong with no damage"}
            continue
        for part in range(len(parts)):
            for kind, what, mutant in mutants(subject, parts[: part + 1], number):
                files.save(mutant, folder / (name := next(names)))
                row = {
                    "file": name,
                    "precision": precision,
                    "part": part,
                    "kind": kind,
                    "what": what,
                }
                damaged = [*parts[:part], mutant, *parts[part + 1 :]]
                yield row | {"severity": oracle.severity(damaged, tolerance)}


def judge(folder: Path, subject: Subject, seed: int) -> Iterator[Row]:
    rows = saved(damage, folder, subject, seed)
    for precision in subject.precisions:
        try:
            checks = final_checks(export(folder / "net.yaml", precision)[1])
        except trtbuild.TrtbuildError as error:
            yield {"precision": precision, "problem": f"it fails undamaged: {error}"}
            continue
        for row in rows:
            if row["precision"] == precision and row.get("severity", 0) > 1:
                caught = checks[row["part"]].catches(files.load(folder / row["file"]))
                yield row | {"caught": caught}


def alarms(folder: Path, subject: Subject, first: int) -> Iterator[Row]:
    for seed in range(first, first + SEEDS):
        recipe = subject.write(folder / "undamaged", seed)
        for precision in subject.precisions:
            row: Row = {"seed": seed, "precision": precision}
            try:
                manifest, checks = export(recipe, precision)
            except trtbuild.TrtbuildError as error:
                yield row | {"problem": str(error)}
                continue
            if left_out := [each for part in BuildView(manifest).parts for each in part.left_out]:
                row["problem"] = str(left_out[0])
            if (report := manifest.precision) and precision == "fp16":
                row["share"] = report.compute_share.get("fp16", 0)
            if report and report.trials and precision == "fp16":
                unsearched = next(each.graph for each in checks if each.stage == "precision")
                oracle = Oracle(subject, recipe.with_suffix(".onnx"))
                row["unsearched"] = oracle.severity([unsearched], DEFAULT_TOLERANCE["fp16"])
            yield row


def saved(step: Step, folder: Path, subject: Subject, seed: int, label: str = "") -> list[Row]:
    """Return the rows of one step on one model. The step runs only if they are not yet saved."""
    path = folder / f"{step.__name__}{'' if step is damage else label}.json"
    if not path.exists():
        rows = [{"model": subject.name} | row for row in step(folder, subject, seed)]
        path.with_suffix(".part").write_text(json.dumps(rows, indent=1))
        path.with_suffix(".part").rename(path)
    return json.loads(path.read_text())


def print_caught(rows: Sequence[Row]) -> None:
    caught, counted = Counter[str](), Counter[str]()
    for row in (each for each in rows if "caught" in each):
        matters = row["severity"] > MATTERS
        titles = ["all", row["precision"], row["kind"]] if matters else ["(marginal, not counted)"]
        counted.update(titles)
        caught.update(titles if row["caught"] else ())
        if matters and not row["caught"]:
            print(f"missed: {row}")
    print("| Mutants | Counted | Caught |\n|---|---|---|")
    for title, count in sorted(counted.items()):
        print(f"| {title} | {count} | {caught[title]} ({caught[title] / count:.1%}) |")


def print_alarms(rows: Sequence[Row]) -> None:
    """Print the false alarms. A fallback is needless if the graph was right before the search."""
    searched = [row for row in rows if "unsearched" in row]
    shares = [row["share"] for row in rows if "share" in row]
    for row in searched:
        print(f"fell back: {row}")
    print(f"builds: {len(rows)}, false alarms: {sum('problem' in row for row in rows)}")
    needless = sum(row["unsearched"] <= 1 for row in searched)
    print(f"fallbacks: {len(searched)}, of which needless: {needless}")
    print(f"compute in fp16: mean {statistics.fmean(shares):.1%}, least {min(shares):.1%}")


def _run(step: Step, arguments: argparse.Namespace, name: str) -> list[Row]:
    subject = next(each for each in SUBJECTS if each.name == name)
    folder = arguments.folder.resolve() / f"{name}-{arguments.seed}"
    return saved(step, folder, subject, arguments.seed, arguments.label)


def main() -> None:
    steps = {step.__name__: step for step in (damage, judge, alarms)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(steps))
    parser.add_argument("--only", nargs="+", choices=[subject.name for subject in SUBJECTS])
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the mutants")
    parser.add_argument("--label", default="", help="keeps another trtbuild's results apart")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - steps.keys():
        parser.error(f"there is no step {unknown.pop()}; choose from {', '.join(steps)}")
    names = arguments.only or [subject.name for subject in SUBJECTS]
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        for step in (steps[name] for name in arguments.steps or steps):
            rows = [
                row for part in pool.imap(partial(_run, step, arguments), names) for row in part
            ]
            for row in (each for each in rows if "problem" in each):
                print(f"{step.__name__}: {row}")
            if step is not damage:
                (print_caught if step is judge else print_alarms)(rows)


if __name__ == "__main__":
    main()
