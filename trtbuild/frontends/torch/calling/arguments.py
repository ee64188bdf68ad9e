"""Maps the recipe's flat, named inputs to the arguments of the model's forward() or `method`."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from itertools import count, takewhile
from typing import Any

import torch

from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.torch.calling.arrays import dtype_name
from trtbuild.frontends.torch.calling.containers import children, mapped, with_children
from trtbuild.recipe.schema.model import Input
from trtbuild.records.graph import TensorSpec

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def find_method(module: Any, path: str | None) -> Any:
    """Return the method or submodule at a dotted path, or the module itself for no path."""
    found = module
    names = path.split(".") if path and path != "forward" else []
    for name in names:
        if not hasattr(found, name):
            raise RecipeError(
                f"the model has no method `{path}`",
                fix=suggest(name, _callable_names(found)),
                key=("model", "method"),
            )
        found = getattr(found, name)
    if not callable(found):
        raise RecipeError(
            f"`{path}` is a {type(found).__name__}, which cannot be called",
            fix=f"use one of: {listed(_callable_names(module), 20)}",
            key=("model", "method"),
        )
    return found


def parameters(method: Any) -> dict[str, Parameter]:
    """Return the parameters of a function, of a module's forward(), or of a TorchScript method."""
    function = method.forward if isinstance(method, torch.nn.Module) else method
    if hasattr(function, "schema"):  # Only TorchScript methods have a schema.
        return {
            (name := each.name.partition(".")[0]): Parameter(
                name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else Parameter.empty,
                annotation=str(each.type),
            )
            for each in function.schema.arguments[1:]
        }
    with suppress(Exception):  # An annotation may use a name that only type checkers import.
        return dict(inspect.signature(function, eval_str=True).parameters)
    return dict(inspect.signature(function).parameters)


def positional_names(known: Mapping[str, Parameter]) -> Iterator[str]:
    """Yield the names of a method's arguments by position. `*args` gives `args_0` and so on."""
    for name, each in known.items():
        if each.kind is Parameter.VAR_POSITIONAL:
            yield from (f"{name}_{index}" for index in count())
        elif each.kind < Parameter.VAR_POSITIONAL:
            yield name


def by_name(method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by the names that a recipe's `inputs` would give them."""
    return dict(zip(positional_names(parameters(method)), args, strict=False)) | dict(kwargs)


def containers_in(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the containers among a call's arguments by dotted name, without their tensors."""
    found = {}
    for key, value in values.items():
        if (items := children(value)) is not None:
            found[f"{prefix}{key}"] = without_tensors(value)
            found |= containers_in(items, f"{prefix}{key}.")
    return found


def without_tensors(value: Any) -> Any:
    """Return a copy of nested containers, in which each tensor keeps its shape but has no data."""
    return mapped(
        value, lambda _, each: each.detach().to("meta") if torch.is_tensor(each) else each
    )


class ArgumentBinder:
    """Builds a method's arguments from flat, dotted input names.

    For example, the input `cond.text` becomes `cond["text"]`, and `past.0.1` becomes `past[0][1]`.
    `containers` has, by dotted name, examples of the containers that the method was seen to take.
    """

    def __init__(
        self, method: Any, label: str, names: Sequence[str], containers: Mapping[str, Any]
    ) -> None:
        self.parameters, self._containers = parameters(method), containers
        self.named = {n: p for n, p in self.parameters.items() if p.kind not in VARIADIC}
        self.paths = {name: self._path(name) for name in names}
        for name, path in self.paths.items():
            if outer := next((n for n, p in self.paths.items() if p == path[:-1]), None):
                raise RecipeError(
                    f"the input `{name}` is nested inside `{outer}`, which is also an input",
                    fix="list only one of the two",
                    key=("inputs", name),
                )
        self.by_position = self._positional(label)

    def bind(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        tree: dict[str, Any] = _Container()
        for name, value in values.items():
            *outer, last = self.paths[name]
            branch = tree
            for step in outer:
                branch = branch.setdefault(step, _Container())
            branch[last] = value
        keywords = {
            name: self._built(item, name, getattr(self.named.get(name), "annotation", None))
            for name, item in tree.items()
        }
        return [keywords.pop(name) for name in self.by_position], keywords

    def _built(self, item: Any, name: str, annotation: Any) -> Any:
        """Return one argument, in the type of container that the method was seen to take."""
        example = self._containers.get(name)
        keys = {str(key): key for key in children(example) or ()}
        given = item if isinstance(item, _Container) else children(item) or {}
        if not keys or keys.keys() != set(map(str, given)):
            return _build_container(item, name, annotation)
        parts = {str(key): each for key, each in given.items()}
        items = {key: self._built(parts[n], f"{name}.{n}", None) for n, key in keys.items()}
        return with_children(example, items)

    def _path(self, name: str) -> tuple[str, ...]:
        """Split an input name such as `cond.text` into the path `("cond", "text")`.

        The name stays whole if the method takes `*args` or `**kwargs`, has no parameter `cond`, and
        was not seen to take such a container.
        """
        path = tuple(name.split("."))
        is_variadic = any(each.kind in VARIADIC for each in self.parameters.values())
        is_known = path[0] in self.named or path[0] in self._containers
        return path if is_known or not is_variadic else (name,)

    def _positional(self, label: str) -> list[str]:
        """Check the input names against the method's signature. Return those to pass by position.

        Raises RecipeError for an unknown or missing argument. `label` names the method in that
        error.
        """
        inputs = {path[0]: name for name, path in self.paths.items()}
        known, kinds = list(self.named), {p.kind for p in self.parameters.values()}
        unknown = [name for name in inputs if name not in known]
        missing = [n for n, p in self.named.items() if p.default is p.empty and n not in inputs]
        if unknown and not missing and Parameter.VAR_POSITIONAL in kinds:
            return [*(name for name in known if name in inputs), *unknown]
        if unknown and (missing or Parameter.VAR_KEYWORD not in kinds):
            raise RecipeError(
                f"the model's {label} has no argument `{unknown[0]}`",
                fix=suggest(unknown[0], known),
                key=("inputs", inputs[unknown[0]]),
            )
        if missing or not inputs:
            needed = missing or known[:1] or ["x"]
            example = "".join(f"\n  {name}: {{shape: [batch, ...]}}" for name in needed)
            raise RecipeError(
                f"the recipe must describe the model's input {listed(needed)}",
                fix="add these lines, and fill in each shape (or give a constant `value`):\n"
                f"inputs:{example}",
                key=("inputs",),
            )
        # Hooks, and wrappers that take *args, expect the leading arguments by position.
        named = self.named.values()
        return [
            p.name for p in takewhile(lambda p: p.name in inputs and p.kind < p.KEYWORD_ONLY, named)
        ]


@dataclasses.dataclass(frozen=True)
class FilledTensor:
    """Describes a constant tensor whose shape follows the inputs, such as a mask of ones."""

    value: bool | int | float
    dtype: Any
    sizes: Sequence[int | tuple[str, int]]
    """For each axis, a fixed size, or the input name and axis to copy the size from."""

    def sized_for(self, inputs: Mapping[str, Any]) -> Any:
        shape = [s if isinstance(s, int) else inputs[s[0]].shape[s[1]] for s in self.sizes]
        device = next(inputs[s[0]].device for s in self.sizes if not isinstance(s, int))
        return torch.full(shape, self.value, dtype=self.dtype, device=device)


def constant(
    name: str,
    given: Input,
    parameter: Parameter | None,
    hint: TensorSpec | None,
    inputs: Sequence[TensorSpec],
) -> Any:
    """Build the argument for a constant input: one that the recipe gives a fixed `value`.

    The value becomes a tensor if the recipe gives a dtype or shape, or if `hint` (the model
    library's spec for this input) or the parameter's annotation calls for a tensor.
    """
    annotation = str(getattr(parameter, "annotation", ""))
    words = set(re.findall(r"\w+", annotation)) - {"class", "torch", "typing", "Optional", "None"}
    wants_tensor = bool(words) and all(word.endswith("Tensor") for word in words)
    is_tensor = given.dtype or given.shape is not None or hint or wants_tensor
    if given.value is None or not is_tensor:
        return copy.deepcopy(given.value)
    dtype = given.dtype or (hint.dtype if hint else None)
    try:
        tensor = torch.tensor(given.value, dtype=getattr(torch, dtype) if dtype else None)
        shape = hint.shape if hint and given.shape is None else given.shape
        if tensor.ndim == 0 and (sizes := _size_sources(inputs, shape or ())):
            return FilledTensor(tensor.item(), tensor.dtype, sizes)
        return tensor if given.shape is None else tensor.expand(given.shape).clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise RecipeError(
            f"the `value` of `{name}` cannot be converted to a tensor: {error}",
            fix="write numbers that fit its `dtype` and `shape`",
            key=("inputs", name, "value"),
        ) from error


def refuse_plain_constants(
    constants: Mapping[str, Any], call: Callable[[Mapping[str, Any]], Any]
) -> None:
    """Raise RecipeError if a model that has just failed does run with a `value` as a tensor.

    `call` runs the model with other constants. Each number or list is tried alone, and then all.
    """
    tensors = {}
    for name, value in constants.items():
        if isinstance(value, list | tuple | int | float):
            with suppress(TypeError, ValueError, RuntimeError):
                tensors[name] = torch.tensor(value)

    def runs_with(names: Sequence[str]) -> bool:
        try:
            call({**constants, **{name: tensors[name] for name in names}})
        except Exception:
            return False
        return True

    trials = dict.fromkeys([*((name,) for name in tensors), tuple(tensors)])
    if names := next((each for each in trials if each and runs_with(each)), None):
        dtypes = {name: dtype_name(tensors[name]) for name in names}
        raise RecipeError(
            f"the model needs a tensor for {listed(f'`{name}`' for name in names)}, but a `value` "
            "with no `dtype` is passed as a Python number or list",
            fix="add " + listed(f"`dtype: {dtype}` to `{name}`" for name, dtype in dtypes.items()),
            key=("inputs", names[0]),
        )


def _size_sources(
    inputs: Sequence[TensorSpec], shape: Sequence[int | str | None]
) -> list[int | tuple[str, int]] | None:
    """Find which input and axis each named dimension of `shape` can be read from.

    For example, `["batch", 4]` may become `[("input_ids", 0), 4]`. Returns None if `shape` has no
    named dimension, or has one that no input has.
    """
    places = {size: (spec.name, axis) for spec in inputs for axis, size in enumerate(spec.shape)}
    names = {size for size in shape if not isinstance(size, int)}
    if not names or not names <= places.keys():
        return None
    return [size if isinstance(size, int) else places[size] for size in shape]


class _Container(dict[str, Any]):
    """Groups inputs such as `cond.text` and `cond.image` that belong to one nested argument.

    It is a separate type so that it cannot be confused with a dict that the user gave as a
    constant.
    """


def _build_container(item: Any, name: str, annotation: Any) -> Any:
    """Turn a `_Container` into the list, tuple, dict or dataclass that the method expects.

    Numbered items make a list and named items a dict, unless the annotation names another type.
    """
    if not isinstance(item, _Container):
        return item
    options = typing.get_args(annotation) if "None" in str(annotation) else ()
    kind = next((each for each in (annotation, *options) if _is_record(each)), None)
    parts = {
        key: _build_container(each, f"{name}.{key}", None if kind else annotation)
        for key, each in item.items()
    }
    if not all(key.isdecimal() for key in parts):
        return kind(**parts) if kind else parts
    for index in range(len(parts)):
        if str(index) not in parts:
            raise RecipeError(
                f"the input `{name}.{index}` is missing, but later items of `{name}` are given",
                fix=f"add it to `inputs`, or pass None with `{name}.{index}: {{value: null}}`",
                key=("inputs",),
            )
    items = [parts[str(index)] for index in range(len(parts))]
    if kind:
        return kind(*items)
    containers = re.findall(r"\b(tuple|list)\b", str(annotation).lower())
    return tuple(items) if containers[name.count(".") :][:1] == ["tuple"] else items


def _is_record(annotation: Any) -> bool:
    is_class = inspect.isclass(annotation)
    return is_class and (dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields"))


def _callable_names(module: Any) -> list[str]:
    """Return the module's public methods and submodules, except those inherited from nn.Module."""
    kinds = takewhile(lambda kind: kind is not torch.nn.Module, type(module).__mro__)
    methods = [n for kind in kinds for n, each in vars(kind).items() if inspect.isfunction(each)]
    children = dict(module.named_children()) if isinstance(module, torch.nn.Module) else {}
    public = (name for name in methods if not name.startswith("_"))
    return list(dict.fromkeys(["forward", *children, *public]))
