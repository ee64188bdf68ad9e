"""Defines `Plan`, which maps a call to a torch module onto the inputs of a finished build."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch

from trtbuild.accuracy.limits import Limits
from trtbuild.cache.folder_labels import FolderLabels
from trtbuild.errors import RecipeError, listed
from trtbuild.frontends.torch import weights_checksum
from trtbuild.frontends.torch.calling.arrays import dtype_name
from trtbuild.pipeline.artifacts.locations import recipe_in
from trtbuild.profiles.optimization import Sizes
from trtbuild.programs.calls import Call
from trtbuild.programs.shapes import sizes_of
from trtbuild.programs.swapping.backends import Backend
from trtbuild.recipe import Recipe
from trtbuild.records.ignored_inputs import ignored_inputs
from trtbuild.records.manifest import Manifest

RESULT_FORM = "return_dict"
"""In transformers and diffusers, this argument only chooses the container of the result."""
_ABSENT = object()


class Plan:
    def __init__(self, path: Path, manifest: Manifest, backend: Backend) -> None:
        self.path, self.manifest, self.label = path, manifest, backend.label
        # The files are opened at the first call, and the program may change directory before that.
        self._absolute_path = path.absolute()
        self.recipe = recipe = recipe_of(path, manifest)
        if changes := recipe.keys_that_change_the_call:
            raise RecipeError(
                f"{path} was built with `{changes[0]}`, so it is not called as its module is",
                fix="run it with `trtbuild.Engine`, or build without that key",
            )
        self.checksums = weights_checksum.in_metadata(manifest.metadata)
        if not self.checksums:
            raise RecipeError(
                f"{path} does not say which torch weights it was built from",
                fix="build it again, from the torch model",
            )
        self._inputs = {spec.name: spec for spec in manifest.bindings.inputs}
        self.dtypes = {name: getattr(torch, spec.dtype) for name, spec in self._inputs.items()}
        self._constants = {n: each.value for n, each in recipe.inputs.items() if each.is_constant}
        self._ignored = {RESULT_FORM, *ignored_inputs(manifest.metadata)}
        self._sizes: Callable[..., Sizes] = lru_cache(4096)(self._sizes_uncached)
        self._run = backend.add(self._absolute_path, manifest)

    @cached_property
    def limits(self) -> Limits:
        manifest = self.manifest
        return Limits.of_build(manifest.bindings, manifest.arithmetic, self.recipe.criteria)

    def file(self, role: str) -> Path:
        return self._absolute_path.with_name(self.manifest.files[role].name)

    def inputs_for(self, call: Call, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the plan's inputs for a call, or raise RecipeError if it cannot take that call."""
        inputs = {}
        for name, dtype in self.dtypes.items():
            if (tensor := call.tensors.get(name)) is None:
                tensor = self._number(name, call)
            elif tensor.dtype is not dtype:
                tensor = _cast(name, tensor, dtype)
            inputs[name] = tensor
        if extra := call.tensors.keys() - inputs.keys() - self._ignored:
            raise _other_graph(f"the call has the tensor `{min(extra)}`, and the plan has not")
        built = {**defaults, **self._constants}
        if call.constants != built:
            self._require_constants(call.constants, built)
        self.sizes_of(inputs)
        return inputs

    def sizes_of(self, inputs: Mapping[str, Any]) -> Sizes:
        return self._sizes(*(each.shape for each in inputs.values()))

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._run(inputs)

    def _sizes_uncached(self, *shapes: tuple[int, ...]) -> Sizes:
        declared = {name: spec.shape for name, spec in self._inputs.items()}
        return sizes_of(declared, self.recipe.profiles, dict(zip(declared, shapes, strict=True)))

    def _number(self, name: str, call: Call) -> Any:
        """Return the input for an argument that the call passes as a Python number."""
        value, dtype = call.constants.get(name), self.dtypes[name]
        if type(value) is not int and not (type(value) is float and dtype.is_floating_point):
            raise _other_graph(f"the plan takes the tensor `{name}`, and the call has none")
        return torch.tensor(value, dtype=dtype, device="cpu")

    def _require_constants(self, given: Mapping[str, Any], built: Mapping[str, Any]) -> None:
        for name in {**given, **built}:
            is_free = name in self._inputs or name in self._ignored
            # An argument such as `cond`, whose default is None, may hold the input `cond.text`.
            is_nested = any(each.startswith(f"{name}.") for each in self._inputs)
            found, wanted = given.get(name, _ABSENT), built.get(name, _ABSENT)
            if found != wanted and not is_free and not is_nested:
                raise _other_graph(
                    f"the call has {_stated(name, found)}, and the plan was built with "
                    f"{_stated(name, wanted)}"
                )


class OtherGraph(RecipeError):
    """Raised for a call that differs from a plan in more than its shapes."""


def recipe_of(path: Path, manifest: Manifest) -> Recipe:
    return Recipe.model_validate(recipe_in(manifest, path.parent, FolderLabels(None)))


def weights_differ(name: object, plans: list[Plan]) -> RecipeError:
    return RecipeError(
        f"the weights of {name} differ from those that {listed(each.path for each in plans)} was "
        "built with",
        fix="build again, so that the plan has the new weights; if they are random, seed them",
    )


def _cast(name: str, tensor: Any, dtype: Any) -> Any:
    """Convert an input to its binding's dtype, unless that could change what the model does."""
    kinds = [(each.is_floating_point, each is torch.bool) for each in (tensor.dtype, dtype)]
    if kinds[0] != kinds[1] and kinds != [(False, False), (True, False)]:
        raise _other_graph(f"`{name}` is {dtype_name(tensor)}, but the plan takes {dtype}")
    return tensor.detach().to(dtype)


def _stated(name: str, value: Any) -> str:
    return f"no `{name}`" if value is _ABSENT else f"`{name}={value!r}`"


def _other_graph(what: str) -> OtherGraph:
    return OtherGraph(what, fix="such a call needs a recipe of its own")
