"""The calibration stage: measures the ranges of the patched graph's tensors."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from trtbuild.cache.store import Entry
from trtbuild.pipeline.stages.keys import samples_key
from trtbuild.pipeline.stages.passes import PassStage
from trtbuild.precision.settings import CalibrationSettings
from trtbuild.profiles.calibration import check_calibration_profile
from trtbuild.recipe.precision import Precision
from trtbuild.records.precision import Calibrated
from trtbuild.records.stages import CODES, RANGES
from trtbuild.tracking import file_reads


def calibrate(passes: PassStage, asked: CalibrationSettings) -> Entry[Calibrated] | None:
    """Return the measured ranges, or None for fp32, which needs none."""
    if asked.precision == Precision.FP32:
        return None
    # `asked` may hold the settings of lowering too, and those must not be in this key.
    settings = CalibrationSettings(asked.precision, asked.profiles, asked.data, asked.calibration)

    def make(folder: Path) -> Calibrated:
        from trtbuild.data import archive
        from trtbuild.precision.calibrate.calibrator import Calibrator

        patched = passes.result
        ranges, calibrated = Calibrator(settings, patched.checker).calibrate(patched.graph)
        ranges.save(folder / RANGES)
        archive.save(folder / CODES, [ranges.codes])
        return calibrated

    check_calibration_profile(settings.calibration.profile, settings.profiles)
    with file_reads.recording() as seen:
        has_own = settings.calibration.data not in (None, settings.data)
        where = ("calibration", "data") if has_own else ("data",)
        samples = samples_key(settings.calibration.data or settings.data, where)
    entry = passes.cache.stage("ranges", [passes.key, settings, samples], Calibrated, make)
    return replace(entry, sources=entry.sources | passes.cache.sources_among(seen))
