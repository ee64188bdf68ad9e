"""Merges the recipe's description of the inputs with what the model declares."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from trtbuild.errors import RecipeError, suggest
from trtbuild.recipe.schema.model import Input
from trtbuild.records.graph import TensorSpec


def refine(declared: Sequence[TensorSpec], inputs: Mapping[str, Input]) -> list[TensorSpec]:
    """Return a model file's inputs, with the recipe's dimension names and other details added."""
    inputs = {name: given for name, given in inputs.items() if not given.is_constant}
    _require_inputs(inputs, declared, "inputs")
    for spec in declared:
        _check_agreement(spec, inputs.get(spec.name, Input()))
    return [complete(spec.name, inputs.get(spec.name, Input()), spec) for spec in declared]


def with_state(inputs: Sequence[TensorSpec], state: Mapping[str, str]) -> list[TensorSpec]:
    """Return the inputs with `fed_by` set from the recipe's `state`, which maps inputs to outputs.

    `fed_by` names the output whose value an input receives on the model's next call.
    """
    _require_inputs(state, inputs, "state")
    return [spec.model_copy(update={"fed_by": state.get(spec.name)}) for spec in inputs]


def complete(name: str, given: Input, hint: TensorSpec | None = None) -> TensorSpec:
    """Build an input's spec from its recipe settings, `given`, with defaults from `hint`.

    `hint` is what the model itself declares about the input, if anything.
    """
    key = ("inputs", name)
    shape = given.shape if given.shape is not None or hint is None else hint.shape
    if shape is None and given.values is not None:
        shape = (len(given.values),)
    if shape is None:
        raise RecipeError(f"input `{name}` needs a `shape`", key=key)
    if None in shape:
        sizes = [f"{name}_{axis}" if size is None else size for axis, size in enumerate(shape)]
        raise RecipeError(
            f"input `{name}` has a dynamic dimension with no name",
            fix=f"name it, and give it a range under `profiles`:\n"
            f"inputs:\n  {name}: {{shape: [{', '.join(map(str, sizes))}]}}",
            key=key,
        )
    default = "float32" if given.values is None else "int64"
    spec = TensorSpec(
        name=name,
        dtype=given.dtype or (hint.dtype if hint else default),
        shape=shape,
        range=given.range or (hint.range if hint else None),
        values=given.values,
        kind=given.kind or (hint.kind if hint else None),
        of=given.of,
        initial=hint.initial if hint else None,
    )
    if spec.values is not None and not _is_shape_tensor(spec):
        raise RecipeError(
            f"`values` makes `{name}` a shape tensor, so it must be int32 or int64 with shape "
            f"[{len(spec.values)}]",
            key=(*key, "values"),
        )
    return spec


def _require_inputs(wanted: Iterable[str], inputs: Sequence[TensorSpec], section: str) -> None:
    names = [spec.name for spec in inputs]
    if unknown := [name for name in wanted if name not in names]:
        name = unknown[0]
        fix = suggest(name, names)
        raise RecipeError(f"the model has no input `{name}`", fix=fix, key=(section, name))


def _is_shape_tensor(spec: TensorSpec) -> bool:
    sizes = [size for size in spec.shape if isinstance(size, int)]
    return (
        spec.dtype in ("int32", "int64")
        and len(sizes) == len(spec.shape) <= 1
        and math.prod(sizes) == len(spec.values or ())
    )


def _check_agreement(spec: TensorSpec, given: Input) -> None:
    key = ("inputs", spec.name)
    if given.dtype not in (None, spec.dtype):
        raise RecipeError(
            f"the model's input is {spec}, not {given.dtype} as the recipe says",
            fix=f"to change what the plan takes, write `bindings: {{{spec.name}: {given.dtype}}}`",
            key=(*key, "dtype"),
        )
    if given.shape is None:
        return
    if len(given.shape) != len(spec.shape):
        raise RecipeError(
            f"the model's input is {spec}, which has {len(spec.shape)} dimensions, not "
            f"{len(given.shape)} as the recipe says",
            key=(*key, "shape"),
        )
    for axis, (fixed, size) in enumerate(zip(spec.shape, given.shape, strict=True)):
        if isinstance(fixed, int) and size != fixed:
            raise RecipeError(
                f"the model file fixes axis {axis} of {spec} at {fixed}, so the recipe cannot "
                f"make it `{size}`",
                fix=f"write {fixed}, or export the model again with that axis dynamic",
                key=(*key, "shape"),
            )
