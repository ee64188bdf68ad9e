"""`trtbuild.Engine`."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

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
from trtbuild.engine.runtime.kernel_cache import kernels_of
from trtbuild.engine.runtime.loaded import MOST_SHAPES, LoadedPlan
from trtbuild.engine.runtime.padding import Ladder
from trtbuild.engine.runtime.state import State
from trtbuild.errors import RecipeError, require
from trtbuild.recipe import reads
from trtbuild.recipe.model import Profile
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import Target, resolve

Location = str | os.PathLike[str]


class Engine:
    """A plan, ready to call: `Engine("net.plan")(image=x)["logits"]`.

    The results are arrays of the inputs' kind: numpy's, torch's, or another library's on the GPU.
    They are the caller's own: a later call does not overwrite them.

    `weights` is the ONNX file for a plan whose weights were stripped. `trusted` lets a version
    compatible plan run the host code that it holds. `max_shapes` bounds the input shapes whose
    CUDA graphs are kept.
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
        warm_up: bool = False,
        max_shapes: int = MOST_SHAPES,
    ) -> None:
        self._path = path = Path(plan)
        target, self._manifest = _described(path)
        require(target.flavor, target.module)
        builder = self._manifest.recipe.get("builder", {}) if self._manifest else {}
        if not weights and builder.get("strip_weights"):
            raise _without_weights(path)
        if max_shapes < 1:
            raise RecipeError(f"`max_shapes` is {max_shapes}, and must be at least 1")
        with Device(device) as gpu:
            trt = load_tensorrt(target.module)
            load_plugins(trt, [Path(each) for each in plugins])
            engine = load_plan(trt, path, host_code=trusted)
            if weights:
                refit(trt, engine, Path(weights))
            elif is_stripped(trt, engine):
                raise _without_weights(path)
            stream_weights(engine)
            known = self._manifest and self._manifest.files["onnx"].sha256
            kept = kernels_of(
                known or [path.resolve(), reads.stamp(path)], gpu.gpu, default_folder()
            )
            kernels = kept, path.with_suffix(".kernels")
            loaded = LoadedPlan(
                trt, engine, gpu, graphs=cuda_graphs, kernels=kernels, most_shapes=max_shapes
            )
            self._ladder = Ladder.of(self._manifest) if self._manifest else Ladder()
            self._caller = Caller(loaded, self._ladder)
        self._default_stream = self.new_stream()
        weakref.finalize(self, loaded.keep_kernels)
        if warm_up:
            self.warm_up()

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._caller.interface.inputs]

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self._caller.interface.outputs]

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Takes the inputs by name, as keywords or as one mapping."""
        return self._default_stream(inputs, **named)

    def reset(self) -> None:
        """Forget the state that the calls of this object have left."""
        self._default_stream.reset()

    def new_stream(self) -> Stream:
        """A series of calls with a state of its own, on the same plan."""
        if self._manifest is None:
            return Stream(self._caller, (), {})
        inputs, profiles = self._manifest.bindings.inputs, self._manifest.profiles
        return Stream(self._caller, inputs, profiles[0].dimensions if profiles else {})

    def warm_up(self) -> None:
        """Prepare every profile, so that no call waits for kernels to be compiled or loaded."""
        with self._caller.device:
            self._caller.warm_up(self._ladder.unpadded_shapes())

    def save_kernels(self) -> Path | None:
        """Write the kernels that TensorRT-RTX has compiled so far to NAME.kernels, beside the plan.

        Mainline TensorRT compiles none at run time, so there this writes nothing and gives None.
        """
        if (kernels := self._caller.plan.kernels) is None:
            return None
        with self._caller.device, self._caller.lock:
            kernels.write(path := self._path.with_suffix(".kernels"))
        return path


class Stream:
    """It is called as its `Engine` is. Inputs that are state may be left out of a call."""

    def __init__(self, caller: Caller, inputs: Sequence[TensorSpec], profile: Profile) -> None:
        self._caller, self._lock = caller, threading.Lock()
        self._state = State(inputs, profile, caller.device)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping | None):
            names = (each.name for each in self._caller.interface.inputs)
            raise RecipeError(f"give the inputs by name: {', '.join(names)}")
        given = {**inputs, **named} if inputs else named
        with self._caller.device:
            if not self._state.names or self._state.names & given.keys():
                return self._caller(given)
            with self._lock:
                return self._caller(given, self._state)

    def reset(self) -> None:
        with self._lock:
            self._state.reset()


def _described(plan: Path) -> tuple[Target, Manifest | None]:
    """The manifest beside a plan names its TensorRT, and says more only if it is that plan's."""
    with suppress(RecipeError, OSError):
        manifest = Manifest.read(plan.with_suffix(".json"))
        file = manifest.files.get("plan")
        is_its_own = file and plan.is_file() and file.bytes == plan.stat().st_size
        return resolve(manifest.target), manifest if is_its_own else None
    return resolve("auto"), None


def _without_weights(plan: Path) -> RecipeError:
    return RecipeError(
        f"{plan} was built with `builder.strip_weights`, so it holds no weights",
        fix=f'give it the ONNX file of that build: weights="{plan.with_suffix(".onnx")}"',
    )
