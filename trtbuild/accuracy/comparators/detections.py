"""Compares lists of detections box by box."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from trtbuild.accuracy.allowances import FINITE_ONLY, MOVED_BOXES, STRAY_INTEGERS
from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.comparators.base import (
    FAILED,
    WORST,
    Comparator,
    Counts,
    Finding,
    Judgement,
)
from trtbuild.accuracy.detection import detectors
from trtbuild.accuracy.detection.box_matching import match
from trtbuild.accuracy.detection.detectors import Detector
from trtbuild.accuracy.limits import Limits
from trtbuild.data import Arrays
from trtbuild.recipe.precision import Precision
from trtbuild.records.accuracy import DetectionCounts

MATCHING = {Precision.FP32: 0.999, Precision.TF32: 0.99, Precision.FP16: 0.99}
"""The fraction of detections that must match the reference, for each precision."""
_MATCHING_BELOW_FP16 = 0.95


def detector_of(case: Case, limits: Limits) -> Detector | None:
    """Return a description of the outputs to compare as lists of boxes, or None if there are none.

    Such boxes are matched with the reference's by IoU. If a NonMaxSuppression node in the source
    model produces them, that applies only below fp32: in fp32 they are compared elementwise.
    """
    built_in = case.facts.model.detector if case.facts else None
    if nms := limits.criteria.task.nms:
        detector = detectors.of_recipe(nms, case.expected)
    elif built_in and (
        built_in.is_matched_in_fp32 or limits.precision(built_in.outputs[0]) != Precision.FP32
    ):
        detector = built_in
    else:
        return None
    has_outputs = case.expected.keys() >= set(detector.outputs)
    return detector if has_outputs and not limits.of(detector.outputs[0]).metric else None


@dataclass(frozen=True)
class DetectionLists(Comparator):
    """Compares detections by matching their boxes with the reference's by IoU.

    The required match rate applies to all test cases together. A single case fails only if about
    half of its boxes differ.
    """

    detector: Detector

    def judge(self, case: Case, actual: Arrays, limits: Limits) -> dict[str, Judgement]:
        name, rule = self.detector.outputs[0], self.detector.thresholds
        try:
            self._require_well_formed(actual, case.expected)
            lists = self.detector.read_images(actual), self.detector.read_images(case.expected)
        except ValueError as error:
            return {name: Judgement([Finding(WORST, f"is invalid: {error}")])}
        if case.is_edge_case:  # On a blank or extreme image most scores tie.
            return {name: Judgement(allowances={FINITE_ONLY})}
        images = [match(*pair, rule, limits.tolerance(name)) for pair in zip(*lists, strict=True)]
        tally = sum((image.tally for image in images), DetectionCounts())
        judgement = Judgement(
            error=tally.error / max(tally.matched, 1),
            raw_error=max((image.raw_error for image in images), default=0),
            allowances=set().union(*(image.allowances for image in images)),
            counts=Counter(tally.model_dump(exclude={"error"})),
            images=images,
        )
        for image in images:
            judgement.counts.update(("class", label) for label in image.classes)
            judgement.counts.update(("changed", label) for label in image.changed_classes)
        if tally.lost + tally.gained > max(STRAY_INTEGERS.size, tally.expected / 2):
            judgement.findings.append(Finding(FAILED, f"differs in its {tally}"))
        return {name: judgement}

    def judge_totals(self, output: str, counts: Counts, limits: Limits) -> list[Finding]:
        tally = DetectionCounts(
            **{key: count for key, count in counts.items() if isinstance(key, str)}
        )
        precision, total = limits.precision(output), max(tally.expected, 1)
        least = limits.criteria.detections or MATCHING.get(precision, _MATCHING_BELOW_FP16)
        may_move = 1 - least if precision == Precision.FP32 else max(MOVED_BOXES.size, 1 - least)
        differs = f"differs in its {tally}"
        changed_boxes = max(tally.lost, tally.gained) / total
        findings = [
            Finding.of(changed_boxes, 1 - least + 1e-9, f"{differs}, and {least:.1%} must match"),
            Finding.of(
                tally.moved / total, may_move + 1e-9, f"{differs}, and {may_move:.1%} may move"
            ),
        ]
        for label in [key[1] for key in counts if isinstance(key, tuple) and key[0] == "changed"]:
            changed, count = counts["changed", label], counts["class", label]
            if changed > max(STRAY_INTEGERS.size, count * max(0.75, 1 - least)):
                problem = f"loses or moves {changed} of the {count} detections of class {label}"
                findings.append(Finding(FAILED, problem))
        return findings

    def _require_well_formed(self, actual: Arrays, expected: Arrays) -> None:
        for name in self.detector.outputs:
            shape, wanted = list(actual[name].shape), list(expected[name].shape)
            # An unpadded list holds the boxes of one image, so its length may differ.
            free = int(self.detector.is_unpadded)
            if len(shape) != len(wanted) or shape[free:] != wanted[free:]:
                raise ValueError(f"the output `{name}` has shape {shape}, not {wanted}")
            if not np.isfinite(actual[name]).all():
                raise ValueError(f"the output `{name}` holds NaN or infinity")
