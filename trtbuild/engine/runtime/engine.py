"""Defines `trtbuild.Engine`, the public class that runs a built plan."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtbuild.cache.folders import default_folder
from trtbuild.data import Array
from trtbuild.engine.library import (
    is_stripped,
    load_plan,
    load_plugins,
    load_tensorrt,
    refit,
    stream_weights,
)
from trtbuild.engine.runtime import greedy
from trtbuild.engine.runtime.bindings import Interface
from trtbuild.engine.runtime.bucket_picker import BucketPicker
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.kernel_cache import kernel_cache_path
from trtbuild.engine.runtime.loaded_plan import MAX_SHAPES, LoadedPlan
from trtbuild.engine.runtime.pairing import pair
from trtbuild.engine.runtime.scratch import ScratchPool
from trtbuild.engine.runtime.streams import Driver, driver_for
from trtbuild.errors import RecipeError, require
from trtbuild.records.build_view import BuildView
from trtbuild.records.ignored_inputs import ignored_inputs
from trtbuild.records.manifest import Bindings, Manifest
from trtbuild.tracking import file_reads

Location = str | os.PathLike[str]


class Engine:
    """Loads a plan and runs it: `Engine("net.plan")(image=x)["logits"]`.

    If a build has several plans, such as an encoder and a decoder, pass its manifest, NAME.json, as
    `plan`. Outputs have the same array type as the inputs: numpy, torch, or another library's GPU
    arrays. A later call never overwrites them.

    `weights` is the ONNX file for a plan that was built without weights. `trusted` lets a
    version-compatible plan run its embedded host code. `max_shapes` limits the number of input
    shapes whose CUDA graphs are kept. `scratch` is for trtbuild's own use: engines that never run
    at the same time can share their scratch memory through it.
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
        max_shapes: int = MAX_SHAPES,
        scratch: ScratchPool | None = None,
    ) -> None:
        path = Path(plan)
        paired = pair(path)
        target, self._manifest = paired.target, paired.manifest
        require(target.flavor, target.module)
        builder = self._manifest.recipe.get("builder", {}) if self._manifest else {}
        if not weights and builder.get("strip_weights"):
            raise _without_weights(path)
        if max_shapes < 1:
            raise RecipeError(f"`max_shapes` is {max_shapes}, but must be at least 1")
        self._callers: dict[Path, Caller] = {}
        with Device(device) as gpu:
            trt = load_tensorrt(target.module)
            load_plugins(trt, [Path(each) for each in plugins])
            for file, manifest in paired.plans.items():
                engine = load_plan(trt, file, host_code=trusted)
                if weights:
                    refit(trt, engine, Path(weights))
                elif is_stripped(trt, engine):
                    raise _without_weights(file)
                stream_weights(engine)
                graph_key = (
                    manifest.files["onnx"].sha256
                    if manifest
                    else [file.resolve(), file_reads.stamp(file)]
                )
                kernels = (
                    kernel_cache_path(graph_key, gpu.gpu, default_folder()),
                    file.with_suffix(".kernels"),
                )
                loaded = LoadedPlan(
                    trt,
                    engine,
                    gpu,
                    graphs=cuda_graphs,
                    kernels=kernels,
                    max_shapes=max_shapes,
                    scratch=scratch,
                )
                self._callers[file] = self._caller = Caller(
                    loaded, BucketPicker.of(manifest) if manifest else None
                )
                weakref.finalize(self, loaded.keep_kernels)
        self._default_stream = self.new_stream()
        if warm_up:
            self.warm_up()

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._interface.inputs]

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self._interface.outputs]

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Run the plan. Pass the inputs by name, as keywords or as one mapping."""
        return self._default_stream(inputs, **named)

    def generate(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Array:
        """Decode greedily, and return each prompt followed by its generated tokens.

        This needs a build with `kv_cache`. Keywords override the model's generation settings.
        """
        return self._default_stream.generate(inputs, **named)

    def reset(self) -> None:
        """Clear the state or the KV cache that earlier calls have left."""
        self._default_stream.reset()

    def new_stream(self) -> Stream:
        """Return a callable that shares this plan, but has a separate state or KV cache."""
        driver = driver_for(self._manifest, list(self._callers.values()))
        return Stream(driver, self._caller.device, self.input_names, self._manifest)

    def warm_up(self) -> None:
        """Prepare every profile, so that no call waits for kernels to be compiled or loaded."""
        with self._caller.device:
            for caller in self._callers.values():
                caller.warm_up()

    def save_kernels(self) -> Path | None:
        """Save the kernels that TensorRT-RTX has compiled to NAME.kernels, beside the plan.

        Return the file's path. Standard TensorRT compiles nothing at run time, so there the result
        is None.
        """
        path = None
        for plan, caller in self._callers.items():
            if caller.plan.kernels:
                with caller.device, caller.lock:
                    caller.plan.kernels.write(path := plan.with_suffix(".kernels"))
        return path

    @property
    def _interface(self) -> Bindings | Interface:
        if self._manifest and (build := BuildView(self._manifest)).has_driver:
            return build.interface
        return self._caller.interface


class Stream:
    """An independent sequence of calls to an `Engine`, with its own model state or KV cache.

    Get one from `Engine.new_stream()`, and call it as you would the `Engine`. It is not a CUDA
    stream.
    """

    def __init__(
        self, driver: Driver, device: Device, names: Sequence[str], manifest: Manifest | None
    ) -> None:
        self._driver, self._device, self._names = driver, device, names
        self._generation = manifest.generation if manifest else None
        # A tokenizer may return keys that do not affect the model, and that the plan lacks.
        self._ignored = ignored_inputs(manifest.metadata) if manifest else frozenset()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        given = self._merged(inputs, named)
        with self._device:
            return self._driver({n: value for n, value in given.items() if n not in self._ignored})

    def generate(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Array:
        return greedy.generate(self, self._generation, self._merged(inputs, named))

    def reset(self) -> None:
        self._driver.reset()

    def _merged(self, inputs: Mapping[str, Any] | None, named: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping | None):
            raise RecipeError(
                "the positional argument is not a mapping of input names to arrays; "
                f"pass the inputs by name: {', '.join(self._names)}"
            )
        return {**inputs, **named} if inputs else named


def _without_weights(plan: Path) -> RecipeError:
    return RecipeError(
        f"{plan} was built with `builder.strip_weights`, so it holds no weights",
        fix=f'pass the ONNX file of that build: weights="{plan.with_suffix(".onnx")}"',
    )
