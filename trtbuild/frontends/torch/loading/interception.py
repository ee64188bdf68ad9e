"""Intercepts the calls that a running program makes to torch modules, and names those modules."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trtbuild.errors import suggest
from trtbuild.frontends.torch import private
from trtbuild.recipe.schema.program import ModuleName

Forward = Callable[..., Any]
Handler = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
"""Runs in place of a module's forward(). It gets that method, and the call's args and kwargs."""
_Names = dict[int, ModuleName]
"""The names of a module and of its submodules, by their ids."""
_MOST_SUGGESTED = 8


class Interceptor:
    """Asks `handler_for(name, module)` about each module call, while `installed()` is in effect.

    A handler runs in place of forward(), so the module's own hooks still run once, around it.
    Nothing stays on the modules, so the program can still copy and pickle them.
    """

    def __init__(self, handler_for: Callable[[ModuleName, Any], Handler | None]) -> None:
        self._handler_for = handler_for
        self._outermost = WeakIdKeyDictionary()
        self._counts = Counter[str]()
        # These two serve only for advice: a submodule of each class, and each class's paths.
        self._inner: dict[str, ModuleName] = {}
        self._paths: dict[str, list[str]] = {}
        self._thread, self._lock = _ThreadState(), threading.RLock()

    @contextmanager
    def installed(self) -> Iterator[None]:
        plain, process = torch.nn.Module.__call__, os.getpid()

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A forked child, such as a DataLoader's worker, has no way to report back.
            if os.getpid() != process or _is_a_wrapper(module) or is_tracing():
                return plain(module, *args, **kwargs)
            return self._intercept(module, partial(plain, module, *args, **kwargs))

        # Compiled code would not call the modules at all.
        with (
            mock.patch.object(torch.nn.Module, "__call__", call),
            torch.compiler.set_stance("force_eager"),
        ):
            yield

    @contextmanager
    def inside(self, name: ModuleName, module: Any) -> Iterator[None]:
        """Name the modules that are called in the block as submodules of `module`."""
        self._thread.names = _names_in(name, module)
        try:
            yield
        finally:
            self._thread.names = None

    @property
    def saw_a_call(self) -> bool:
        return bool(self._counts)

    def advice_on(self, missing: ModuleName) -> str:
        """Return advice for a module that was never called, from the modules that were."""
        if missing.class_name not in self._counts and missing.class_name in self._inner:
            inner = self._inner[missing.class_name]
            return f"it is called inside another module, so write `{inner}`"
        names = [
            ModuleName(kind, number)
            for kind, count in self._counts.items()
            for number in range(1, min(count, _MOST_SUGGESTED) + 1)
        ]
        if missing.path and missing._replace(path="") in names:
            names = [missing._replace(path=path) for path in self._paths[missing.class_name]]
        return suggest(str(missing), map(str, names))

    def _intercept(self, module: Any, call: Callable[[], Any]) -> Any:
        if (names := self._thread.names) is not None:
            name = names.get(id(module))
            return self._handled(name, module, call) if name and name.path else call()
        self._thread.names = names = self._outermost.get(module) or self._numbered(module)
        try:
            return self._handled(names[id(module)], module, call)
        finally:
            self._thread.names = None

    def _numbered(self, module: Any) -> _Names:
        """Name a module that the program itself calls for the first time, and its submodules."""
        with self._lock:
            if module not in self._outermost:
                self._counts[kind := type(module).__name__] += 1
                names = _names_in(ModuleName(kind, self._counts[kind]), module)
                self._outermost[module] = names
                self._paths[kind] = [name.path for name in names.values()]
                for each in list(module.modules())[1:]:
                    self._inner.setdefault(type(each).__name__, names[id(each)])
            return self._outermost[module]

    def _handled(self, name: ModuleName, module: Any, call: Callable[[], Any]) -> Any:
        """Call the module, with its handler, if it has one, in place of forward()."""
        if (handler := self._handler_for(name, module)) is None:
            return call()
        with ExitStack() as patch:
            patch.enter_context(self._lock)  # Another thread must not take the stand-in.
            forward, attributes = module.forward, vars(module)
            if "forward" in attributes:
                patch.callback(attributes.__setitem__, "forward", forward)
            else:
                patch.callback(attributes.pop, "forward")

            def stand_in(*args: Any, **kwargs: Any) -> Any:
                patch.close()  # torch has looked up `forward` by now.
                return handler(forward, args, kwargs)

            attributes["forward"] = stand_in
            return call()


class _ThreadState(threading.local):
    names: _Names | None = None
    """The names under the outermost module that this thread is in, if it is in one."""


def is_tracing() -> bool:
    """Return whether torch is tracing. A trace would store a plan's outputs as constants."""
    return torch.jit.is_tracing() or _is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Ask outside of torch.compile's trace, in which torch 2.11 always answers yes."""
    return bool(torch.compiler.is_exporting())


def _names_in(name: ModuleName, module: Any) -> _Names:
    return {id(m): name._replace(path=path) for path, m in module.named_modules(prefix=name.path)}


def _is_a_wrapper(module: Any) -> bool:
    """Return whether a module only passes calls on, as the result of torch.compile does."""
    children = vars(module).get(private.MODULES, ())
    return private.COMPILED_MODULE in children or isinstance(module, torch.nn.DataParallel)
