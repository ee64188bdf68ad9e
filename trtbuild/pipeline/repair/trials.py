"""Builds and runs subgraphs of a model, to see which of them reproduce a TensorRT bug."""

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


@dataclass
class BuildTrials:
    """Tests whether TensorRT can build subgraphs, using the whole graph's builder options."""

    job: BuildJob
    scratch: Path
    deadline: float
    """The time on the monotonic clock after which no trial starts."""
    count: int = 0

    def run(self, piece: Subgraph, forms: Mapping[str, RepairForm] | None = None) -> TrialResult:
        """Test TensorRT on the subgraph `piece`, with the workarounds in `forms` (by node name)."""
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
        # The subgraph shares its nodes with the whole graph, so the forms are applied to a copy.
        files.save(piece.graph, job.onnx)
        shapes.infer(graph := files.load(job.onnx))
        if forms:
            repairs.repair(graph, forms)
            files.save(graph, job.onnx)
        try:
            return self._result(piece, graph, job, seconds)
        except (TrtbuildError, CannotLoad, RunFailed):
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
            inputs=self.scratch / "inputs.npz",
            outputs=self.scratch / "outputs.npz",
        )
        runs, results = run_on_the_gpu(run, [case.inputs for case in cases], seconds)
        verdict = check_cases([cases[each.case] for each in runs], results, self.limits)
        return TrialResult.WRONG if verdict.failures else TrialResult.RIGHT
