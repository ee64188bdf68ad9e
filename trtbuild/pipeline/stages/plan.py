"""The plan stage: runs TensorRT in a child process to build a plan from NAME.onnx."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import stopwatch
from trtbuild.cache.store import Cache, Entry
from trtbuild.diagnosis.report import Blocker, report
from trtbuild.engine.runtime.kernel_cache import kernel_cache_path
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuildJob, BuildResult
from trtbuild.errors import MachineError, ModelError, listed
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.stages.memory import free_weights_of
from trtbuild.profiles.optimization import plan_profiles, require_room
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.buckets import Bucket, Padding
from trtbuild.records.graph import Origin, PassReport
from trtbuild.records.stages import PLAN, Lowered, Planned, Runnable, files_by_role
from trtbuild.targets.target import Target
from trtbuild.tracking import file_reads

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

    from trtbuild.diagnosis.building import Diagnosis
    from trtbuild.graph.origins import Origins

EXACT_PROFILES = "exact profiles"
"""The name under which a failed build drops its fixed-shape profiles, like an optional pass."""
TF32 = "builder.tf32"
"""The name under which a build turns TF32 off, if its rounding makes a check fail."""


class Refused(ModelError):
    """Raised if TensorRT cannot build a graph. Its `explained` method finds the cause."""

    def __init__(
        self,
        job: BuildJob,
        built: BuildResult,
        target: Target,
        origins: Origins,
        passes: Sequence[PassReport],
    ) -> None:
        super().__init__(f"{target} cannot build this model", key=("model",))
        self.job, self.builder_errors, self.target = job, built.blockers, target
        self.origins, self.passes = origins, passes
        self._diagnosis: Diagnosis | None = None

    @property
    def is_internal(self) -> bool:
        """Whether TensorRT failed inside its compiler, on a graph that its parser accepts."""
        first = self.builder_errors[0]
        is_crash = bool(first.crash) or "Myelin" in first.message
        return is_crash and first.node is None and not self.job.parse_only

    def diagnosis(self, failures: Path) -> Diagnosis:
        """Find the nodes at fault. A minimal failing subgraph is saved in the folder `failures`."""
        from trtbuild.diagnosis.building import diagnose

        if self._diagnosis is None:
            found = diagnose(self.job, self.builder_errors, self.target, self.origins, failures)
            self._diagnosis = found
        return self._diagnosis

    def explained(self, failures: Path) -> ModelError:
        found = self.diagnosis(failures)
        notes = []
        if not found.is_complete:
            notes.append("some other nodes could not be tried, so there may be more causes")
        if found.noise:
            notes.append(f"no plan could be checked while noise comes from {listed(found.noise)}")
        blockers = (_with_declined(each, self.passes) for each in found.blockers)
        return ModelError(report(self.what, blockers, notes), key=self.key)


@dataclass(frozen=True)
class PlanStage:
    context: BuildContext
    builder: Builder
    profiles: tuple[Profile, ...]
    lowered: Entry[Lowered]

    def key(self, buckets: Sequence[Bucket]) -> tuple[object, ...]:
        """Return the cache key of the plan with these fixed-shape buckets.

        It omits the settings for padding, so that `buckets: auto` reuses the plan of `off` if it
        chooses no bucket.
        """
        options = self.builder.model_copy(update={"buckets": "off", "size_grid": None})
        files = files_by_role(Path(), self.lowered.files)
        read = [self.lowered.files[files[r].name] for r in ("onnx", "weights") if r in files]
        graph = read, self.lowered.record.bindings
        return graph, options, self.profiles, tuple(buckets), self.context.target, self.context.gpu

    def build(self, buckets: Sequence[Bucket]) -> Entry[Planned]:
        make = partial(self._build, buckets)
        return self.context.cache.stage("plan", self.key(buckets), Planned, make)

    def runnable(self, planned: Entry[Planned], padding: Padding | None) -> Runnable:
        files = files_by_role(self.lowered.folder, self.lowered.files)
        onnx = self.lowered.files[files["onnx"].name]
        return Runnable(
            module=self.context.target.module,
            options=self.builder,
            bindings=self.lowered.record.bindings,
            profiles=planned.record.profiles,
            padding=padding,
            arithmetic=self.lowered.record.arithmetic,
            files=files | {"plan": planned.folder / PLAN},
            kernels=kernel_cache_path(onnx.sha256, self.context.gpu, self.context.cache.folder),
        )

    def job(self, buckets: Sequence[Bucket], folder: Path) -> BuildJob:
        """Return the job that builds the plan into `folder`."""
        options, target, graph = self.builder, self.context.target, self.lowered.record
        specialize, repeat = specializes(options, target), options.repeat_ranges
        return BuildJob(
            module=target.module,
            options=options,
            onnx=files_by_role(self.lowered.folder, self.lowered.files)["onnx"],
            plan=folder / PLAN,
            inputs=graph.bindings.inputs,
            profiles=plan_profiles(self.profiles, buckets, specialize=specialize, repeat=repeat),
        )

    @stopwatch.stage("plan")
    def _build(self, buckets: Sequence[Bucket], folder: Path) -> Planned:
        options, target, graph = self.builder, self.context.target, self.lowered.record
        free_weights_of(self.lowered.files)
        if gpu := self.context.gpu:
            room = f"{gpu.name} has"
            require_room(
                graph.bindings.inputs, self.profiles, "max", gpu.memory, room, MachineError
            )
        job = self.job(buckets, folder)
        for library in options.plugins:
            file_reads.note(library)
        built = attempt(job, options.timeout)
        if built.blockers:
            raise Refused(job, built, target, graph.origins, graph.passes)
        return Planned(version=built.version, profiles=job.profiles)


def require_parsed(
    options: Builder,
    target: Target,
    cache: Cache,
    graph: gs.Graph,
    origins: Origins,
    passes: Sequence[PassReport],
) -> None:
    """Raise Refused if TensorRT's ONNX parser rejects the graph. No plan is built."""
    from trtbuild.graph.io import files
    from trtbuild.graph.sizes import shapes

    folder = cache.scratch()
    files.save(graph, onnx := folder / "unsearched.onnx")
    job = BuildJob(
        module=target.module,
        options=options,
        onnx=onnx,
        plan=folder / PLAN,
        inputs=tuple(map(shapes.spec_of, graph.inputs)),
        profiles=(),
        parse_only=True,
    )
    if (built := attempt(job, options.timeout)).blockers:
        raise Refused(job, built, target, origins, passes)


def require_known_shapes(
    graph: gs.Graph, target: Target, origins: Origins, passes: Sequence[PassReport]
) -> None:
    """Raise if the graph has data-dependent shapes and the TensorRT release does not support them.

    TensorRT's own error for this would name the wrong node.
    """
    from trtbuild.diagnosis.causes import shaped_by_results

    if target.has("data_dependent_shapes"):
        return
    blockers = [
        _with_declined(
            Blocker(node.op, *advice, origins.get(node.name, Origin()), node.name), passes
        )
        for node, advice in shaped_by_results(graph, target)
    ]
    if blockers:
        raise ModelError(report(f"{target} cannot build this model", blockers), key=("model",))


def _with_declined(blocker: Blocker, passes: Sequence[PassReport]) -> Blocker:
    """Extend the report of a node that TensorRT rejects with why each pass did not rewrite it.

    The report is returned unchanged if no pass declined that node.
    """
    for each in passes:
        if reason := each.declined_nodes.get(blocker.node):
            cause = f"{blocker.cause}; the pass `{each.name}` left it alone: {reason}"
            blocker = replace(blocker, cause=cause)
    return blocker


def specializes(options: Builder, target: Target) -> bool:
    """Return whether the plan gets a fixed-shape profile for each opt shape."""
    return target.flavor == "rtx" if options.specialize is None else options.specialize
