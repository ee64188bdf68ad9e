"""Writes `config.pbtxt` for Triton's TensorRT backend, and the files that it refers to."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

from trtbuild.commands.packaging.pbtxt import Constant, dumps
from trtbuild.commands.packaging.server_folder import BuildToPackage, ServerFiles, Unservable
from trtbuild.commands.packaging.shape_tensors import shape_inputs
from trtbuild.commands.packaging.triton_batching import Batching, CannotBatch, batching_of
from trtbuild.commands.packaging.triton_profiles import ProfileChooser
from trtbuild.data import Array, state_values
from trtbuild.data.generated import generate
from trtbuild.errors import listed
from trtbuild.profiles.kinds import with_kinds
from trtbuild.profiles.optimization import Sizes, corner, overall_bounds, with_constants_fixed
from trtbuild.recipe.dim_expressions import names_in
from trtbuild.recipe.schema.processing import CLASSES
from trtbuild.records.graph import TensorSpec

Message = dict[str, Any]
_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"} | {
    name: name.upper() for name in ("int8", "uint8", "int32", "int64", "bool")
}
_LABELS = "labels.txt"
_LIVE_SEQUENCES = 64
_IDLE_MICROSECONDS = 60_000_000  # Triton's default of 1 s would drop a stream that pauses.


def bundle(model: BuildToPackage) -> ServerFiles:
    config = _Config(model)
    text = f"# Written by `trtbuild package`.\n{dumps(config.message())}"
    return ServerFiles(
        "triton", "config.pbtxt", lambda _: text, config.files, config.notes, config.warnings
    )


class _Config:
    def __init__(self, model: BuildToPackage) -> None:
        self.model, self.profiles = model, model.manifest.profiles
        self.ranges = [each.dimensions for each in self.profiles if each.is_the_recipes]
        self.inputs = with_kinds(model.manifest.bindings.inputs, {})
        self.files: dict[str, bytes] = {}
        self.notes: list[str] = []
        self.warnings = list(_server_options(model))
        has_values = any(spec.values is not None for spec in self.inputs)
        self.shape_inputs = shape_inputs(model.graph) if has_values else set()
        self.batching = self._batching()
        self.chooser = ProfileChooser(
            self.inputs, self.profiles, self.batching.dimension if self.batching else None
        )

    def message(self) -> Message:
        states = [spec for spec in self.inputs if spec.fed_by]
        fed = {spec.fed_by for spec in states}
        outputs = [spec for spec in self.model.manifest.bindings.outputs if spec.name not in fed]
        offered, labelled = self._profiles(), self._labelled(outputs)
        return {
            "name": self.model.manifest.name,
            "platform": "tensorrt_plan",
            "max_batch_size": self.batching.most if self.batching else 0,
            "input": [self._tensor(spec) for spec in self.inputs if not spec.fed_by],
            "output": [
                self._tensor(spec) | {"label_filename": _LABELS if spec in labelled else None}
                for spec in outputs
            ],
            "instance_group": {
                "kind": Constant("KIND_GPU"),
                "profile": list(map(str, offered)) or None,
            },
            "dynamic_batching": {} if self.batching and not states else None,
            "sequence_batching": self._sequences(states) if states else None,
            # A warm-up request belongs to no sequence, so it has nowhere to keep a state.
            "model_warmup": None if states else [self._warm_up(i, offered) for i in offered or [0]],
        }

    def _batching(self) -> Batching | None:
        try:
            batching = batching_of(self.model)
        except CannotBatch as reason:
            self.notes.append(f"requests are not batched, since {reason}")
            return None
        name, most = batching.dimension, batching.most
        self.notes.append(f"requests are batched along `{name}`, up to {most} independent row(s)")
        if most < (widest := overall_bounds(self.ranges)[name][1]):
            self.warnings.append(
                f"Triton will refuse more than {most} rows, though the plan takes {widest} at some "
                f"sizes. Give every profile the same range of `{name}`"
            )
        return batching

    def _profiles(self) -> list[int]:
        if unused := self.chooser.never_picked():
            fix = "; build with `builder.repeat_ranges: true` so that it picks the opt profile"
            self.warnings.append(
                f"Triton would never pick the exact profile(s) {listed(unused, 16)}, so they are "
                f"left out{'' if self.model.recipe.builder.repeat_ranges else fix}"
            )
        return [index for index in self.chooser.offered() if index not in unused]

    def _tensor(self, spec: TensorSpec) -> Message:
        dims = self._dims(spec)
        return {
            "name": spec.name,
            "data_type": _type_of(spec),
            "dims": dims or [1],
            "reshape": None if dims else {"shape": []},
            "is_shape_tensor": True if spec.name in self.shape_inputs else None,
        }

    def _dims(self, spec: TensorSpec) -> list[int]:
        if not spec.shape:
            raise Unservable(
                f"`{spec.name}` is a scalar, which Triton does not support",
                fix="give it the shape [1] in the model or, for a constant input, a `value`",
                key=("inputs", spec.name) if spec in self.inputs else ("outputs",),
            )
        (fixed,) = with_constants_fixed([spec], self.ranges) if spec in self.inputs else [spec]
        return [s if isinstance(s, int) else -1 for s in fixed.shape[bool(self.batching) :]]

    def _labelled(self, outputs: list[TensorSpec]) -> list[TensorSpec]:
        """Add a label file to the package, and return the outputs that hold one score per class."""
        labels = self.model.labels
        scores = [spec for spec in outputs if len(spec.shape) == 2 and "float" in spec.dtype]
        if any(spec.name == CLASSES for spec in outputs):
            scores = []
            if classes := self.model.detector_classes:
                labels.require_count([classes])
        elif labels.file:
            labels.require_count([spec.shape[1] for spec in scores])
        elif all(spec.shape[1] != len(labels.names) for spec in scores):
            if labels.names:  # For example, `outputs` may select a classifier's embedding.
                self.notes.append(
                    f"no output has one score for each of the source's {len(labels.names)} class "
                    "names, so there are no labels"
                )
            return []
        if labels.names:
            self.files[_LABELS] = "".join(f"{name}\n" for name in labels.names).encode()
        return [spec for spec in scores if spec.shape[1] == len(labels.names)]

    def _sequences(self, states: list[TensorSpec]) -> Message:
        self.notes.append(f"each sequence keeps its own {listed(spec.name for spec in states)}")
        most = self.batching.most if self.batching else 0
        return {
            "max_sequence_idle_microseconds": _IDLE_MICROSECONDS,
            "oldest": {"max_candidate_sequences": max(_LIVE_SEQUENCES, most)},
            "state": [self._state(spec) for spec in states],
        }

    def _state(self, spec: TensorSpec) -> Message:
        sizes = self._initial_sizes(spec)
        values = state_values.initial([spec], sizes)[spec.name]
        values = values[0] if self.batching else values
        initial_state: Message = {
            "name": "initial",
            "data_type": _type_of(spec),
            "dims": list(values.shape) or [1],
        }
        if spec.initial is None:
            initial_state["zero_data"] = True
        else:
            initial_state["data_file"] = self._saved("initial_state", values)
        if not (dims := self._dims(spec)):
            raise Unservable(
                f"the state `{spec.name}` has only a batch axis, but Triton needs a second axis",
                fix="give it a last axis of 1 in the model",
                key=("state", spec.name),
            )
        return {
            "input_name": spec.name,
            "output_name": spec.fed_by,
            "data_type": _type_of(spec),
            "dims": dims,
            "initial_state": initial_state,
        }

    def _initial_sizes(self, spec: TensorSpec) -> Sizes:
        """Return the dimension sizes for the initial value of the state input `spec`.

        Triton needs a fixed initial state, so raise if its shape would vary with the request.
        """
        bounds = overall_bounds(self.ranges)
        texts = (text for each in self.inputs if not each.fed_by for text in each.dimensions)
        requested = {name for text in texts for name in names_in(text, bounds)}
        axes = spec.shape[bool(self.batching) :]
        for name in (n for size in axes for n in names_in(size, bounds)):
            least, most = bounds[name]
            if name in requested and least < most:
                raise Unservable(
                    f"the state {spec} depends on `{name}`, but Triton needs a fixed initial state",
                    fix=f"give `{name}` one size in the profile, as in `{name}: {least}`",
                    key=("profiles", 0, name),
                )
        return corner(self.ranges[0], "min") if self.ranges else {}

    def _warm_up(self, index: int, offered: list[int]) -> Message:
        sizes = self.chooser.a_shape_for(index, offered) if self.profiles else {}
        rows = min(sizes[self.batching.dimension], self.batching.most) if self.batching else 1
        one_row = sizes | ({self.batching.dimension: 1} if self.batching else {})

        def entry(spec: TensorSpec) -> Message:
            dims = spec.shape_at(one_row)[bool(self.batching) :]
            value: Message = {"data_type": _type_of(spec), "dims": list(dims) or [1]}
            if spec.kind in (None, "data") and spec.values is None and "float" in spec.dtype:
                value["zero_data"] = True
            else:  # Zeros may be invalid as a mask, a length or a shape.
                values = generate([spec], one_row, 1)[spec.name]
                value["input_data_file"] = self._saved("warmup", values)
            return {"key": spec.name, "value": value}

        inputs = list(map(entry, self.inputs))
        return {"name": f"profile {index}", "batch_size": max(rows, 1), "inputs": inputs}

    def _saved(self, folder: str, values: Array) -> str:
        """Add a file with the bytes of `values` to `folder` in the package, and return its name.

        The name is a hash of the contents, so a file that an older config uses is never changed.
        """
        name = hashlib.sha256(content := values.tobytes()).hexdigest()[:16]
        self.files[f"{folder}/{name}"] = content
        return name


def _type_of(spec: TensorSpec) -> Constant:
    if spec.dtype not in _TYPES:
        raise Unservable(
            f"`{spec.name}` is {spec.dtype}, but Triton's backend takes only {listed(_TYPES, 9)}",
            fix=f"write `bindings: {{{spec.name}: float32}}`",
            key=("bindings",),
        )
    return Constant(f"TYPE_{_TYPES[spec.dtype]}")


def _server_options(model: BuildToPackage) -> Iterator[str]:
    """Yield a warning for each command-line option that Triton needs to load this plan."""
    builder, start = model.recipe.builder, "start Triton with --backend-config=tensorrt"
    if builder.plugins:
        libraries = ";".join(each.name for each in builder.plugins)
        yield f'{start},plugins="{libraries}", using their paths on the server'
    if builder.version_compatible:
        yield f"{start},version-compatible=true, or it will not load this plan"
