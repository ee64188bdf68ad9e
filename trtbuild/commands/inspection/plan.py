"""Describes a plan file for `trtbuild inspect`.

It reports the inputs, what built the plan, whether the recipe or model has changed since, and
whether the plan loads on this machine.
"""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rich import filesize

from trtbuild.cache.store import Cache
from trtbuild.commands.inspection.machine import present_gpus
from trtbuild.engine.plan_file import PlanFile, open_plan
from trtbuild.engine.worker.description import DescribeJob, DescribeResult
from trtbuild.engine.worker.process import run_job
from trtbuild.errors import RecipeError, TrtbuildError, listed
from trtbuild.pipeline.artifacts.locations import located
from trtbuild.pipeline.artifacts.provenance import changes_since
from trtbuild.pipeline.artifacts.publishing import previous_manifest
from trtbuild.profiles.optimization import item_size
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records import Record
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Bindings, Gpu, Manifest
from trtbuild.report.wording import check_details, headline, profile_lines
from trtbuild.targets.target import Target, installed_release, resolve


class PlanFacts(Record):
    kind: Literal["plan"] = "plan"
    bytes: int
    header: dict[str, Any] | None
    built_by: str | None
    bindings: Bindings | None
    profiles: tuple[str, ...]
    stale: bool | None
    """Whether the plan's sources have changed since it was built. None if that is unknown."""
    staleness: tuple[str, ...]
    loads: bool | None
    """Whether the plan loads here. None if loading it would run its plugins or host code."""
    obstacles: tuple[str, ...]
    manifest: Manifest | None
    """The manifest beside the plan, if it describes this plan."""

    def rows(self) -> Iterator[tuple[str, str]]:
        yield "size", filesize.decimal(self.bytes)
        if self.header is not None:
            yield "header", textwrap.shorten(json.dumps(self.header), 200, placeholder=" ...")
            yield "", "trtbuild skips this JSON; trtexec and TensorRT itself do not"
        yield "built by", self.built_by or "unknown"
        if manifest := self.manifest:
            yield "recipe", f"{manifest.name}, {headline(manifest)}"
            check = BuildView(manifest).check("engine")
            yield "check", f"{check.stage} {check.status}: {check_details(check)}"
        if self.bindings is None:
            yield "bindings", "unknown: this needs the manifest, or a GPU that can load the plan"
        else:
            yield from (("input", str(spec)) for spec in self.bindings.inputs)
            yield from (("output", str(spec)) for spec in self.bindings.outputs)
        for index, line in enumerate(self.profiles):
            yield f"profile {index}", line
            if manifest:
                yield from _largest_outputs(manifest, index)
        if manifest:
            yield from _calling_rules(manifest)
        yield "stale", _answer(self.stale, self.staleness)
        yield "loads here", _answer(self.loads, self.obstacles)


class PartsFacts(Record):
    kind: Literal["parts"] = "parts"
    parts: dict[str, PlanFacts]

    def rows(self) -> Iterator[tuple[str, str]]:
        for name, facts in self.parts.items():
            yield "part", name
            yield from facts.rows()


def inspect_build(path: Path) -> PlanFacts | PartsFacts:
    """Describe every plan of the build whose manifest (NAME.json) is at `path`."""
    manifest = previous_manifest(path.parent, path.stem)
    if not (manifest and (parts := BuildView(manifest).named_parts)):
        return inspect_plan(path.with_suffix(".plan"))
    plans = {name: path.with_name(f"{each.name}.plan") for name, each in parts.items()}
    return PartsFacts(parts={name: inspect_plan(plan) for name, plan in plans.items()})


def _largest_outputs(manifest: Manifest, profile: int) -> Iterator[tuple[str, str]]:
    largest = manifest.profiles[profile].largest_outputs
    for spec in (each for each in manifest.bindings.outputs if each.name in largest):
        if (shape := largest[spec.name]) is None:
            yield "", f"{spec.name} has a size that depends on the data"
        else:
            size = math.prod(shape) * item_size(spec.dtype)
            yield "", f"{spec.name} is at most {list(shape)}, {size} bytes"


def _calling_rules(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yield (label, text) rows of advice for someone who runs the plan without `trtbuild.Engine`.

    They say how to feed state back between calls, which ids are valid, and how to pad inputs to
    reach a fixed-shape profile.
    """
    yield from _state_rules(manifest)
    for spec in manifest.bindings.inputs:
        if rows := [str(table.rows) for table in spec.tables]:
            yield (
                "ids",
                f"{spec.name} indexes {listed(rows)} rows; TensorRT returns zeros for larger ids",
            )
    has_buckets = any(each.pads_from is not None for each in manifest.profiles)
    if has_buckets and (padding := manifest.padding) and padding.dimensions:
        fills = listed((f"{name} with {fill:g}" for name, fill in padding.fills.items()), 20)
        yield "padding", f"to reach a bucket, fill the end of {listed(padding.dimensions)}: {fills}"
        if padding.needs_first_token:
            yield "", f"pad {listed(padding.needs_first_token)} only if no first token is masked"
        for name, axes in padding.output_axes.items():
            if cuts := [f"axis {axis} back to {size}" for axis, size in enumerate(axes) if size]:
                yield "", f"in the output {name}, slice {listed(cuts)}"


def _state_rules(manifest: Manifest) -> Iterator[tuple[str, str]]:
    for spec in manifest.bindings.inputs:
        if not spec.fed_by:
            continue
        first = "zeros" if spec.initial is None else "its `initial` in the manifest"
        buffers = (
            "aliased: bind both to one address" if spec.is_aliased else "swap their two buffers"
        )
        yield "state", f"{spec.name} starts as {first}, and then takes {spec.fed_by}; {buffers}"


def _answer(value: bool | None, reasons: tuple[str, ...]) -> str:
    word = {True: "yes", False: "no", None: "unknown"}[value]
    return f"{word}: {'; '.join(reasons)}" if reasons else word


def inspect_plan(path: Path) -> PlanFacts:
    plan = open_plan(path)
    with Cache() as cache:
        manifest, stale, staleness = _provenance(path, cache)
    target = resolve(manifest.target) if manifest else None
    if target is None and plan.flavor and plan.release:
        target = Target(plan.flavor, plan.release[:2])
    release = ".".join(map(str, plan.release or ()))
    release = manifest.versions.get(manifest.tensorrt_module, release) if manifest else release
    loads, obstacles, described = _try_loading(plan, target or resolve("auto"), release, manifest)
    return PlanFacts(
        bytes=path.stat().st_size,
        header=plan.header,
        built_by=target and f"{target.module} {release}",
        bindings=manifest.bindings if manifest else described and described.bindings,
        profiles=profile_lines(manifest) if manifest else described.profiles if described else (),
        stale=stale,
        staleness=tuple(staleness),
        loads=loads,
        obstacles=tuple(obstacles),
        manifest=manifest,
    )


def _provenance(path: Path, cache: Cache) -> tuple[Manifest | None, bool | None, list[str]]:
    """Return a plan's manifest, whether the plan is out of date, and the reasons.

    A plan is out of date if a file that it was built from has changed, or if the manifest beside it
    is from another build. The second value is None if this cannot be determined.
    """
    beside = path.with_suffix(".json")
    try:
        manifest = Manifest.beside(path)
    except RecipeError as error:
        return None, None, [error.what if beside.exists() else f"there is no manifest {beside}"]
    if "plan" not in manifest.files or cache.digests.of(path) != manifest.files["plan"].sha256:
        return None, True, [f"{beside} describes another build"]
    found = changes_since(located(manifest, path.parent, cache.places), cache.digests)
    if found.changed:
        return manifest, True, [f"{listed(found.changed)} changed since it was built"]
    if found.absent:
        return manifest, None, [f"this machine lacks {listed(found.absent, 3)}"]
    return manifest, False, []


def _try_loading(
    plan: PlanFile, target: Target, release: str, manifest: Manifest | None
) -> tuple[bool | None, list[str], DescribeResult | None]:
    """Try to load the plan in a worker. Return whether it loads, why not, and its bindings."""
    gpus, installed = present_gpus(), installed_release(target.flavor)
    obstacles = list(differences(target, release, installed, manifest, gpus[0] if gpus else None))
    if not gpus or installed is None:
        return False, obstacles, None
    options = manifest.recipe["builder"] if manifest else {}
    if options.get("plugins") or options.get("version_compatible"):
        return None, [*obstacles, "not tried, since its plugins or host code would run"], None
    job = DescribeJob(module=target.module, options=Builder(), onnx=Path(), plan=plan.path)
    try:
        return True, [], run_job(job, DescribeResult)
    except TrtbuildError as error:
        return False, [*obstacles, error.what], None


def differences(
    target: Target, release: str, installed: str | None, manifest: Manifest | None, gpu: Gpu | None
) -> Iterator[str]:
    """Yield each way in which this machine differs from the one that the plan needs."""
    options = manifest.recipe["builder"] if manifest else {}
    if installed is None:
        yield f"it needs {target.module} {release}".strip() + ", which is not installed"
    elif (
        release
        and _major_minor_patch(release) != _major_minor_patch(installed)
        and not options.get("version_compatible")
    ):
        yield f"it needs {target.module} {release}, and this machine has {installed}"
    wanted = options.get("compute_capabilities", [])
    is_portable = options.get("hardware_compatibility") == "ampere_plus" or (
        target.flavor == "rtx" and "current" not in wanted
    )
    if manifest and manifest.gpu and not is_portable:
        wanted = [manifest.gpu.compute_capability]
    has = f"{gpu.name} ({gpu.compute_capability})" if gpu else "no GPU"
    if wanted and not (gpu and gpu.compute_capability in wanted):
        yield f"it needs compute capability {' or '.join(wanted)}, and this machine has {has}"
    elif gpu is None:
        yield "this machine has no GPU"


def _major_minor_patch(release: str) -> list[str]:
    return release.split(".")[:3]
