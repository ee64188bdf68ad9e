"""A server's folder for one model, in which no plan and no edited file is ever lost."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

import onnx_graphsurgeon as gs
from filelock import FileLock

from trtbuild.cache.digests import Digests, of_value
from trtbuild.commands.packaging.labels import Labels, classes_of_detector
from trtbuild.errors import ModelError
from trtbuild.graph import files
from trtbuild.pipeline.stored import Stored
from trtbuild.recipe import Recipe
from trtbuild.records.manifest import Manifest
from trtbuild.records.package import Packaged, Server

PLAN = "model.plan"


class Unservable(ModelError):
    """The server's config cannot express this build."""


@dataclass(frozen=True)
class Subject:
    recipe: Recipe
    build: Stored
    labels: Labels

    @property
    def manifest(self) -> Manifest:
        return self.build.manifest

    @cached_property
    def graph(self) -> gs.Graph:
        onnx = self.build.path("onnx")
        assert onnx
        return files.load(onnx)

    @cached_property
    def detector_classes(self) -> int | None:
        """The number of classes of a model with `postprocess.nms`, if that is fixed."""
        nms = self.recipe.postprocess.nms
        return (nms.classes or classes_of_detector(self.graph)) if nms else None


@dataclass
class Bundle:
    server: Server
    config_name: str
    config: Callable[[int], str]
    """Its text, given the plan's version."""
    files: Mapping[str, bytes]
    """By their path in the model's folder."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def deliver(bundle: Bundle, subject: Subject, root: Path, digests: Digests) -> Packaged:
    folder, plan = root / subject.manifest.name, subject.manifest.files["plan"]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(Path(tempfile.gettempdir(), f"trtbuild-{of_value(folder.resolve())[:16]}.lock")):
        numbered = (each.name for each in folder.iterdir() if each.name.isdecimal())
        latest = max(map(int, numbered), default=0)
        is_new = digests.of(folder / str(latest) / PLAN) != plan.sha256
        version, draft = latest + is_new, folder / ".partial"
        shutil.rmtree(draft, ignore_errors=True)  # left by a killed run
        draft.mkdir()
        try:
            if is_new:
                shutil.copyfile(subject.build.paths[plan.name], draft / PLAN)
            contents = {**bundle.files, bundle.config_name: bundle.config(version).encode()}
            kept = [_replace(folder / name, content, draft) for name, content in contents.items()]
            if is_new:  # a server that polls finds the version only once its config is there
                draft.rename(folder / str(version))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return Packaged(
        server=bundle.server,
        config=str(folder / bundle.config_name),
        plan=str(folder / str(version) / PLAN),
        version=version,
        is_new=is_new,
        notes=(*bundle.notes, *(f"the earlier file is kept as {each}" for each in kept if each)),
        warnings=tuple(bundle.warnings),
    )


def _replace(path: Path, content: bytes, drafts: Path) -> Path | None:
    """Gives the numbered backup of a file that held something else."""
    backup = None
    if path.exists():
        if path.read_bytes() == content:
            return None
        backups = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
        shutil.copyfile(path, backup := next(each for each in backups if not each.exists()))
    path.parent.mkdir(exist_ok=True)
    (draft := drafts / path.name).write_bytes(content)
    draft.replace(path)
    return backup
