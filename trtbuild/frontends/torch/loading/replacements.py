"""Loads the entries of `model.replace`, and swaps them into the model's code during a trace."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from trtbuild.errors import Key, RecipeError, listed
from trtbuild.frontends.torch.loading import patching
from trtbuild.tracking.usercode import Importer, attribute_of


@dataclass(eq=False)
class Replacement:
    """Holds one entry of `model.replace`: `owner.attribute` is swapped for `substitute`."""

    name: str
    """The entry's key in the recipe, such as `model.warplayer.warp`."""
    owner: Any
    """The Python module or the class that has the original."""
    attribute: str
    substitute: Any
    was_used: bool = False

    @property
    def line(self) -> str:
        """The `file:line` at which the substitute is defined, or "" if it has no source."""
        with suppress(OSError, TypeError):
            code = inspect.unwrap(self.substitute)
            return f"{inspect.getfile(code)}:{inspect.getsourcelines(code)[1]}"
        return ""

    def holds(self, line: str) -> bool:
        """Return whether a `file:line` lies inside the substitute's source code."""
        (file, _, first), (other, _, number) = self.line.rpartition(":"), line.rpartition(":")
        if not file or file != other:
            return False
        return 0 <= int(number) - int(first) < len(inspect.getsourcelines(self.substitute)[0])

    def apply(self, model: Any, undo: ExitStack) -> None:
        """Swap the substitute in, and register with `undo` how to swap it out again."""
        original = getattr(self.owner, self.attribute)
        stored = inspect.getattr_static(self.owner, self.attribute, None)
        function = stored.fget if isinstance(stored, property) else original
        is_inherited = inspect.isclass(self.owner) and self.attribute not in vars(self.owner)
        if inspect.isclass(original):
            self.was_used |= patching.swap_class(original, self.substitute, model, undo)
        elif isinstance(function, FunctionType) and not is_inherited:
            patching.redirect(function, self._caller(patching.copy_of(function)), undo)
        else:
            caller: Any = self._caller(function)
            is_bound = inspect.ismethod(original) or getattr(original, "__self__", 0) is self.owner
            if isinstance(stored, property):
                caller = property(caller)
            elif not is_inherited or is_bound:
                patching.rebind(original, caller, model, undo)
            is_static = inspect.isclass(self.owner) and (
                is_bound or isinstance(stored, staticmethod)
            )
            patching.assign(
                self.owner, self.attribute, staticmethod(caller) if is_static else caller, undo
            )

    def _caller(self, original: Any) -> Any:
        """Return a function that forwards to the substitute.

        A call from inside the substitute goes to `original` instead, so a substitute can wrap it.
        """
        substitute, file, running = self.substitute, self.line.rpartition(":")[0], list[None]()

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # torch.cond allows no side effects.
                return substitute(*args, **kwargs)
            if running and patching.calling_file(sys._getframe(1)) == file:
                return original(*args, **kwargs)
            self.was_used = True
            running.append(None)
            try:
                return substitute(*args, **kwargs)
            finally:
                running.pop()

        return call


class Replacements(tuple[Replacement, ...]):
    """Holds all the entries of `model.replace`."""

    @classmethod
    def of(cls, entries: Mapping[str, str], importer: Importer) -> Replacements:
        return cls(_load(name, reference, importer) for name, reference in entries.items())

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """Swap in every substitute inside the block, also where `model` has stored the original."""
        with ExitStack() as undo:
            for each in self:
                each.apply(model, undo)
            yield


def _load(name: str, reference: str, importer: Importer) -> Replacement:
    key = ("model", "replace", name)
    module, path = _module_in(name, importer, key)
    original, substitute = attribute_of(module, path, key), importer.find(reference, key)
    owner, _, attribute = path.rpartition(".")
    if not callable(original) and not isinstance(original, property):
        raise RecipeError(
            f"`{name}` is a {type(original).__name__}, which cannot be replaced",
            fix="name a function, a method or a class, such as `package.module.function`",
            key=key,
        )
    if not callable(substitute) or inspect.isclass(original) != inspect.isclass(substitute):
        kind = "class" if inspect.isclass(original) else "function"
        method = f", or replace its method: `{name}.forward`" if kind == "class" else ""
        raise RecipeError(
            f"`{name}` is a {kind}, but its replacement `{reference.rpartition(':')[2]}` is not",
            fix=f"name a {kind} that takes the same arguments{method}",
            key=key,
        )
    if substitute is original:
        raise RecipeError(
            f"`{name}` would be replaced by itself",
            fix="write a new version in a file of your own, and name it under `model.replace`: "
            f"`{name}: export_forms.py:{attribute}`",
            key=key,
        )
    return Replacement(name, attribute_of(module, owner, key), attribute, substitute)


def _module_in(name: str, importer: Importer, key: Key) -> tuple[ModuleType, str]:
    """Split a key of `replace` into its Python module and the path inside that module.

    A module that the model has loaded may be named by the end of its file's path, since the name
    under which it was imported depends on `sys.path`.
    """
    parts = re.split(r"[./:]", name.replace(".py:", ":"))
    for count in reversed(range(1, len(parts))):
        found = importer.loaded_from(f"{'/'.join(parts[:count])}.py")
        exact = [each for each in found if each.__name__ == ".".join(parts[:count])]
        if len(found := exact or found) == 1:
            return found[0], ".".join(parts[count:])
        if found:
            raise RecipeError(
                f"`{name}` could be in several modules: {listed(each.__name__ for each in found)}",
                fix=f"name one in full, as in `{'.'.join([found[0].__name__, *parts[count:]])}`",
                key=key,
            )
    return importer.split(".".join(parts), key)
