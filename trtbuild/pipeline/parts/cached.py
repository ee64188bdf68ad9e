"""The stages that only a recipe of several parts has, each behind the cache."""

from __future__ import annotations

import functools
import gc
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trtbuild import progress
from trtbuild.cache.store import Cache, Entry
from trtbuild.pipeline.cached import collecting_rarely, metrics_key, samples_key
from trtbuild.recipe import Recipe
from trtbuild.recipe.settings import (
    DividingSettings,
)
from trtbuild.records import Record
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.manifest import Gpu, Manifest
from trtbuild.records.stages import (
    CASES,
    Divided,
)
from trtbuild.tracking import file_reads, usercode


def divide(cache: Cache, settings: DividingSettings) -> Entry[Divided]:
    def make(folder: Path) -> Divided:
        from trtbuild.pipeline.exporting import kv_cache, split

        progress.step("loading the model")
        divided = (decoding if settings.kv_cache else splitting).divide(settings, folder)
        usercode.note_editable(settings.model.source)
        return divided

    with collecting_rarely(), file_reads.recording() as seen:
        key = settings.key
        if settings.model.runs_python:
            from trtbuild.pipeline.exporting.fingerprints import of_model_with_parts

            progress.step("loading the model")
            key.append(of_model_with_parts(settings))
            gc.collect()  # a miss loads the model again
        key.append(samples_key(settings.data, ("data",)))
        if settings.calibration_data != settings.data:
            key.append(samples_key(settings.calibration_data, ("calibration", "data")))
        witness = functools.partial(metrics_key, settings.verify_before_lowering)
        entry = cache.stage("parts", key, Divided, make, witness)
    gc.collect()
    return replace(entry, sources=entry.sources | cache.sources_among(seen))


def calls(cache: Cache, divided: Entry[Divided], name: str) -> Entry[Record]:
    """The inputs of the calls that check a whole, for `verify` to make again."""

    def make(folder: Path) -> Record:
        from trtbuild.accuracy.cases import Case, load_cases, save_cases

        cases = load_cases(divided.folder / CASES)
        save_cases(folder / name, [Case(case.point, case.inputs) for case in cases])
        return Record()

    return cache.stage("calls", (divided.files[CASES], name), Record, make)


def check_together(
    cache: Cache,
    recipe: Recipe,
    divided: Entry[Divided],
    manifest: Manifest,
    paths: Mapping[str, Path],
    gpu: Gpu | None,
) -> tuple[StageCheck, StageCheck | None]:
    """On the CPU, and through `Engine` where there is a GPU."""

    def make(on_the_gpu: bool, _: Path) -> StageCheck:
        from trtbuild.accuracy.cases import load_cases
        from trtbuild.pipeline.checks import parts_check

        gc.collect()
        asked = manifest, paths, recipe, load_cases(divided.folder / CASES)
        if on_the_gpu:
            return parts_check.check_on_the_gpu(*asked, cache.scratch())
        return parts_check.check_on_the_cpu(*asked)

    graphs = [file for file in manifest.files.values() if file not in manifest.plans]
    key = divided.digest, graphs, recipe.verify, metrics_key(recipe.verify, divided.folder)
    whole = cache.stage("whole", key, StageCheck, functools.partial(make, False)).record
    if gpu is None:
        return whole, None
    on_it = key, manifest.plans, recipe.builder, gpu
    return whole, cache.stage(
        "calls-engine", on_it, StageCheck, functools.partial(make, True)
    ).record
