"""What a loader returns: a torch module, and all that its library knows about calling it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class Companion:
    """An input that a tokenizer or processor makes beside the main one, such as its mask."""

    example: TensorSpec
    """It has the sizes of one example batch."""
    main: str
    axes: Mapping[int, int]
    """By its own axis, the axis of the main input that has the same size."""

    def beside(self, main: TensorSpec) -> TensorSpec:
        """Return the input with the main input's names for the dimensions that the two share."""
        shared = {
            own: main.shape[axis] for own, axis in self.axes.items() if axis < len(main.shape)
        }
        shape = tuple(shared.get(axis, size) for axis, size in enumerate(self.example.shape))
        return self.example.model_copy(update={"shape": shape})


@dataclass
class LoadedModel:
    module: Any
    hints: list[TensorSpec] = field(default_factory=list)
    """The inputs, where the library can tell them."""
    warnings: list[str] = field(default_factory=list)
    part: Any = None
    """The module to build, if that is not the one that holds the checkpoint's weights."""
    convert: Callable[[Any], Any] | None = None
    """Turns a result that is the library's own object into tensors."""
    optional: list[TensorSpec] = field(default_factory=list)
    """Further inputs, which the plan takes only if the recipe lists them."""
    companions: list[Companion] = field(default_factory=list)
    """Inputs that the plan takes with their main input, unless the recipe gives them a `value`."""
    missing: dict[str, Any] = field(default_factory=dict)
    """By name, the parameters that no checkpoint has filled."""
    longest_sequence: int | None = None
    """The most tokens that the library itself ever passes to the model."""
    metadata: dict[str, str] = field(default_factory=dict)
    is_pretrained: bool = True
    """Whether the library loaded trained weights, which then fill what `weights` leaves out."""

    @property
    def module_to_build(self) -> Any:
        return self.module if self.part is None else self.part
