"""Puts a plan's outputs into the containers, dtypes and devices that the module itself returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtbuild.errors import RecipeError, listed
from trtbuild.frontends.torch.calling.arguments import without_tensors
from trtbuild.frontends.torch.calling.containers import leaves, mapped
from trtbuild.frontends.torch.calling.outputs import named
from trtbuild.programs.rehearsal import has_plain_values
from trtbuild.programs.swapping.plan import Plan
from trtbuild.records.graph import shape_output_name


class ResultForm:
    """Remembers the containers, dtypes and devices of a module's result, for a plan's outputs."""

    def __init__(self, result: Any, plan: Plan) -> None:
        self._outline = without_tensors(result)
        self.depends_on_shapes = has_plain_values(result)
        tensors = {path: each for path, each in leaves(result) if torch.is_tensor(each)}
        self.names = _output_names(self._outline, plan)
        """Maps the path of each tensor in the result to the name of the plan's output."""
        self._kinds = {path: (each.device, each.dtype) for path, each in tensors.items()}

    def tensors(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the plan's outputs by their paths in the result, as the module would give them."""
        return {p: _trimmed(name, outputs).to(*self._kinds[p]) for p, name in self.names.items()}

    def filled(self, tensors: Mapping[str, Any]) -> Any:
        return mapped(self._outline, lambda path, value: tensors.get(path, value))


class NoGradient(torch.autograd.Function):
    """Joins a plan's output to autograd, so that backward() raises instead of losing gradients."""

    @staticmethod
    def forward(context: Any, output: Any, module: str, *sources: Any) -> Any:
        context.module = module
        return output.clone()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise RecipeError(
            f"the program backpropagates through {context.module}, but a plan has no gradients",
            fix="leave that module in torch",
        )

    @staticmethod
    def on(tensors: Mapping[str, Any], module: str, sources: Sequence[Any]) -> dict[str, Any]:
        return {
            path: NoGradient.apply(each, module, *sources) if each.is_floating_point() else each
            for path, each in tensors.items()
        }


def _trimmed(name: str, outputs: Mapping[str, Any]) -> Any:
    """Return an output, without its padding if its size depends on the data."""
    if (shape := outputs.get(shape_output_name(name))) is None:
        return outputs[name]
    return outputs[name][tuple(map(slice, shape.tolist()))]


def _output_names(outline: Any, plan: Plan) -> dict[str, str]:
    paths = {id(each): path for path, each in leaves(outline) if torch.is_tensor(each)}
    built = [spec.name for spec in plan.manifest.bindings.outputs]
    built = [name for name in built if name not in map(shape_output_name, built)]
    inputs = [spec.name for spec in plan.manifest.bindings.inputs]
    try:
        names = {paths[id(t)]: n for n, t in named(outline, plan.recipe.outputs, inputs).items()}
    except RecipeError:
        names = {}
    if len(names) == len(paths) and set(names.values()) <= set(built):
        return names
    if len(built) == len(paths):  # `return_dict` has changed the names, and not the order.
        return dict(zip(paths.values(), built, strict=True))
    raise RecipeError(
        f"the module returns {len(paths)} tensor(s), but {plan.path} has the outputs "
        f"{listed(built)}",
        fix="build it again with all of the module's outputs: remove `outputs` from the recipe",
    )
