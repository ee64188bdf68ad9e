"""Defines the manifest, NAME.json, which records everything that is known about one build."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, field_serializer

from trtbuild.errors import Key, RecipeError
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.recipe.schema.model import Span
from trtbuild.records import Record
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.buckets import BucketCost, Padding
from trtbuild.records.generation import Generation
from trtbuild.records.graph import ConvertedFlow, Origin, PassReport, TensorSpec
from trtbuild.records.hub import HubCommit
from trtbuild.records.latency import Timing, Traffic, Trial
from trtbuild.records.migrations import migrated
from trtbuild.records.precision import PrecisionReport, SlowerLayers

_JSON: TypeAdapter[Any] = TypeAdapter(Any)


class File(Record):
    name: str
    sha256: str
    bytes: int


class SampleFiles(Record):
    """Summarizes the files in a recipe's `data` or `calibration.data`, without their names.

    The names are left out because they may be private.
    """

    key: str
    path: str
    files: int
    suffixes: dict[str, int]
    """The number of files that were read, by file extension."""
    read: str
    """The indices of the files that were read, in sorted order, as in `0-255 300`."""
    sha256: str
    """A hash of the names of all files, and of the contents of the files that were read."""
    subfolders: tuple[str, ...] = Field(default=(), exclude=True)
    """The subfolders that held samples. The summary shows them, and NAME.json omits them."""


class Gpu(Record):
    name: str
    compute_capability: str
    memory: int
    driver: str


class Bindings(Record):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class PlanProfile(Record):
    """One optimization profile of a plan: from the recipe, or appended by trtbuild."""

    dimensions: dict[str, Span]
    specializes: int | None = None
    """For a fixed-shape profile, the index of the profile whose opt shape it has."""
    bucket: Literal["listed", "auto"] | None = None
    """For a profile that exists only as a bucket, whether it was listed or chosen by `auto`."""
    pads_from: dict[str, int] | None = None
    """For any profile that serves as a bucket, the smallest sizes that are padded up to it."""
    repeats: int | None = None
    """For a copy that `builder.repeat_ranges` appends, the index of the profile that it copies."""
    largest_outputs: dict[str, tuple[int, ...] | None] = Field(default_factory=dict)
    """Each output's largest shape in this profile, or None if the shape depends on data."""

    @property
    def is_the_recipes(self) -> bool:
        return self.specializes is None and self.bucket is None and self.repeats is None

    @property
    def is_exact(self) -> bool:
        return all(span.min == span.max for span in self.dimensions.values())


class LeftOut(Record):
    """An optimization that was turned off because the build failed with it.

    It is an optional graph pass, the plan's fixed-shape profiles, or TF32.
    """

    name: str
    reason: str

    def __str__(self) -> str:
        return f"built without trtbuild's optional `{self.name}`. With it enabled, {self.reason}"


class Repair(Record):
    """A workaround for a TensorRT bug at one node: a fusion barrier, a rewrite, or fp32."""

    node: str
    form: RepairForm
    op: str
    origin: Origin
    symptom: str
    reproducer: str
    """The file name of the smallest failing graph, which is in the cache's `failures` folder."""
    part: str = ""
    is_minimal: bool = True
    """False if the search ran out of time, so that this node may not need its workaround."""

    @property
    def key(self) -> str:
        """Return the key with which to list this workaround under a recipe's `repairs`."""
        return f"{self.part}:{self.node}" if self.part else self.node


class Manifest(Record):
    format: Literal[1] = 1
    name: str
    target: str
    recipe: dict[str, Any]
    recipe_paths: tuple[Key, ...] = ()
    """The keys of `recipe` that hold a path. All paths are relative to the manifest's folder."""
    recipe_files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of the recipe file and of each file that it extends, in that order."""
    files: dict[str, File]
    """The build's files by role: `onnx`, and possibly `plan`, `weights`, `samples`, `ranges`."""
    earlier_plans: tuple[File, ...] = ()
    """The plans of an earlier build that `export` left for the next `build` to remove."""
    sources: dict[str, str]
    """The SHA-256 of each file that the graph was made from, except samples and hub files."""
    samples: tuple[SampleFiles, ...] = ()
    hub: HubCommit | None = None
    """For a model from the Hugging Face hub, the commit that was built."""
    versions: dict[str, str]
    gpu: Gpu | None = None
    exporter: str | None = None
    control_flow: tuple[ConvertedFlow, ...] = ()
    """The Python branches and loops that were converted."""
    metadata: dict[str, str] = Field(default_factory=dict)
    """The source model's metadata, such as its class names. NAME.onnx has a copy."""
    bindings: Bindings
    profiles: tuple[PlanProfile, ...]
    padding: Padding | None = None
    bucket_cost: BucketCost | None = None
    passes: tuple[PassReport, ...]
    left_out: tuple[LeftOut, ...] = ()
    repairs: tuple[Repair, ...] = ()
    margin: float = 1
    """The fraction of the tolerance that the graph was held to on the CPU, so the plan passed."""
    precision: PrecisionReport | None = None
    slower_layers: tuple[SlowerLayers, ...] = ()
    arithmetic: Precision
    """The lowest precision in the graph, which sets the engine check's default tolerance."""
    accuracy: tuple[StageCheck, ...]
    latency: tuple[Timing, ...] = ()
    traffic: Traffic | None = None
    tuning: tuple[Trial, ...] = ()
    warnings: tuple[str, ...] = ()
    interface: Bindings | None = None
    """The inputs and outputs of `Engine`, for a build with `kv_cache` or `split`."""
    generation: Generation | None = None
    """How to call the decoder, for a build with `kv_cache`."""
    parts: dict[str, Manifest] = Field(default_factory=dict)
    """The manifests of a multi-part build, in run order. `files` then has `PART.ROLE` keys."""
    removed: tuple[str, ...] = Field(default=(), exclude=True)
    """The files of an earlier build that this build removed. Only the summary shows them."""

    @field_serializer("accuracy")
    def _without_images(self, checks: tuple[StageCheck, ...]) -> tuple[StageCheck, ...]:
        """Leave the user's images out of the JSON. Only the HTML report may show them."""
        return tuple(check.model_copy(update={"pictures": ()}) for check in checks)

    @property
    def plans(self) -> list[File]:
        return [file for role, file in self.files.items() if role.endswith("plan")]

    @property
    def sample_copies(self) -> list[File]:
        return [file for role, file in self.files.items() if role.endswith("samples")]

    @property
    def tensorrt_module(self) -> str:
        return "tensorrt_rtx" if self.target.startswith("rtx") else "tensorrt"

    def with_engine_check(self, check: StageCheck) -> Manifest:
        earlier = (each for each in self.accuracy if each.stage != "engine")
        return self.model_copy(update={"accuracy": (*earlier, check)})

    def with_warning(self, warning: str) -> Manifest:
        return self.model_copy(update={"warnings": (*self.warnings, warning)})

    @classmethod
    def beside(cls, plan: Path) -> Manifest:
        """Read a plan's manifest: NAME.json for NAME.plan, or its section for NAME.PART.plan."""
        direct, parent = plan.with_suffix(".json"), plan.with_suffix("").with_suffix(".json")
        if direct.exists() or not parent.exists():
            return cls.read(direct)
        return cls.read(parent).parts.get(plan.suffixes[-2][1:]) or cls.read(direct)

    @classmethod
    def read(cls, path: Path) -> Manifest:
        try:
            return cls.model_validate(migrated(_JSON.validate_json(path.read_bytes())))
        except OSError as error:
            raise RecipeError(f"cannot read the manifest {path}: {error.strerror}") from error
        except ValidationError as error:
            newer = any(problem["loc"] == ("format",) for problem in error.errors())
            raise RecipeError(
                f"{path} comes from a newer trtbuild"
                if newer
                else f"{path} is damaged, or is not a manifest",
                fix="upgrade trtbuild" if newer else "run `trtbuild build` to write it again",
            ) from error
