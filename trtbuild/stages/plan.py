"""The final graph to a plan."""

from __future__ import annotations

import re
from pathlib import Path

from trtbuild import reads
from trtbuild.engine.jobs import Blocker, BuildJob, Built
from trtbuild.engine.process import run_job
from trtbuild.errors import ModelError
from trtbuild.profiles.optimization import plan_profiles
from trtbuild.recipe import Recipe
from trtbuild.records.stages import PLAN, Lowered, Planned
from trtbuild.target import Target


def build_plan(
    recipe: Recipe, target: Target, lowered: Lowered, onnx: Path, folder: Path
) -> Planned:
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
    built = run_job(job, Built, options.timeout)
    if built.blockers:
        lines = dict.fromkeys(f"  {_explain(blocker, lowered)}" for blocker in built.blockers)
        raise ModelError("\n".join([f"{target} cannot build this model", *lines]), key=("model",))
    return Planned(version=built.version, profiles=job.profiles)


def _explain(blocker: Blocker, lowered: Lowered) -> str:
    mentioned = (
        word for word in re.findall(r"[\w/.]+", blocker.message) if word in lowered.origins
    )
    node = blocker.node or next(mentioned, None)
    message = " ".join(blocker.message.split())
    if node is None:
        return message
    origin = str(lowered.origins.get(node, ""))
    return f"`{node}` ({origin}): {message}" if origin else f"`{node}`: {message}"
