"""Keeps a stateful model's state tensors on the GPU between calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtbuild.data import Arrays, state_values
from trtbuild.engine.runtime.bindings import Binding, Shape
from trtbuild.engine.runtime.cuda import Buffer, Buffers, Device
from trtbuild.errors import RecipeError
from trtbuild.profiles.arithmetic import solve_sizes
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.model import Profile
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class _Held:
    """A placeholder that has only the `.shape` of a state tensor, whose data is on the GPU."""

    shape: Shape


class State:
    def __init__(self, inputs: Sequence[TensorSpec], profile: Profile, device: Device) -> None:
        """Create an empty state for those `inputs` that are fed by the previous call's outputs.

        The first call's inputs decide the state's dynamic dimensions. Any dimension that they leave
        open starts at its min in `profile`.
        """
        self._inputs, self._profile, self._device = inputs, profile, device
        self.names = {spec.name for spec in inputs if spec.fed_by}
        self._buffers = Buffers(device, Buffer)
        self._held: dict[str, _Held] = {}
        self._initial: Arrays = {}

    def reset(self) -> None:
        self._held = {}

    def held_for(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Map each state input's name to an object with its `.shape`, for a call on `given`.

        `given` holds the call's other inputs. On the first call, the objects are the initial state
        arrays. Later, raise if a dimension of `given`, such as the batch size, differs from the
        stored state's.
        """
        if not self._held:
            sizes = corner(self._profile, "min") | solve_sizes(self._sizes_in(given), self._profile)
            self._initial = state_values.initial(self._inputs, sizes)
            return self._initial
        stored = dict(self._sizes_in(self._held))
        for name, size in self._sizes_in(given):
            if isinstance(name, str) and stored.get(name, size) != size:
                raise RecipeError(
                    f"`{name}` is {size} in this call, but {stored[name]} in the stored state",
                    fix="call `reset()`, or use `new_stream()` for a separate state",
                )
        return self._held

    def addresses(self, stream: int) -> dict[str, int]:
        """Return the GPU address of each state input, after uploading initial values if needed."""
        if not self._held:
            for name, array in self._initial.items():
                address = self._buffers.of(name, array.nbytes).address
                self._device.copy(address, array.ctypes.data, array.nbytes, stream)
        return {name: self._buffers[name].address for name in self.names}

    def keeps(self, output: Binding, shape: Shape, source: int, stream: int) -> bool:
        """Copy `output` from the GPU address `source` if it feeds a state input of the next call.

        Return True if it was stored, and False if it is an ordinary output for the caller.
        """
        fed = [spec.name for spec in self._inputs if spec.fed_by == output.name]
        for name in fed:
            size = output.bytes_of(shape)
            self._device.copy(self._buffers.of(name, size).address, source, size, stream)
            self._held[name] = _Held(shape)
        return bool(fed)

    def _sizes_in(self, arrays: Mapping[str, Any]) -> list[tuple[Any, int]]:
        known = (spec for spec in self._inputs if spec.name in arrays)
        return [pair for s in known for pair in zip(s.shape, arrays[s.name].shape, strict=False)]
