"""Builds and runs subgraphs of a model, to see which of them reproduce a TensorRT bug."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import background, progress, stopwatch
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.emulation import emulated, session_for_tensors
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import check_cases
from trtbuild.diagnosis.subgraphs import Subgraph
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuildJob, RunJob
from trtbuild.errors import TrtbuildError
from trtbuild.graph.io import files
from trtbuild.graph.sizes import shapes
from trtbuild.passes import repairs
from trtbuild.pipeline.checks.plan_runs import run_on_the_gpu
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.records.manifest import PlanProfile


class TrialResult(Enum):
    RIGHT = auto()
    WRONG = auto()
    UNKNOWN = auto()
    """The subgraph could not be built or run, so it is unknown whether its results are right."""


class OutOfTime(Exception):
    """Raised when the search for a TensorRT bug's workaround has used up `verify.max_seconds`."""


@dataclass(frozen=True)
class Trial:
    piece: Subgraph
    forms: Mapping[str, RepairForm] = field(default_factory=dict)
    """The workarounds to apply to the subgraph, by node name."""


@dataclass
class BuildTrials:
    """Tests whether TensorRT can build subgraphs, using the whole graph's builder options."""

    job: BuildJob
    scratch: Path
    deadline: float
    """The time on the monotonic clock after which no trial starts."""
    at_once: int = 1
    count: int = 0

    def first(self, wanted: TrialResult, trials: Sequence[Trial]) -> int | None:
        """Return the index of the first trial with the `wanted` result, if any has it.

        Up to `at_once` trials run in parallel. Those after the one that is found are cancelled.
        """
        done = 0
        while done < len(trials):
            with closing(self._results(trials[done : done + self.at_once])) as results:
                for result in results:
                    if result is wanted:
                        return done
                    done += 1
        return None

    def _results(self, trials: Sequence[Trial]) -> Generator[TrialResult]:
        """Run trials in parallel, and yield their results in order.

        If one fails to run, the GPU may lack the memory for several plans. Then its result and the
        later ones are left out, and from then on trials run one at a time.
        """
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        with ExitStack() as running:
            work = (partial(self._run, each, seconds) for each in trials)
            tasks = [running.enter_context(background.Task(each)) for each in work]
            for trial, task in zip(trials, tasks, strict=True):
                self._announce(trial)
                try:
                    result = task.result()
                except TrtbuildError as error:
                    if time.monotonic() >= self.deadline:
                        raise OutOfTime from error
                    if len(trials) > 1:
                        self.at_once = 1
                        return
                    result = TrialResult.UNKNOWN
                yield result

    def _announce(self, trial: Trial) -> None:
        self.count += 1
        what, size = "repairing" if trial.forms else "locating", len(trial.piece.graph.nodes)
        progress.step(f"{what} TensorRT's fault: trial {self.count}, {size} nodes")

    @stopwatch.stage("repair")  # The time spent waiting for a task counts for no stage.
    def _run(self, trial: Trial, seconds: float) -> TrialResult:
        piece = trial.piece
        if not piece.graph.outputs or piece.profiles is None:
            return TrialResult.UNKNOWN
        profiles = tuple(PlanProfile(dimensions=each) for each in piece.profiles if each)
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            paths = {"onnx": Path(folder, "piece.onnx"), "plan": Path(folder, "piece.plan")}
            job = self.job.model_copy(update=paths | {"inputs": piece.inputs, "profiles": profiles})
            # The subgraph shares its nodes with the whole graph, so the forms go into a copy.
            files.save(piece.graph, job.onnx)
            shapes.infer(graph := files.load(job.onnx))
            if trial.forms:
                repairs.repair(graph, trial.forms)
                files.save(graph, job.onnx)
            try:
                return self._result(piece, graph, job, seconds)
            except (CannotLoad, RunFailed):
                return TrialResult.UNKNOWN

    def _result(
        self, piece: Subgraph, graph: gs.Graph, job: BuildJob, seconds: float
    ) -> TrialResult:
        return TrialResult.WRONG if attempt(job, seconds).blockers else TrialResult.RIGHT


@dataclass(kw_only=True)
class RunTrials(BuildTrials):
    """Builds subgraphs, runs them on the GPU, and compares their outputs with the CPU's."""

    graph: gs.Graph
    """The whole graph, from which the CPU computes each subgraph's inputs."""
    cases: Sequence[Case]
    limits: Limits

    def cases_of(self, piece: Subgraph) -> list[Case]:
        """Return the test cases with the subgraph's inputs in place of the model's."""
        names = [spec.name for spec in piece.inputs]
        inner = [name for name in names if name not in self.cases[0].inputs]
        known = [(case, case.inputs) for case in self.cases]
        if inner:
            compute = session_for_tensors(self.graph, inner)
            known = [(case, inputs | compute(inputs)) for case, inputs in known]
        return [Case(case.point, {name: values[name] for name in names}) for case, values in known]

    def _result(
        self, piece: Subgraph, graph: gs.Graph, job: BuildJob, seconds: float
    ) -> TrialResult:
        if attempt(job, seconds).blockers:
            return TrialResult.UNKNOWN
        reference = Session(emulated(graph))
        cases = [Case(c.point, c.inputs, reference(c.inputs)) for c in self.cases_of(piece)]
        cases = analyze_outputs(graph, cases)
        run = RunJob(
            module=job.module,
            options=job.options,
            onnx=job.onnx,
            plan=job.plan,
            inputs=job.plan.with_name("inputs.npz"),
            outputs=job.plan.with_name("outputs.npz"),
        )
        runs, results = run_on_the_gpu(run, [case.inputs for case in cases], seconds)
        verdict = check_cases([cases[each.case] for each in runs], results, self.limits)
        return TrialResult.WRONG if verdict.failures else TrialResult.RIGHT
