"""Reports this machine's GPUs and package versions, and which commands can run on it."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from typing import Literal

import trtbuild
from trtbuild.cache.folders import default_folder
from trtbuild.engine.builder_options import check_options
from trtbuild.engine.gpu import find_gpu, require_gpu
from trtbuild.errors import MachineError, require
from trtbuild.recipe.schema.builder import Builder
from trtbuild.records import Record
from trtbuild.records.manifest import Gpu
from trtbuild.targets.target import installed_release, require_installed, resolve

_PACKAGES = "onnx onnxruntime onnxsim onnx-graphsurgeon polygraphy torch transformers timm".split()


class MachineFacts(Record):
    kind: Literal["machine"] = "machine"
    platform: str
    versions: dict[str, str]
    gpus: tuple[Gpu, ...]
    target: str
    """The target that `target: auto` resolves to on this machine."""
    cache: str
    can: tuple[str, ...]
    cannot: dict[str, str]
    """Maps each thing that this machine cannot do to the reason."""

    def system_rows(self) -> Iterator[tuple[str, str]]:
        yield "platform", self.platform
        yield "versions", ", ".join(f"{name} {number}" for name, number in self.versions.items())
        for index, gpu in enumerate(self.gpus):
            memory = f"{gpu.memory / (1 << 30):.0f} GiB"
            yield f"GPU {index}", f"{gpu.name} ({gpu.compute_capability}), {memory}, {gpu.driver}"
        if not self.gpus:
            yield "GPU", "none"

    def rows(self) -> Iterator[tuple[str, str]]:
        yield from self.system_rows()
        yield "target", f"`auto` is {self.target}"
        yield "cache", self.cache
        yield "can", ", ".join(self.can)
        yield from (("cannot", f"{what}: {why}") for what, why in self.cannot.items())


def inspect_machine() -> MachineFacts:
    target, gpus = resolve("auto"), present_gpus()

    def build() -> None:
        require_installed(target)
        check_options(Builder(), target, find_gpu())

    def run() -> None:
        require_installed(target)
        require_gpu(0, "running a plan")

    needs: dict[str, Callable[[], None]] = {
        "export ONNX files": lambda: None,
        "export torch models": lambda: require("torch", "torch", "onnxscript"),
        "export Hugging Face models": lambda: require("huggingface", "torch", "transformers"),
        "export timm models": lambda: require("timm", "torch", "timm"),
        "build plans": build,
        "run plans": run,
    }
    cannot = {}
    for ability, need in needs.items():
        try:
            need()
        except MachineError as error:
            cannot[ability] = "; ".join(filter(None, [error.what, error.fix]))
    versions = {"trtbuild": trtbuild.__version__, "python": platform.python_version()}
    releases = {"tensorrt": installed_release("tensorrt"), "tensorrt_rtx": installed_release("rtx")}
    versions |= {name: release for name, release in releases.items() if release}
    versions |= {name: d.version for name in _PACKAGES for d in metadata.distributions(name=name)}
    return MachineFacts(
        platform=platform.platform(),
        versions=versions,
        gpus=tuple(gpus),
        target=str(target),
        cache=str(default_folder()),
        can=tuple(ability for ability in needs if ability not in cannot),
        cannot=cannot,
    )


def present_gpus() -> list[Gpu]:
    found: list[Gpu] = []
    with suppress(MachineError):  # Raised after the last GPU, or if cuda-bindings is missing.
        while gpu := find_gpu(len(found)):
            found.append(gpu)
    return found
