"""What each stage leaves beside its files."""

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
from trtbuild.records.graph import Origin, PassReport, TensorSpec
from trtbuild.records.manifest import Bindings, PlanProfile
from trtbuild.records.precision import PrecisionReport

SOURCE_GRAPH, CASES, RANGES, PLAN = "source.onnx", "cases.npz", "model.ranges", "model.plan"
CODES, SAMPLES = "codes.npz", "samples"
SPLIT_PARTS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
_ROLES = {".onnx": "onnx", ".data": "weights", ".npz": "samples", ".ranges": "ranges"}


def files_by_role(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    return {_ROLES[Path(name).suffix]: folder / name for name in names}


class Exported(Record):
    """Beside SOURCE_GRAPH and CASES."""

    inputs: tuple[TensorSpec, ...]
    origins: dict[str, Origin]
    exporter: str | None
    metadata: dict[str, str]
    accuracy: tuple[StageCheck, ...]
    warnings: tuple[str, ...]


class ExportedPart(Record):
    exported: Exported
    profiles: tuple[Profile, ...]
    has_samples: bool = True
    """Whether it has a folder SAMPLES, which stands for the recipe's `data`."""


class ExportedModel(Record):
    """Beside a folder for each part, and CASES, which call the model as its user does.

    A plain model is one part whose name is empty, so that its folder is this one.
    """

    parts: dict[str, ExportedPart]
    interface: Bindings | None = None
    """With `split` or `kv_cache`, what the loop around the parts takes and gives."""
    generation: Generation | None = None
    accuracy: tuple[StageCheck, ...] = ()
    warnings: tuple[str, ...] = ()


class Rewritten(Record):
    """Beside SOURCE_GRAPH, as the passes so far have left it."""

    origins: dict[str, Origin]
    passes: tuple[PassReport, ...]


class Lowered(Record):
    """Beside NAME.onnx, NAME.npz for a recipe with `data`, and NAME.ranges for int8 and fp8."""

    bindings: Bindings
    origins: dict[str, Origin]
    passes: tuple[PassReport, ...]
    precision: PrecisionReport | None
    arithmetic: Precision
    accuracy: tuple[StageCheck, ...]


class Planned(Record):
    """Beside PLAN."""

    version: str
    profiles: tuple[PlanProfile, ...]


class Runnable(Record):
    """A plan, with all that it takes to check it or time it."""

    module: str
    options: Builder
    bindings: Bindings
    profiles: tuple[PlanProfile, ...]
    padding: Padding | None
    arithmetic: Precision
    files: dict[str, Path]
    """By their role in the manifest."""
    kernels: Path | None = None
    """Where the kernels that TensorRT-RTX compiles for it are kept."""
