"""The final graph to a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild.cache.store import Cache, Entry
from trtbuild.diagnosis.report import Blocker, report
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuildJob, Built
from trtbuild.errors import ModelError, listed
from trtbuild.profiles.optimization import plan_profiles
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.settings import PlanSettings
from trtbuild.records.buckets import Bucket
from trtbuild.records.graph import Origin, PassReport
from trtbuild.records.stages import PLAN, Lowered, Planned, files_by_role
from trtbuild.targets.target import Target
from trtbuild.tracking import file_reads

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

    from trtbuild.graph.origins import Origins


class Refused(ModelError):
    """TensorRT made no plan. Finding the cause takes more builds, so that waits for `explained`."""

    def __init__(
        self,
        job: BuildJob,
        built: Built,
        target: Target,
        origins: Origins,
        passes: Sequence[PassReport],
    ) -> None:
        super().__init__(f"{target} cannot build this model", key=("model",))
        self.job, self.complaints, self.target = job, built.blockers, target
        self.origins, self.passes = origins, passes

    def explained(self, failures: Path) -> ModelError:
        """The smallest piece of a graph that fails for no stated reason is saved in `failures`."""
        from trtbuild.diagnosis.building import diagnose

        found = diagnose(self.job, self.complaints, self.target, self.origins, failures)
        notes = []
        if not found.is_complete:
            notes.append("not all of the rest could be built, so others may show")
        if found.noise:
            notes.append(f"no plan could be checked while noise comes from {listed(found.noise)}")
        blockers = (_with_declined(each, self.passes) for each in found.blockers)
        return ModelError(report(self.what, blockers, notes), key=self.key)


def build_plan(
    settings: PlanSettings,
    buckets: Sequence[Bucket],
    target: Target,
    lowered: Entry[Lowered],
    folder: Path,
) -> Planned:
    options = settings.builder
    job = BuildJob(
        module=target.module,
        options=options,
        onnx=files_by_role(lowered.folder, lowered.files)["onnx"],
        plan=folder / PLAN,
        inputs=lowered.record.bindings.inputs,
        profiles=tuple(
            plan_profiles(
                settings.profiles,
                buckets,
                specialize=specializes(options, target),
                repeat=options.repeat_ranges,
            )
        ),
    )
    for library in options.plugins:
        file_reads.note(library)
    built = attempt(job, options.timeout)
    if built.blockers:
        raise Refused(job, built, target, lowered.record.origins, lowered.record.passes)
    return Planned(version=built.version, profiles=job.profiles)


def require_parsed(
    options: Builder,
    target: Target,
    cache: Cache,
    graph: gs.Graph,
    origins: Origins,
    passes: Sequence[PassReport],
) -> None:
    """Raises Refused if TensorRT's parser rejects the graph, which no precision would fix."""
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
    """The parser takes such graphs, and the builder then blames what lies around the cause."""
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
    """A pass that left the node alone knows best what is special about it."""
    for each in passes:
        if reason := each.declined_nodes.get(blocker.node):
            cause = f"{blocker.cause}; the pass `{each.name}` left it alone: {reason}"
            return replace(blocker, cause=cause)
    return blocker


def specializes(options: Builder, target: Target) -> bool:
    return target.flavor == "rtx" if options.specialize is None else options.specialize
