"""Runs, in order, the graphs of a model that the recipe's `split` cut into several.

This module has no GPU code, so the accuracy checks on the CPU use it too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtbuild.engine.runtime.validation import require_names
from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.model import Profile, Span
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Bindings, Manifest


@dataclass(frozen=True)
class Link:
    """One graph of a model that is split into several, with a function that runs that graph."""

    run: Callable[[dict[str, Any]], Mapping[str, Any]]
    inputs: Sequence[TensorSpec]
    profiles: Sequence[Profile]

    @classmethod
    def of(cls, run: Callable[[dict[str, Any]], Mapping[str, Any]], part: Manifest) -> Link:
        return cls(
            run, part.bindings.inputs, [p.dimensions for p in part.profiles if p.is_the_recipes]
        )


@dataclass(frozen=True)
class Chain:
    """Runs a model that is split into several graphs, feeding each one's outputs to later ones."""

    links: Sequence[Link]
    interface: Bindings

    def reset(self) -> None:
        """Do nothing, since a split model has no state."""

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        names, tensors = [spec.name for spec in self.interface.inputs], dict(inputs)
        require_names(inputs, known=names, needed=names)
        for link in self.links:
            for spec in link.inputs:
                if spec.name not in names and spec.values == (spec.name,):
                    _require_in_range(spec.name, int(tensors[spec.name]), link.profiles)
            tensors |= link.run({spec.name: tensors[spec.name] for spec in link.inputs})
        return {spec.name: tensors[spec.name] for spec in self.interface.outputs}


def _require_in_range(name: str, size: int, profiles: Sequence[Profile]) -> None:
    spans = [profile[name] for profile in profiles]
    if not any(span.holds(size) for span in spans):
        ranges = " and ".join(dict.fromkeys(map(_described, spans)))
        raise RecipeError(
            f"the model computes `{name}` = {size} for these inputs, but the plan takes {ranges}",
            fix=f"pass a shorter input, or build with a wider range for `{name}`",
        )


def _described(span: Span) -> str:
    steps = f" in steps of {span.step}" if span.step > 1 else ""
    return f"{span.min} to {span.max}{steps}"
