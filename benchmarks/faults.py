"""How many faults the checks catch, and how often they fail a right model. No GPU is needed.

    python benchmarks/faults.py FOLDER [damage] [judge] [alarms] [--only MODEL...]

`damage` writes mutants of each model's final graph into FOLDER, `judge` hands them to the check
that the model's build ran, and `alarms` builds the undamaged models over ten seeds. To measure
another trtbuild on the same mutants, run `judge` with that one on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_graphsurgeon as gs
from faults_damage import KINDS, Victim
from faults_oracle import MATTERS, Oracle
from faults_subjects import SUBJECTS, Subject

import trtbuild
from trtbuild.accuracy.check import Checker, Mismatch
from trtbuild.accuracy.emulation import emulated
from trtbuild.accuracy.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.verdict import DEFAULT_TOLERANCE, Limits
from trtbuild.graph import files, skeleton

PRECISIONS = ("fp32", "fp16")
EACH_KIND = 5
SEEDS = 10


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
        except Mismatch:
            return True
        return False


def export(recipe: Path, precision: str) -> tuple[Any, list[Check]]:
    """The manifest, and the checks that were made. The last one is that of the final graph."""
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


def mutants(subject: Subject, graph: gs.Graph, seed: int) -> Iterator[tuple[str, str, gs.Graph]]:
    """Only those that run at the opt shape and keep its shapes, as any check sees the others."""
    rng = np.random.default_rng(seed)
    example = subject.draw(rng, subject.opt)
    victim = Victim(graph, example, rng)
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


def damage(folder: Path, subjects: Sequence[Subject], seed: int) -> None:
    for subject in subjects:
        recipe, records = subject.write(folder / subject.name, seed), []
        oracle = Oracle(subject, recipe.with_suffix(".onnx"))
        for number, precision in enumerate(PRECISIONS, 2 * seed):
            graph, tolerance = export(recipe, precision)[1][-1].graph, DEFAULT_TOLERANCE[precision]
            if oracle.severity(graph, tolerance) > MATTERS:
                print(f"{subject.name} in {precision} is wrong with no damage, so it is left out")
                continue
            for kind, what, mutant in mutants(subject, graph, number):
                files.save(mutant, recipe.with_name(name := f"{len(records)}.onnx"))
                record = {"file": name, "precision": precision, "kind": kind, "what": what}
                records.append(record | {"severity": oracle.severity(mutant, tolerance)})
        recipe.with_name("mutants.json").write_text(json.dumps(records, indent=1))


def judge(folder: Path, subjects: Sequence[Subject], _: int) -> None:
    caught, counted = Counter[str](), Counter[str]()
    for subject in subjects:
        records = json.loads((folder / subject.name / "mutants.json").read_text())
        for precision in PRECISIONS:
            try:
                check = export(folder / subject.name / "net.yaml", precision)[1][-1]
            except trtbuild.TrtbuildError as error:
                print(f"{subject.name} in {precision} fails undamaged, so it is left out: {error}")
                continue
            for each in (r for r in records if r["precision"] == precision and r["severity"] > 1):
                is_caught = check.catches(files.load(folder / subject.name / each["file"]))
                matters = each["severity"] > MATTERS
                rows = ["all", precision, each["kind"]] if matters else ["(marginal, not counted)"]
                counted.update(rows)
                caught.update(rows if is_caught else ())
                if matters and not is_caught:
                    print(f"missed in {subject.name}: {each}", flush=True)
    print("| Mutants | Counted | Caught |\n|---|---|---|")
    for row, count in sorted(counted.items()):
        print(f"| {row} | {count} | {caught[row]} ({caught[row] / count:.1%}) |")


def alarms(folder: Path, subjects: Sequence[Subject], first: int) -> None:
    """A fallback is needless if the oracle finds the graph from before the search right."""
    totals, shares = Counter[str](), []
    for subject in subjects:
        for seed in range(first, first + SEEDS):
            recipe = subject.write(folder / "undamaged", seed)
            for precision in PRECISIONS:
                totals["builds"] += 1
                try:
                    manifest, checks = export(recipe, precision)
                except trtbuild.TrtbuildError as error:
                    totals["false alarms"] += 1
                    print(f"{subject.name}, seed {seed}, {precision}: {error}", flush=True)
                    continue
                if report := manifest.precision:
                    shares.append(report.compute_share.get("fp16", 0))
                if report and report.trials:
                    unsearched = next(each.graph for each in checks if each.stage == "precision")
                    oracle = Oracle(subject, recipe.with_suffix(".onnx"))
                    severity = oracle.severity(unsearched, DEFAULT_TOLERANCE["fp16"])
                    totals["needed fallbacks" if severity > 1 else "needless fallbacks"] += 1
                    found = f"{shares[-1]:.0%} in fp16; with no search {severity:.2f} tolerances"
                    print(f"{subject.name}, seed {seed}: {found}", flush=True)
    for row in ("builds", "false alarms", "needed fallbacks", "needless fallbacks"):
        print(f"{row}: {totals[row]}")
    print(f"compute in fp16: mean {statistics.fmean(shares):.1%}, least {min(shares):.1%}")


def main() -> None:
    steps = {step.__name__: step for step in (damage, judge, alarms)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(steps))
    parser.add_argument("--only", nargs="+", choices=[subject.name for subject in SUBJECTS])
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the mutants")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - steps.keys():
        parser.error(f"there is no step {unknown.pop()}; choose from {', '.join(steps)}")
    subjects = [each for each in SUBJECTS if each.name in (arguments.only or [each.name])]
    for name in arguments.steps or steps:
        steps[name](arguments.folder.resolve(), subjects, arguments.seed)


if __name__ == "__main__":
    main()
