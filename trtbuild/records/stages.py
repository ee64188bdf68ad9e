"""What each stage leaves beside its files."""

from __future__ import annotations

from trtbuild.records import Record
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.graph import Origin, PassReport, TensorSpec
from trtbuild.records.manifest import Bindings, PlanProfile
from trtbuild.records.precision import PrecisionReport

SOURCE_GRAPH, CASES, RANGES, PLAN = "source.onnx", "cases.npz", "model.ranges", "model.plan"


class Exported(Record):
    """Beside SOURCE_GRAPH and CASES."""

    inputs: tuple[TensorSpec, ...]
    origins: dict[str, Origin]
    exporter: str | None
    accuracy: tuple[StageCheck, ...]
    warnings: tuple[str, ...]


class Lowered(Record):
    """Beside NAME.onnx, NAME.npz for a recipe with `data`, and NAME.ranges for int8 and fp8."""

    bindings: Bindings
    origins: dict[str, Origin]
    passes: tuple[PassReport, ...]
    precision: PrecisionReport | None
    arithmetic: str
    accuracy: tuple[StageCheck, ...]


class Planned(Record):
    """Beside PLAN."""

    version: str
    profiles: tuple[PlanProfile, ...]
