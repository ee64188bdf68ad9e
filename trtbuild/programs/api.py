"""Defines `trtbuild.compile` and `trtbuild.attach`, which put plans into a loaded module."""

from __future__ import annotations

import copy
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Any, TypeVar

import torch

from trtbuild import api
from trtbuild.api import Location
from trtbuild.errors import MachineError, ModelError, PrecisionFailure, RecipeError, TrtbuildError
from trtbuild.frontends.torch import private, weights_checksum
from trtbuild.frontends.torch.calling.arguments import find_method, parameters
from trtbuild.frontends.torch.loading.interception import is_tracing
from trtbuild.programs import live_source
from trtbuild.programs.calls import NeedsTorch
from trtbuild.programs.recording.dimensions import guesses
from trtbuild.programs.recording.recorder import RecordedModule
from trtbuild.programs.recording.variants import Variant, variants_of
from trtbuild.programs.swapping.backends import backend
from trtbuild.programs.swapping.plan import Plan, weights_differ
from trtbuild.programs.swapping.swap import NoPlanTakes, Swap
from trtbuild.recipe.dim_expressions import names_in
from trtbuild.recipe.schema.fields import one_or_many
from trtbuild.recipe.schema.program import ModuleName
from trtbuild.records.manifest import Manifest

Module = TypeVar("Module")


def compile(
    model: Module,
    calls: Iterable[Any],
    *,
    out: Location | None = None,
    cache_dir: Location | None = None,
    emulate: bool = False,
    **recipe_keys: Any,
) -> Module:
    """Build plans for `model` from example calls, and return a module that runs them.

    Each call is a tuple of arguments, a dict of keyword arguments, or one tensor. The plans take
    all shapes between those of the examples. Other keywords are recipe keys, such as `precision`.
    The result shares its weights with `model`, which is left as it is.
    """
    module = _unwrapped(model)
    if "model" in recipe_keys:
        raise RecipeError("`compile` takes its model as the first argument, not as a recipe key")
    scratch = tempfile.TemporaryDirectory(prefix="trtbuild-")
    folder, name = Path(out or scratch.name), recipe_keys.pop("name", type(module).__name__)
    paths = []
    for number, variant in enumerate(_variants(module, calls, Path(scratch.name)), 1):
        keys = recipe_keys | {"name": f"{name}_{number}" if number > 1 else name}
        paths.append(folder / f"{_build(module, variant, keys, folder, cache_dir).name}.json")
    fast = object.__new__(type(module))
    vars(fast).update({key: _own_copy(value) for key, value in vars(module).items()})
    attach(fast, paths, emulate=emulate)
    fast.forward.scratch = scratch  # The builds' files must last as long as the module.
    return fast


def attach(
    module: Module, manifest: Location | Iterable[Location], *, emulate: bool = False
) -> Module:
    """Make `module` run the finished build `manifest` from now on, and return the module.

    Several manifests may be given, for calls with different arguments. `del module.forward` undoes
    this. With `emulate`, the build's ONNX graph runs on the CPU in place of its plan.
    """
    inner, runner = _unwrapped(module), backend(emulate=emulate)
    given = [manifest] if isinstance(manifest, str | os.PathLike) else manifest
    paths = [Path(each).absolute() for each in given]
    paths = [each.with_suffix(".json") if each.suffix == ".plan" else each for each in paths]
    plans = [Plan(path, Manifest.read(path), runner) for path in paths]
    if len(methods := {plan.recipe.model.method or "forward" for plan in plans}) != 1:
        raise RecipeError("`attach` needs one or more builds, all of the same method")
    checksum, name = weights_checksum.of(inner), type(inner).__name__
    if wrong := [plan for plan in plans if checksum not in plan.checksums]:
        raise weights_differ(name, wrong)
    owner, attribute = _place_of(inner, methods.pop())
    forward = getattr(owner, attribute)
    forward = forward.original if isinstance(forward, _Attached) else forward
    vars(owner)[attribute] = _Attached(Swap(name, inner, forward, plans))
    return module


class _Attached:
    """Stands in for a module's method. A copy or a pickle of the module gets the method back."""

    scratch: object = None

    def __init__(self, swap: Swap) -> None:
        self.swap, self.original = swap, (original := swap.forward)
        functools.update_wrapper(self, original, updated=())  # Libraries inspect its signature.
        self.__code__ = getattr(original, "__code__", None)  # torch.export reads its first line.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs) if is_tracing() else self._swapped(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _swapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.swap(args, kwargs)
        except NoPlanTakes as refusal:
            refusal.fix = f"{refusal.fix}.\nWith `compile`, add this call to `calls`"
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.original, memo)

    def __reduce__(self) -> Any:
        return self.original.__reduce__()


def _unwrapped(model: Any) -> Any:
    if not isinstance(model, torch.nn.Module):
        raise RecipeError(
            f"the model is a {type(model).__name__}, not a torch.nn.Module",
            fix="pass one of its modules, such as `pipe.unet`, or use `trtbuild record`",
        )
    if private.COMPILED_MODULE in vars(model)[private.MODULES]:
        raise RecipeError(
            "the model comes from torch.compile", fix="pass the module that it was compiled from"
        )
    return model


def _place_of(module: Any, method: str) -> tuple[Any, str]:
    """Return the object and the attribute to replace, for a recipe's `model.method`."""
    if isinstance(found := find_method(module, method), torch.nn.Module):
        return found, "forward"
    path, _, name = method.rpartition(".")
    return find_method(module, path), name


def _own_copy(value: Any) -> Any:
    """Copy a module's table of children or hooks, so that a change leaves the original alone."""
    return copy.copy(value) if isinstance(value, dict | set) else value


def _variants(module: Any, calls: Iterable[Any], folder: Path) -> list[Variant]:
    name = type(module).__name__
    recorded = RecordedModule(ModuleName(name), module, None, module.forward)
    try:
        for args, kwargs in _arguments(module, calls):
            recorded.add(recorded.reader.read(args, kwargs), 1, folder)
        if not recorded.groups:
            raise RecipeError("`calls` is empty", fix="give at least one example, as in `[(x,)]`")
        return variants_of(recorded)
    except NeedsTorch as obstacle:
        raise ModelError(
            f"no plan can stand in for {name}: it {obstacle}",
            fix="change that, or compile the submodules that do the work",
        ) from None


def _arguments(module: Any, calls: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Yield the args and kwargs of each example call.

    `(x, y)` is one call, and so is `[x, y]` if forward() needs two arguments.
    """
    by_position = (p for p in parameters(module).values() if p.kind < Parameter.VAR_POSITIONAL)
    needs_several = sum(each.default is Parameter.empty for each in by_position) > 1
    is_flat = isinstance(calls, list | tuple) and bool(calls) and torch.is_tensor(calls[0])
    if torch.is_tensor(calls) or isinstance(calls, Mapping):
        calls = [calls]
    elif is_flat and (needs_several or isinstance(calls, tuple)):
        calls = [tuple(calls)]
    for call in calls:
        if isinstance(call, Mapping):
            yield (), dict(call)
        else:
            yield tuple(call) if isinstance(call, list | tuple) else (call,), {}


def _build(
    module: Any, variant: Variant, given: dict[str, Any], out: Path, cache_dir: Location | None
) -> Manifest:
    """Build one variant, with the first guess at its dimensions that the module can take."""
    candidates, failures = guesses(variant.dtypes, variant.seen), []
    for dimensions in candidates[:1] if given.keys() & {"inputs", "profiles"} else candidates:
        keys = _overlaid(variant.recipe_keys(dimensions), given)
        with live_source.recipe_for(module, variant, keys) as recipe:
            try:
                return api.build(recipe, out, cache_dir=cache_dir)
            except (MachineError, PrecisionFailure):
                raise
            except TrtbuildError as error:
                failures.append(error)
    raise failures[0]


def _overlaid(guessed: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merge the user's recipe keys over the guessed keys, input by input and profile by profile."""
    keys = guessed | given
    if isinstance(inputs := given.get("inputs"), dict):
        keys["inputs"] = guessed["inputs"] | {
            name: guessed["inputs"].get(name, {}) | each if isinstance(each, dict) else each
            for name, each in inputs.items()
        }
    if isinstance(profiles := one_or_many(given.get("profiles")), list):
        shapes = (
            each.get("shape", ()) for each in keys["inputs"].values() if isinstance(each, dict)
        )
        used = {name for shape in shapes for size in shape for name in names_in(size, ())}
        rest = {n: span for each in guessed["profiles"] for n, span in each.items() if n in used}
        keys["profiles"] = [rest | each if isinstance(each, dict) else each for each in profiles]
    return keys
