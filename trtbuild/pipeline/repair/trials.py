"""Builds and runs a piece of the final graph, to see whether it still shows a fault."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import progress
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.emulation import emulated, session_for_tensors
from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed, Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import check_cases
from trtbuild.data import Arrays, archive
from trtbuild.diagnosis.subgraphs import Subgraph
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuildJob, RunJob, RunResult
from trtbuild.engine.worker.process import run_job
from trtbuild.errors import TrtbuildError
from trtbuild.graph.io import files
from trtbuild.graph.sizes import shapes
from trtbuild.passes import repairs
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.records.manifest import PlanProfile


class TrialResult(Enum):
    RIGHT = auto()
    WRONG = auto()
    UNKNOWN = auto()
    """The piece could not be built or run, so it shows nothing about the values."""


class OutOfTime(Exception):
    """The search has passed its deadline."""


@dataclass
class BuildTrials:
    """Builds pieces with the options of the whole graph's job. A piece that builds is right."""

    job: BuildJob
    scratch: Path
    deadline: float
    """The time on the monotonic clock after which no trial starts."""
    count: int = 0

    def run(self, piece: Subgraph, forms: Mapping[str, RepairForm] | None = None) -> TrialResult:
        """Try a piece, with these forms applied to its nodes."""
        if not piece.graph.outputs or piece.profiles is None:
            return TrialResult.UNKNOWN
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        self.count += 1
        what = "repairing" if forms else "locating"
        progress.step(
            f"{what} TensorRT's fault: trial {self.count}, {len(piece.graph.nodes)} nodes"
        )
        job = self.job.model_copy(
            update={
                "onnx": self.scratch / "piece.onnx",
                "plan": self.scratch / "piece.plan",
                "inputs": piece.inputs,
                "profiles": tuple(PlanProfile(dimensions=each) for each in piece.profiles if each),
            }
        )
        # The piece shares its nodes with the whole graph, so the forms are applied to a copy.
        files.save(piece.graph, job.onnx)
        shapes.infer(graph := files.load(job.onnx))
        if forms:
            repairs.repair(graph, forms)
            files.save(graph, job.onnx)
        try:
            return self._result(piece, graph, job, seconds)
        except (TrtbuildError, CannotLoad, RunFailed):
            return TrialResult.UNKNOWN

    def cases_of(self, piece: Subgraph) -> list[Case]:
        """Return the inputs of a piece on which the fault shows. A builder's fault needs none."""
        return []

    def _result(
        self, piece: Subgraph, graph: gs.Graph, job: BuildJob, seconds: float
    ) -> TrialResult:
        return TrialResult.WRONG if attempt(job, seconds).blockers else TrialResult.RIGHT


@dataclass(kw_only=True)
class RunTrials(BuildTrials):
    """Runs each piece on the GPU too, and compares it with the same piece on the CPU."""

    graph: gs.Graph
    """The whole graph, from which the CPU computes each piece's inputs."""
    cases: Sequence[Case]
    limits: Limits

    def cases_of(self, piece: Subgraph) -> list[Case]:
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
        indices, results = self._on_the_gpu(job, [case.inputs for case in cases], seconds)
        verdict = check_cases([cases[index] for index in indices], results, self.limits)
        return TrialResult.WRONG if verdict.failures else TrialResult.RIGHT

    def _on_the_gpu(
        self, built: BuildJob, inputs: Sequence[Arrays], seconds: float
    ) -> tuple[list[int], list[Arrays]]:
        """Run the plan as the engine check does. Return each run's input index and its outputs."""
        job = RunJob(
            module=built.module,
            options=built.options,
            onnx=built.onnx,
            plan=built.plan,
            inputs=self.scratch / "inputs.npz",
            outputs=self.scratch / "outputs.npz",
        )
        archive.save(job.inputs, inputs)
        runs = run_job(job, RunResult, seconds).runs
        return [run.case for run in runs], archive.load(job.outputs)[0]
