"""Writes a model's folder for Triton or DeepStream.

Earlier plans stay as older versions, and any other file is backed up before it is replaced.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

import onnx_graphsurgeon as gs

from trtbuild import writing
from trtbuild.cache.digests import Digests
from trtbuild.commands.packaging.labels import Labels, classes_of_detector
from trtbuild.errors import ModelError
from trtbuild.graph.io import files
from trtbuild.pipeline.artifacts.stored import Stored
from trtbuild.recipe import Recipe
from trtbuild.records.manifest import Manifest
from trtbuild.records.package import Packaged, Server
from trtbuild.tracking import file_reads

PLAN = "model.plan"
_FIX = "choose another folder for the server"


class Unservable(ModelError):
    """Raised when a build cannot be served by Triton or DeepStream, whatever their config says."""


@dataclass(frozen=True)
class BuildToPackage:
    """A finished build, with its recipe and its class names."""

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
        """The number of classes of an object detector that uses `postprocess.nms`.

        It is None for any other model, or if the number is not fixed.
        """
        nms = self.recipe.postprocess.nms
        return (nms.classes or classes_of_detector(self.graph)) if nms else None


@dataclass
class ServerFiles:
    """The config and other files that one server needs beside the plan."""

    server: Server
    config_name: str
    config: Callable[[int], str]
    """A function that returns the config's text for a plan's version number."""
    files: Mapping[str, bytes]
    """The contents of the other files, by their path in the model's folder."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def deliver(bundle: ServerFiles, model: BuildToPackage, root: Path, digests: Digests) -> Packaged:
    """Write the plan, the server's config and its other files to `root`/NAME.

    The plan goes to `VERSION/model.plan`. If it differs from the newest plan there, it gets the
    next version number.
    """
    folder, plan = root / model.manifest.name, model.manifest.files["plan"]
    writing.require_writable(folder, "the server's folder", _FIX)
    with writing.lock(folder):
        numbered = (each.name for each in folder.glob("*") if each.name.isdecimal())
        latest = max(map(int, numbered), default=0)
        is_new = digests.of(folder / str(latest) / PLAN) != plan.sha256
        version = latest + is_new
        wanted = {**bundle.files, bundle.config_name: bundle.config(version).encode()}
        changed = {
            name: new for name, new in wanted.items() if not _has_content(folder / name, new)
        }
        backups = {_backup_of(folder, name): name for name in changed if (folder / name).exists()}
        contents: dict[str, writing.Content] = {
            **{backup: writing.Copy(folder / name) for backup, name in backups.items()},
            **changed,
        }
        if is_new:  # The plan goes last, so that a polling server never sees it without its config.
            contents[f"{version}/{PLAN}"] = writing.Copy(model.build.paths[plan.name])
        if contents:
            writing.publish(folder, contents, _FIX)
    for name in wanted:  # Mark unchanged files as used too, so that no report overwrites them.
        file_reads.note(folder / name)
    kept = (f"the earlier file is kept as {folder / each}" for each in backups)
    return Packaged(
        server=bundle.server,
        config=str(folder / bundle.config_name),
        plan=str(folder / str(version) / PLAN),
        version=version,
        is_new=is_new,
        notes=(*bundle.notes, *kept),
        warnings=tuple(bundle.warnings),
    )


def _has_content(path: Path, content: bytes) -> bool:
    with file_reads.unrecorded():
        return path.exists() and path.read_bytes() == content


def _backup_of(folder: Path, name: str) -> str:
    backups = (f"{name}.~{number}~" for number in count(1))
    return next(each for each in backups if not (folder / each).exists())
