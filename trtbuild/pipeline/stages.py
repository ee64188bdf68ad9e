"""One recipe on its way through the stages, each taken from the cache where it can be.

    source -export-> fp32 ONNX -passes, precision-> NAME.onnx -plan-> NAME.plan -engine check

A stage's code is imported only when it must run, so an unchanged build loads nothing heavy.
"""

from __future__ import annotations

import gc
import platform
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import trtbuild
from trtbuild.cache.store import Cache, Entry
from trtbuild.engine.gpu import find_gpu
from trtbuild.errors import MachineError
from trtbuild.profiles.optimization import plan_profiles, require_room
from trtbuild.recipe import Recipe
from trtbuild.records.accuracy import StageCheck
from trtbuild.records.manifest import Gpu, Manifest
from trtbuild.records.precision import Calibrated
from trtbuild.records.stages import CASES, PLAN, SOURCE_GRAPH, Exported, Lowered, Planned
from trtbuild.targets.target import Target, resolve

if TYPE_CHECKING:
    from trtbuild.pipeline.lower import Patched

# A key lists what a stage ignores, so that a new recipe key is a dependency until proven none.
_AFTER_EXPORT = "name precision keep calibration bindings target passes builder verify".split()
_AFTER_RANGES = "name keep builder verify".split()
_WORTH_COLLECTING = 1 << 26  # bytes
_ROLES = {".onnx": "onnx", ".data": "weights", ".npz": "samples", ".ranges": "ranges"}


@dataclass
class Pipeline:
    recipe: Recipe
    cache: Cache

    @cached_property
    def target(self) -> Target:
        return resolve(self.recipe.target)

    @cached_property
    def gpu(self) -> Gpu | None:
        return find_gpu(self.recipe.builder.device)

    @cached_property
    def exported(self) -> Entry[Exported]:
        def make(folder: Path) -> Exported:
            from trtbuild.pipeline.export import export_model

            return export_model(self.recipe, folder)

        recipe = self.recipe
        checks = (
            recipe.verify_before_lowering,
            [*recipe.verify.outputs],
            recipe.verify.samples_checked,
        )
        return self.cache.stage(
            "export", [recipe.as_json(without=_AFTER_EXPORT), checks], Exported, make
        )

    @cached_property
    def lowered(self) -> Entry[Lowered]:
        recipe, exported = self.recipe, self.exported

        @cache
        def patched() -> Patched:
            from trtbuild.pipeline.lower import Patched

            self._free_earlier_stages()
            return Patched(recipe, self.target, exported.record, exported.folder)

        key: list[object] = [exported.digest, self.target]
        measured = None
        if recipe.precision != "fp32":
            own = recipe.as_json(without=_AFTER_RANGES)
            ranges = self.cache.stage(
                "ranges", [*key, own], Calibrated, lambda folder: patched().calibrate(folder)
            )
            measured = ranges.record, ranges.folder
            key += [ranges.digest, ranges.sources]  # the passes' files were read for the ranges
        key.append(recipe.as_json(without=["builder"]))
        lowered = self.cache.stage(
            "graph", key, Lowered, lambda folder: patched().lower(measured, folder)
        )
        return replace(lowered, sources=ranges.sources | lowered.sources) if measured else lowered

    @cached_property
    def planned(self) -> Entry[Planned]:
        lowered = self.lowered

        def make(folder: Path) -> Planned:
            from trtbuild.pipeline.plan import build_plan

            self._free_earlier_stages()
            if gpu := self.gpu:
                inputs, profiles = lowered.record.bindings.inputs, self.recipe.profiles
                require_room(inputs, profiles, "max", gpu.memory, f"{gpu.name} has", MachineError)
            failures = self.cache.folder / "failures"
            return build_plan(self.recipe, self.target, lowered.record, self.onnx, folder, failures)

        graph = lowered.files, lowered.record.bindings
        key = graph, self.recipe.profiles, self.recipe.builder, self.target, self.gpu
        return self.cache.stage("plan", key, Planned, make)

    @cached_property
    def engine_check(self) -> StageCheck:
        if self.gpu is None:
            return StageCheck(stage="engine", status="not run", note="this machine has no GPU")
        manifest, source = self.plan_manifest(), self.exported.folder

        def make(_: Path) -> StageCheck:
            from trtbuild.accuracy.cases import load_cases
            from trtbuild.accuracy.ties import with_rankings
            from trtbuild.graph import files
            from trtbuild.pipeline.engine_check import check_engine

            cases, scratch = load_cases(source / CASES), self.cache.scratch()
            if any("int" in spec.dtype for spec in manifest.bindings.outputs):
                cases = with_rankings(files.load(source / SOURCE_GRAPH), cases)
            return check_engine(self.recipe, manifest, self.plan, self.onnx, cases, scratch)

        key = self.exported.digest, self.planned.digest, self.recipe.as_json(), self.gpu
        return self.cache.stage("engine", key, StageCheck, make).record

    @property
    def onnx(self) -> Path:
        return self.graph_files()["onnx"]

    @property
    def plan(self) -> Path:
        return self.planned.folder / PLAN

    def graph_files(self) -> dict[str, Path]:
        """By their role in the manifest."""
        return {
            _ROLES[Path(name).suffix]: self.lowered.folder / name for name in self.lowered.files
        }

    def graph_manifest(self) -> Manifest:
        exported, lowered = self.exported.record, self.lowered.record
        unbuilt = StageCheck(stage="engine", status="not run", note="no plan was built")
        return Manifest(
            name=self.recipe.name,
            target=str(self.target),
            recipe=self.recipe.as_json(),
            files={
                role: self.lowered.files[path.name] for role, path in self.graph_files().items()
            },
            sources=self.exported.sources | self.lowered.sources,
            versions=self._versions(),
            exporter=exported.exporter,
            bindings=lowered.bindings,
            profiles=tuple(plan_profiles(self.recipe.profiles, specialize=False)),
            passes=lowered.passes,
            precision=lowered.precision,
            arithmetic=lowered.arithmetic,
            accuracy=(*exported.accuracy, *lowered.accuracy, unbuilt),
            warnings=exported.warnings + (lowered.precision.warnings if lowered.precision else ()),
        )

    def plan_manifest(self) -> Manifest:
        manifest, planned = self.graph_manifest(), self.planned
        plan = planned.files[PLAN].model_copy(update={"name": f"{manifest.name}.plan"})
        return manifest.model_copy(
            update={
                "files": {"plan": plan} | manifest.files,
                "versions": manifest.versions | {self.target.module: planned.record.version},
                "gpu": self.gpu,
                "profiles": planned.record.profiles,
            }
        )

    def _free_earlier_stages(self) -> None:
        """Models and graphs have cycles, so they hold their weights until a full collection."""
        if sum(file.bytes for file in self.exported.files.values()) > _WORTH_COLLECTING:
            gc.collect()

    def _versions(self) -> dict[str, str]:
        model = self.recipe.model
        packages = ["onnx", "onnxsim", "onnx-graphsurgeon", "onnxruntime"]
        packages += [] if model.onnx else ["torch", "onnxscript"]
        packages += ["transformers"] * bool(model.huggingface) + ["timm"] * bool(model.timm)
        found = {d.name: d.version for name in packages for d in metadata.distributions(name=name)}
        return {"trtbuild": trtbuild.__version__, "python": platform.python_version()} | found
