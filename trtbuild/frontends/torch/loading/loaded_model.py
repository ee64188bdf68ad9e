"""Defines `LoadedModel`: a torch module, and the input specs that its library suggests."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trtbuild.frontends.torch.loading.replacements import Replacements
from trtbuild.records.graph import TensorSpec


@dataclass(frozen=True)
class Companion:
    """Describes a secondary input that a tokenizer or processor returns along with a main input.

    For example, `attention_mask` is a companion of `input_ids`.
    """

    example: TensorSpec
    """The input's spec, with the concrete sizes of one example batch."""
    main: str
    axes: Mapping[int, int]
    """Maps an axis of this input to the axis of the main input that has the same size."""

    def spec_for(self, main: TensorSpec) -> TensorSpec:
        """Return this input's spec, with its shape adjusted to match the main input `main`.

        For example, if `input_ids` is [batch, sequence], its attention mask gets the same
        dimensions.
        """
        shared = {axis: main.shape[to] for axis, to in self.axes.items() if to < len(main.shape)}
        shape = tuple(shared.get(axis, size) for axis, size in enumerate(self.example.shape))
        return self.example.model_copy(update={"shape": shape})


@dataclass
class LoadedModel:
    """Holds a loaded torch module, and what its library knows about its inputs and weights."""

    module: Any
    hints: list[TensorSpec] = field(default_factory=list)
    """The model's default inputs, if the library knows them."""
    warnings: list[str] = field(default_factory=list)
    part: Any = None
    """The module to export, if it differs from `module`, into which the weights are loaded."""
    convert: Callable[[Any], Any] | None = None
    """Converts a result of a library-specific type into tensors."""
    optional: list[TensorSpec] = field(default_factory=list)
    """Further inputs, which the plan takes only if the recipe lists them."""
    companions: list[Companion] = field(default_factory=list)
    """Inputs that the plan takes with their main input, unless the recipe gives them a `value`."""
    missing: dict[str, Any] = field(default_factory=dict)
    """The parameters that no checkpoint has filled, by name."""
    longest_sequence: int | None = None
    """The most tokens that the library itself ever passes to the model."""
    metadata: dict[str, str] = field(default_factory=dict)
    is_pretrained: bool = True
    """Whether the library loaded trained weights, which then fill what `weights` leaves out."""
    containers: dict[str, Any] = field(default_factory=dict)
    """Examples of the containers, such as dataclasses, that the module takes, by dotted name."""
    replacements: Replacements = field(default_factory=Replacements)

    @property
    def module_to_build(self) -> Any:
        return self.module if self.part is None else self.part
