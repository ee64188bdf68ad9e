"""Defines the results of comparing a stage's outputs with the reference outputs."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from trtbuild.records import Record

Stage = Literal["source", "export", "passes", "precision", "whole", "engine"]


class DetectionCounts(Record):
    """Counts how detections differ from the reference, ignoring boxes near the score threshold."""

    pictures: int = 0
    expected: int = 0
    lost: int = 0
    gained: int = 0
    moved: int = 0
    matched: int = 0
    """The number of boxes that were paired with a reference box, at any score."""
    error: float = 0.0
    """The sum of the relative errors of all matched pairs."""

    def __add__(self, other: DetectionCounts) -> DetectionCounts:
        return DetectionCounts(**{name: value + getattr(other, name) for name, value in self})

    def __str__(self) -> str:
        changes = f"{self.lost} lost, {self.gained} gained, {self.moved} moved"
        return f"{self.expected} detection(s) in {self.pictures} image(s): {changes}"


class Box(Record):
    corners: tuple[float, float, float, float]
    score: float
    label: int


class DetectionImage(Record):
    """An input image with the expected and the actual detections, for the HTML report."""

    case: str
    size: tuple[int, int]
    """The image's width and height, in the same pixels as the boxes."""
    jpeg: str
    """A thumbnail of the image, in Base64."""
    tally: DetectionCounts
    expected: tuple[Box, ...]
    actual: tuple[Box, ...]


class OutputCheck(Record):
    """The result of comparing one output in one test case."""

    name: str
    error: float | None
    """The relative L2 error, or the fraction of integers that differ. None if undefined."""
    raw_error: float | None = None
    """The whole output's error before any allowance. For detections, the worst box's error."""
    tolerance: float
    allowances: tuple[str, ...] = ()
    """The names of the allowances that were used."""
    quantity: str | None = None
    """The part of a mixed output, such as its boxes or its scores, that has the worst error."""
    used_share: float = 0.0
    """The error as a fraction of the output's tightest limit. Above 1, the check fails."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The values of `cosine`, `worst_channel` and `top_k`, where the recipe asks for them."""
    problem: str | None = None
    detections: DetectionCounts | None = None


class CaseCheck(Record):
    """The result of the accuracy check on one test case, after one stage of the build."""

    kind: str
    profile: int
    sizes: dict[str, int]
    method: Literal["values", "shapes"] = "values"
    plan_profile: int | None = None
    """The index of the optimization profile that the plan ran in. Only the engine stage has it."""
    runner: str | None = None
    """What ran the plan in the engine stage: `polygraphy`, or `Engine` in one of its modes."""
    outputs: tuple[OutputCheck, ...] = ()


class StageCheck(Record):
    """The result of the accuracy check on all test cases, after one stage of the build."""

    stage: Stage
    status: Literal["passed", "failed", "not run"]
    note: str = ""
    cases: tuple[CaseCheck, ...] = ()
    pictures: tuple[DetectionImage, ...] = ()
    """The images on which the detections differ most from the reference."""
    samples_read: int | None = None
    """The number of samples in the recipe's `data`. Only the source stage has it."""

    @property
    def samples_judged(self) -> int:
        return sum(case.kind == "sample" for case in self.cases)

    @property
    def allowances(self) -> list[str]:
        return sorted({name for case in self.cases for o in case.outputs for name in o.allowances})

    @property
    def detections(self) -> DetectionCounts | None:
        tallies = [o.detections for case in self.cases for o in case.outputs if o.detections]
        return sum(tallies, DetectionCounts()) if tallies else None

    @property
    def worst_error(self) -> float | None:
        errors = [o.error for case in self.cases for o in case.outputs if o.error is not None]
        return max(errors, default=None)
