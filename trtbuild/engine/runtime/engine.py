"""`trtbuild.Engine`."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.cache.digests import of_value
from trtbuild.cache.store import default_folder
from trtbuild.engine.library import (
    is_stripped,
    load_plan,
    load_plugins,
    load_tensorrt,
    refit,
    stream_weights,
)
from trtbuild.engine.runtime.calls import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.loaded import LoadedPlan
from trtbuild.errors import RecipeError, require
from trtbuild.recipe import reads
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import Target, resolve

Location = str | os.PathLike[str]


class Engine:
    """A plan, ready to call: `Engine("net.plan")(image=x)["logits"]`.

    numpy arrays give numpy arrays. torch CUDA tensors are used in place, and give torch tensors.
    Results are the caller's own: a later call does not overwrite them.

    `weights` is the ONNX file for a plan whose weights were stripped. `trusted` lets a version
    compatible plan run the host code that it holds.
    """

    def __init__(
        self,
        plan: Location,
        *,
        device: int = 0,
        cuda_graphs: bool = True,
        plugins: Sequence[Location] = (),
        weights: Location | None = None,
        trusted: bool = False,
    ) -> None:
        path, target = Path(plan), _target_of(Path(plan))
        require(target.flavor, target.module)
        if not weights and _was_built_stripped(path):
            raise _without_weights(path)
        with Device(device) as gpu:
            trt = load_tensorrt(target.module)
            load_plugins(trt, [Path(each) for each in plugins])
            engine = load_plan(trt, path, host_code=trusted)
            if weights:
                refit(trt, engine, Path(weights))
            elif is_stripped(trt, engine):
                raise _without_weights(path)
            stream_weights(engine)
            key = of_value([path.resolve(), reads.stamp(path), gpu.gpu, trt.__version__])
            kernels = default_folder() / "kernels" / key[:32]
            loaded = LoadedPlan(trt, engine, gpu, graphs=cuda_graphs, kernels=kernels)
            self._caller = Caller(loaded)
        self._device, self._lock = gpu, threading.Lock()
        weakref.finalize(self, loaded.save_kernels)

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._caller.interface.inputs]

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self._caller.interface.outputs]

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Takes the inputs by name, as keywords or as one mapping."""
        if not isinstance(inputs, Mapping | None):
            raise RecipeError(f"give the inputs by name: {', '.join(self.input_names)}")
        with self._lock, self._device:
            return self._caller({**inputs, **named} if inputs else named)


def _target_of(plan: Path) -> Target:
    """The manifest beside a plan says which TensorRT made it."""
    with suppress(RecipeError):
        return resolve(Manifest.read(plan.with_suffix(".json")).target)
    return resolve("auto")


def _was_built_stripped(plan: Path) -> bool:
    with suppress(RecipeError, OSError):
        manifest = Manifest.read(plan.with_suffix(".json"))
        is_its_own = (
            "plan" in manifest.files and manifest.files["plan"].bytes == plan.stat().st_size
        )
        return is_its_own and bool(manifest.recipe.get("builder", {}).get("strip_weights"))
    return False


def _without_weights(plan: Path) -> RecipeError:
    return RecipeError(
        f"{plan} was built with `builder.strip_weights`, so it holds no weights",
        fix=f'give it the ONNX file of that build: weights="{plan.with_suffix(".onnx")}"',
    )
