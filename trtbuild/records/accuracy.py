"""The outcome of comparing a stage with the reference."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from trtbuild.records import Record

Stage = Literal["source", "export", "passes", "precision", "whole", "engine"]


class Tally(Record):
    """How detections compare. Those within the allowance of the score threshold do not count."""

    pictures: int = 0
    expected: int = 0
    lost: int = 0
    gained: int = 0
    moved: int = 0
    matched: int = 0
    """Pairs of boxes, at any score."""
    error: float = 0.0
    """The sum of those pairs' relative errors."""

    def __add__(self, other: Tally) -> Tally:
        return Tally(**{name: value + getattr(other, name) for name, value in self})

    def __str__(self) -> str:
        changes = f"{self.lost} lost, {self.gained} gained, {self.moved} moved"
        return f"{self.expected} detection(s) in {self.pictures} picture(s): {changes}"


class Box(Record):
    corners: tuple[float, float, float, float]
    score: float
    label: int


class DetectionImage(Record):
    """An input with the source's detections and a stage's."""

    case: str
    size: tuple[int, int]
    """Its width and height, in the boxes' pixels."""
    jpeg: str
    """A small copy, in Base64."""
    tally: Tally
    expected: tuple[Box, ...]
    actual: tuple[Box, ...]


class OutputCheck(Record):
    name: str
    error: float | None
    """Relative L2 error, or the share of integers that differ. None where neither exists."""
    raw_error: float | None = None
    """The same for the whole output, before any allowance. For detections, the worst box's."""
    tolerance: float
    allowances: tuple[str, ...] = ()
    """The names of the allowances that were used."""
    quantity: str | None = None
    """Where an output mixes several quantities, the worst one, whose error `error` is."""
    used_share: float = 0.0
    """How much of its tightest limit the output uses: above 1 if it is wrong."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The values of `cosine`, `worst_channel` and `top_k`, where the recipe asks for them."""
    problem: str | None = None
    detections: Tally | None = None


class CaseCheck(Record):
    """One stage at one shape."""

    kind: str
    profile: int
    sizes: dict[str, int]
    method: Literal["values", "shapes"] = "values"
    plan_profile: int | None = None
    """For the engine, the profile of the plan that it ran in."""
    runner: str | None = None
    """For the engine, what ran the plan: `polygraphy`, or `Engine` with its CUDA graphs."""
    outputs: tuple[OutputCheck, ...] = ()


class StageCheck(Record):
    stage: Stage
    status: Literal["passed", "failed", "not run"]
    note: str = ""
    cases: tuple[CaseCheck, ...] = ()
    pictures: tuple[DetectionImage, ...] = ()
    """Those on which the detections differ most."""
    samples_read: int | None = None
    """For the source stage, how many samples the recipe's `data` holds."""

    @property
    def samples_judged(self) -> int:
        return sum(case.kind == "sample" for case in self.cases)

    @property
    def allowances(self) -> list[str]:
        return sorted({name for case in self.cases for o in case.outputs for name in o.allowances})

    @property
    def detections(self) -> Tally | None:
        tallies = [o.detections for case in self.cases for o in case.outputs if o.detections]
        return sum(tallies, Tally()) if tallies else None

    @property
    def worst_error(self) -> float | None:
        errors = [o.error for case in self.cases for o in case.outputs if o.error is not None]
        return max(errors, default=None)
