"""The final graph to a plan."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtbuild.diagnosis.report import Blocker, report
from trtbuild.engine.worker.attempt import attempt
from trtbuild.engine.worker.jobs import BuildJob, Built
from trtbuild.errors import ModelError, listed
from trtbuild.profiles.optimization import plan_profiles
from trtbuild.recipe import Recipe, reads
from trtbuild.records.stages import PLAN, Lowered, Planned
from trtbuild.targets.target import Target


def build_plan(
    recipe: Recipe,
    target: Target,
    lowered: Lowered,
    onnx: Path,
    folder: Path,
    failures: Path,
) -> Planned:
    """The smallest piece of a graph that fails for no stated reason is saved in `failures`."""
    options = recipe.builder
    specialize = target.flavor == "rtx" if options.specialize is None else options.specialize
    job = BuildJob(
        module=target.module,
        options=options,
        onnx=onnx,
        plan=folder / PLAN,
        inputs=lowered.bindings.inputs,
        profiles=tuple(plan_profiles(recipe.profiles, specialize=specialize)),
    )
    for library in options.plugins:
        reads.note(library)
    built = attempt(job, options.timeout)
    if built.blockers:
        raise _refusal(job, built, target, lowered, failures)
    return Planned(version=built.version, profiles=job.profiles)


def _refusal(
    job: BuildJob, built: Built, target: Target, lowered: Lowered, failures: Path
) -> ModelError:
    from trtbuild.diagnosis.building import diagnose

    found = diagnose(job, built.blockers, target, lowered.origins, failures)
    blockers = (_with_declined(blocker, lowered) for blocker in found.blockers)
    notes = [] if found.is_complete else ["not all of the rest could be built, so others may show"]
    if found.noise:
        notes.append(f"no plan could be checked while noise comes from {listed(found.noise)}")
    return ModelError(report(f"{target} cannot build this model", blockers, notes), key=("model",))


def _with_declined(blocker: Blocker, lowered: Lowered) -> Blocker:
    """A pass that left the node alone knows best what is special about it."""
    for each in lowered.passes:
        for declined in each.declined:
            reason, found, _ = declined.partition(f": {blocker.op} `")
            if found and f"`{blocker.node}`" in declined:
                cause = f"{blocker.cause}; the pass `{each.name}` left it alone: {reason}"
                return replace(blocker, cause=cause)
    return blocker
