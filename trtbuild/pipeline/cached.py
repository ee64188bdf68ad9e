"""Each stage behind the cache: what its key holds, and the call that makes it on a miss.

A stage's code is imported only when it must run, so an unchanged build loads nothing heavy.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import progress
from trtbuild.cache.digests import of_value
from trtbuild.cache.store import Cache, Entry
from trtbuild.errors import Key, MachineError
from trtbuild.pipeline.artifacts import sample_files
from trtbuild.profiles.buckets import dimensions_of
from trtbuild.profiles.calibration import check_calibration_profile
from trtbuild.profiles.optimization import require_room
from trtbuild.recipe.schema.accuracy import MOST_GENERATED, Verify, is_generator
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.settings import (
    CalibrationSettings,
    ExportSettings,
    PassSettings,
    PlanSettings,
    PrecisionSettings,
)
from trtbuild.records import Record
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.buckets import Bucket, Footprint, Padding
from trtbuild.records.manifest import Gpu
from trtbuild.records.precision import Calibrated
from trtbuild.records.stages import (
    CASES,
    PLAN,
    SOURCE_GRAPH,
    Exported,
    Lowered,
    Planned,
    Rewritten,
    Runnable,
)
from trtbuild.targets.target import Target
from trtbuild.tracking import file_reads, usercode

if TYPE_CHECKING:
    from trtbuild.frontends.source import Source
    from trtbuild.pipeline.stages.passes import Patched

_WORTH_COLLECTING = 1 << 26  # bytes


class _Kept(Record):
    buckets: tuple[Bucket, ...]


class _WarmUp(Record):
    seconds: tuple[float, ...]


def export(cache: Cache, settings: ExportSettings) -> Entry[Exported]:
    @functools.cache
    def source() -> Source:
        from trtbuild.frontends import open_source

        progress.step("loading the model")
        return stack.enter_context(open_source(settings))

    def make(folder: Path) -> Exported:
        from trtbuild.pipeline.exporting.model import export_model

        exported = export_model(source(), settings, folder)
        usercode.note_editable(settings.model.source)
        return exported

    with collecting_rarely(), file_reads.recording() as seen, ExitStack() as stack:
        key = settings.key
        if settings.model.runs_python:
            from trtbuild.pipeline.exporting.fingerprints import of_model

            key.append(of_model(source(), settings))
        key.append(samples_key(settings.data, ("data",)))
        witness = functools.partial(metrics_key, settings.verify_before_lowering)
        entry = cache.stage("export", key, Exported, make, witness)
    source.cache_clear()
    return replace(entry, sources=entry.sources | cache.sources_among(seen))


@dataclass
class Patching:
    """The passes are not cached on their own: they run once, if a later stage needs them."""

    settings: PassSettings
    exported: Entry[Exported]
    target: Target
    customized: Entry[Rewritten] | None
    """The graph after the recipe's own passes, if it has any."""

    @property
    def key(self) -> list[object]:
        customized = self.customized and self.customized.digest
        return [self.settings.key, self.exported.digest, self.target, customized]

    @functools.cached_property
    def result(self) -> Patched:
        from trtbuild.pipeline.stages.passes import Patched, Rewriting

        _free_memory_of(self.exported)
        return Patched(Rewriting(self.settings, self.target, self.exported), self.customized)


def patch(
    cache: Cache, settings: PassSettings, exported: Entry[Exported], target: Target
) -> Patching:
    if not settings.passes.extra:
        return Patching(settings, exported, target, None)

    from trtbuild.pipeline.stages.passes import Rewriting

    rewriting = Rewriting(settings, target, exported)
    key = exported.digest, target, settings.profiles, settings.passes.skip
    simplified = cache.stage("simplify", key, Rewritten, rewriting.simplify)
    customized = cache.once(functools.partial(rewriting.customize, simplified))
    return Patching(settings, exported, target, customized)


def calibrate(cache: Cache, settings: CalibrationSettings, patched: Patching) -> Entry[Calibrated]:
    def make(folder: Path) -> Calibrated:
        from trtbuild.pipeline.stages.precision import calibrate_graph

        return calibrate_graph(patched.result, settings, folder)

    check_calibration_profile(settings.calibration.profile, settings.profiles)
    with file_reads.recording() as seen:
        own = settings.calibration.data not in (None, settings.data)
        where = ("calibration", "data") if own else ("data",)
        samples = samples_key(settings.calibration.data or settings.data, where)
    entry = cache.stage("ranges", [patched.key, settings.key, samples], Calibrated, make)
    return replace(entry, sources=entry.sources | cache.sources_among(seen))


def lower(
    cache: Cache,
    settings: PrecisionSettings,
    patched: Patching,
    calibrated: Entry[Calibrated] | None,
    builder: Builder | None,
) -> Entry[Lowered]:
    """With `builder`, TensorRT is asked about the graph before any long search."""

    def make(folder: Path) -> Lowered:
        from trtbuild.pipeline.stages.plan import require_known_shapes, require_parsed
        from trtbuild.pipeline.stages.precision import lower_graph

        target, result = patched.target, patched.result
        if builder:
            require_known_shapes(result.graph, target, result.checker.origins, result.reports)
        parse = functools.partial(require_parsed, builder, target, cache) if builder else None
        return lower_graph(result, settings, calibrated, folder, parse)

    metrics = metrics_key(settings.verify, patched.exported.folder)
    # The search reads the samples too, so equal ranges are not enough: it takes the same entry.
    key = patched.key, settings.key, calibrated and calibrated.folder.name, metrics
    entry = cache.stage("graph", key, Lowered, make)
    vars(patched).pop("result", None)  # the graph is no longer needed, and holds all the weights
    for earlier in filter(None, [patched.customized, calibrated]):
        entry = replace(entry, sources=entry.sources | earlier.sources)
    return entry


def check_padding(
    cache: Cache, settings: PlanSettings, verify: Verify, exported: Entry[Exported]
) -> Padding:
    def make(_: Path) -> Padding:
        from trtbuild.accuracy.cases import load_cases
        from trtbuild.accuracy.invariance import padding_check
        from trtbuild.graph.io import files

        graph = files.load(exported.folder / SOURCE_GRAPH)
        cases = load_cases(exported.folder / CASES)
        return padding_check.check_padding(graph, exported.record.inputs, cases, *asked)

    dimensions = dimensions_of(settings.builder.buckets, settings.profiles)
    asked = settings.profiles, dimensions, verify.max_gflops
    return cache.stage("padding", (exported.digest, asked), Padding, make).record


def faster_buckets(
    cache: Cache,
    buckets: Sequence[Bucket],
    built: Callable[[Sequence[Bucket]], Runnable],
    key: object,
) -> tuple[Bucket, ...]:
    """`built` gives the plan with some buckets, and `key` holds all else that this depends on."""

    def make(_: Path) -> _Kept:
        from trtbuild.pipeline.optimize.bucket_timing import faster_ones

        return _Kept(
            buckets=tuple(faster_ones(buckets, built(buckets), built(()), cache.scratch()))
        )

    return cache.stage("buckets", (buckets, key), _Kept, make).record.buckets


def warm_up(cache: Cache, planned: Entry[Planned], plan: Runnable, gpu: Gpu) -> Sequence[float]:
    """The seconds that each profile takes when none of its kernels is compiled yet."""

    def make(_: Path) -> _WarmUp:
        from trtbuild.pipeline.optimize.timing import serve

        if plan.kernels:
            plan.kernels.unlink(missing_ok=True)
        return _WarmUp(seconds=serve(plan, [], 0, cache.scratch()).warm_up_s)

    return cache.stage("warm-up", (planned.digest, gpu), _WarmUp, make).record.seconds


def footprint(cache: Cache, planned: Entry[Planned], plan: Runnable, gpu: Gpu | None) -> Footprint:
    def make(_: Path) -> Footprint:
        from trtbuild.pipeline.optimize.timing import serve

        memory = serve(plan, [], 0, cache.scratch()).device_memory
        return Footprint(plan_bytes=size, device_memory=memory)

    size = planned.files[PLAN].bytes
    if gpu is None:
        return Footprint(plan_bytes=size)
    return cache.stage("footprint", (planned.digest, gpu), Footprint, make).record


def plan(
    cache: Cache,
    settings: PlanSettings,
    buckets: Sequence[Bucket],
    lowered: Entry[Lowered],
    target: Target,
    gpu: Gpu | None,
) -> Entry[Planned]:
    def make(folder: Path) -> Planned:
        from trtbuild.pipeline.stages.plan import build_plan

        _free_memory_of(lowered)
        if gpu:
            inputs, room = lowered.record.bindings.inputs, f"{gpu.name} has"
            require_room(inputs, settings.profiles, "max", gpu.memory, room, MachineError)
        return build_plan(settings, buckets, target, lowered, folder)

    # The ladder stands for the key that asked for it, so a plan with no buckets is built once.
    plain = replace(settings, builder=settings.builder.model_copy(update={"buckets": "off"}))
    key = lowered.files, lowered.record.bindings, plain.key, buckets, target, gpu
    return cache.stage("plan", key, Planned, make)


def check_engine(
    cache: Cache,
    verify: Verify,
    exported: Entry[Exported],
    planned: Entry[Planned],
    runnable: Runnable,
    gpu: Gpu,
) -> StageCheck:
    def make(_: Path) -> StageCheck:
        from trtbuild.pipeline.checks import plan_check

        cases = plan_check.cases_of_export(exported, runnable.profiles, verify)
        return plan_check.check_engine(runnable, verify, cases, cache.scratch())

    plan = planned.digest, planned.sources, runnable.model_dump(exclude={"files", "kernels"})
    key = exported.digest, plan, verify, metrics_key(verify, exported.folder), gpu
    return cache.stage("engine", key, StageCheck, make).record


def samples_key(data: str | Media | None, key: Key) -> str:
    """Hash a generator's samples, or the names of sample files, whose contents are sources."""
    if not is_generator(data):
        return of_value(sample_files.listing(data))
    from trtbuild.pipeline.exporting.fingerprints import of_generator

    return of_generator(str(data), key, MOST_GENERATED)


def metrics_key(verify: Verify, exported: Path) -> str:
    if not verify.metrics:
        return ""
    from trtbuild.pipeline.exporting.fingerprints import of_metrics

    return of_metrics(verify, exported / CASES)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Importing torch and tracing make millions of lasting objects, which each sweep visits."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _free_memory_of(earlier: Entry[Exported] | Entry[Lowered]) -> None:
    """Models and graphs have cycles, so they hold their weights until a full collection."""
    if sum(file.bytes for file in earlier.files.values()) > _WORTH_COLLECTING:
        gc.collect()
