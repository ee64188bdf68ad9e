"""The calibration stage: measures the value range of each tensor of the rewritten fp32 graph.

It also checks that graph's accuracy, since one run of the test cases can often serve for both.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import background, stopwatch
from trtbuild.cache.store import Entry
from trtbuild.pipeline.prefetch import has_room_to_overlap
from trtbuild.pipeline.stages.keys import samples_key
from trtbuild.pipeline.stages.passes import PassStage
from trtbuild.precision.settings import CalibrationSettings
from trtbuild.profiles.calibration import check_calibration_profile
from trtbuild.recipe.precision import Precision
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.precision import Calibrated
from trtbuild.records.stages import CODES, RANGES, Measured
from trtbuild.tracking import file_reads

if TYPE_CHECKING:
    from trtbuild.precision.calibrate.ranges import Ranges


def calibrate(passes: PassStage, asked: CalibrationSettings) -> Entry[Measured] | None:
    """Return the cache entry with each tensor's value range, or None for an fp32 build."""
    if asked.precision == Precision.FP32:
        return None
    # `asked` may hold the settings of lowering too, and those must not be in this key.
    settings = CalibrationSettings(asked.precision, asked.profiles, asked.data, asked.calibration)

    @stopwatch.stage("calibration")
    def make(folder: Path) -> Measured:
        from trtbuild.data import archive

        ranges, calibrated, check = _calibrate_and_check(passes, settings)
        ranges.save(folder / RANGES)
        archive.save(folder / CODES, [ranges.codes])
        # Only the lowered graph's images are shown, so these need not be stored.
        check = check.model_copy(update={"pictures": ()})
        return Measured(calibrated=calibrated, passes_check=check)

    check_calibration_profile(settings.calibration.profile, settings.profiles)
    with file_reads.recording() as seen:
        has_own = settings.calibration.data not in (None, settings.data)
        where = ("calibration", "data") if has_own else ("data",)
        samples = samples_key(settings.calibration.data or settings.data, where)
    entry = passes.cache.stage("ranges", [passes.key, settings, samples], Measured, make)
    return replace(entry, sources=entry.sources | passes.cache.sources_among(seen))


def _calibrate_and_check(
    passes: PassStage, settings: CalibrationSettings
) -> tuple[Ranges, Calibrated, StageCheck]:
    """Measure the fp32 graph's tensor ranges, and check its accuracy after the passes.

    One run of the test cases serves for both if it can. Otherwise the two run in parallel, or one
    after the other. If both fail, the accuracy check's error is raised.
    """
    from trtbuild.accuracy.cpu.session import CannotLoad, RunFailed
    from trtbuild.accuracy.verdict import Mismatch
    from trtbuild.precision.calibrate.calibrator import Calibrator

    graph, checker = passes.result.graph, passes.result.checker
    calibrator = Calibrator(settings, checker)
    if calibrator.can_calibrate_on_cases:
        # After a failure, the separate runs below tell which of the two is at fault.
        with suppress(Mismatch, CannotLoad, RunFailed):
            judge = partial(checker.judge, "passes", graph, limits=passes.limits)
            return calibrator.calibrate_on_cases(graph, judge)
    # Quantization takes long to calibrate, so a wrong graph should fail before that.
    if settings.precision.is_quantized or not has_room_to_overlap(passes.exported):
        check = passes.check()
        return *calibrator.calibrate(graph), check
    with background.Task(passes.check) as checking:
        try:
            ranges, calibrated = calibrator.calibrate(graph)
        except Exception:
            checking.result()
            raise
        return ranges, calibrated, checking.result()
