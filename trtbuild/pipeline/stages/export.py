"""The export stage: turns the source model into checked fp32 ONNX graphs and reference outputs.

Like every stage, it imports heavy modules only on a cache miss, so an unchanged build is quick.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtbuild import frontends, progress, stopwatch
from trtbuild.cache.store import Entry
from trtbuild.errors import RecipeError
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.part import Part, parts_of
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.pipeline.stages.keys import metrics_key, samples_key
from trtbuild.pipeline.stages.memory import collecting_rarely
from trtbuild.records.manifest import Bindings
from trtbuild.records.stages import ExportedModel
from trtbuild.tracking import file_reads, usercode


@dataclass(frozen=True)
class ExportedParts:
    entry: Entry[ExportedModel]
    parts: list[Part]

    @property
    def interface(self) -> Bindings | None:
        return self.entry.record.interface


@collecting_rarely()
def export_parts(context: BuildContext) -> ExportedParts:
    recipe, cache = context.pinned_recipe(), context.cache
    settings = ExportSettings.of(recipe)
    # The export makes samples for each part, so calibration would not notice that `data` is unset.
    if recipe.has_parts and recipe.precision.is_quantized and recipe.data is None:
        raise RecipeError(
            f"{recipe.precision} needs samples to calibrate on",
            fix="set `data` to real input samples, or write `data: random` if you only want "
            "to measure speed",
            key=("precision",),
        )

    @functools.cache
    @stopwatch.stage("load")
    def model() -> Any:
        progress.step("loading the model")
        opened = frontends.open_generator if settings.kv_cache else frontends.open_source
        return stack.enter_context(opened(settings))

    @stopwatch.stage("export")
    def make(folder: Path) -> ExportedModel:
        from trtbuild.pipeline.exporting import kv_cache, split, whole_model

        form = kv_cache if settings.kv_cache else split if settings.split else whole_model
        exported = form.export(model(), settings, folder)
        usercode.note_editable(settings.model.source)
        return exported

    with file_reads.recording() as seen, ExitStack() as stack:
        key = settings.key
        if settings.model.runs_python:
            from trtbuild.pipeline.exporting import fingerprints

            of = fingerprints.of_generator_model if settings.kv_cache else fingerprints.of_model
            key.append(of(model(), settings))
        key.append(samples_key(settings.data, ("data",)))
        if settings.calibration_data not in (None, settings.data):
            key.append(samples_key(settings.calibration_data, ("calibration", "data")))
        validator = functools.partial(metrics_key, settings.criteria)
        entry = cache.stage("export", key, ExportedModel, make, validator)
    model.cache_clear()
    entry = replace(entry, sources=entry.sources | cache.sources_among(seen))
    return ExportedParts(entry, parts_of(recipe, entry))
