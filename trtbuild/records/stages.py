"""Defines the record that each stage stores in the cache, and the names of the stage's files."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.model import Profile
from trtbuild.records import Record
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.buckets import Padding
from trtbuild.records.generation import Generation
from trtbuild.records.graph import ConvertedFlow, Origin, PassReport, TensorSpec
from trtbuild.records.manifest import Bindings, LeftOut, PlanProfile, Repair
from trtbuild.records.precision import Calibrated, PrecisionReport

SOURCE_GRAPH, CASES, RANGES, PLAN = "source.onnx", "cases.npz", "model.ranges", "model.plan"
CODES, SAMPLES = "codes.npz", "samples"
SPLIT_PARTS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
_ROLES = {".onnx": "onnx", ".data": "weights", ".npz": "samples", ".ranges": "ranges"}


def files_by_role(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    return {_ROLES[Path(name).suffix]: folder / name for name in names}


class Exported(Record):
    """The result of exporting one graph. Its files are the fp32 ONNX graph and its test cases."""

    inputs: tuple[TensorSpec, ...]
    origins: dict[str, Origin]
    exporter: str | None
    control_flow: tuple[ConvertedFlow, ...] = ()
    metadata: dict[str, str]
    accuracy: tuple[StageCheck, ...]
    warnings: tuple[str, ...]


class ExportedPart(Record):
    exported: Exported
    profiles: tuple[Profile, ...]
    has_samples: bool = True
    """Whether the part has a SAMPLES folder, which replaces the recipe's `data` for this part."""


class ExportedModel(Record):
    """The result of the export stage, for a model of one or several graphs.

    Each graph has a subfolder in the cache entry, next to the end-to-end test cases. A plain model
    is one graph with an empty name, so its files are directly in the entry's folder.
    """

    parts: dict[str, ExportedPart]
    interface: Bindings | None = None
    """The inputs and outputs of the whole model, for `split` and `kv_cache`."""
    generation: Generation | None = None
    accuracy: tuple[StageCheck, ...] = ()
    warnings: tuple[str, ...] = ()


class Rewritten(Record):
    """The result of running graph passes. Its one file is the rewritten ONNX graph."""

    origins: dict[str, Origin]
    passes: tuple[PassReport, ...]


class Measured(Record):
    """The result of calibration. Its files hold tensor ranges and any GPTQ-rounded weights."""

    calibrated: Calibrated
    passes_check: StageCheck
    """The check of the graph that was measured."""


class Lowered(Record):
    """The result of the precision stage.

    Its files are NAME.onnx, NAME.npz if the recipe has `data`, and NAME.ranges for int8 and fp8.
    """

    bindings: Bindings
    origins: dict[str, Origin]
    passes: tuple[PassReport, ...]
    precision: PrecisionReport | None
    arithmetic: Precision
    accuracy: tuple[StageCheck, ...]


class Planned(Record):
    """The result of the TensorRT build. Its one file is the plan."""

    version: str
    profiles: tuple[PlanProfile, ...]


class Recovered(Record):
    """The workarounds that a failing build needed, cached so that a rebuild skips the search."""

    left_out: tuple[LeftOut, ...]
    repairs: tuple[Repair, ...]
    margin: float


class Runnable(Record):
    """A plan, with everything that is needed to check it or to time it."""

    module: str
    options: Builder
    bindings: Bindings
    profiles: tuple[PlanProfile, ...]
    padding: Padding | None
    arithmetic: Precision
    files: dict[str, Path]
    """The build's files, by their role in the manifest."""
    kernels: Path | None = None
    """The file that caches the kernels which TensorRT-RTX compiles for this plan."""
