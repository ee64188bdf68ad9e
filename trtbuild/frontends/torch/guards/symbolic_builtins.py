"""Keeps a size dynamic through `len()`, `int()` and `float()`, which would otherwise freeze it.

Python requires those builtins to return a plain number, and its `min()` and `max()` branch on their
arguments. So during a trace all five are replaced by stand-ins, in the model's files and in the
files of the functions that the model imports. `math.sqrt` gets a stand-in too.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import torch

from trtbuild.frontends.torch import private

_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_SQRT = math.sqrt
_ANNOTATED = (ast.arg, ast.AnnAssign)
_HELPERS = (FunctionType, type(cache(len)))  # The second is a function under `lru_cache`.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def _length(value: Any) -> Any:
    return value.shape[0] if torch.is_tensor(value) and value.dim() else len(value)


def _square_root(value: Any) -> Any:
    return torch.sym_sqrt(value) if isinstance(value, _SYMBOLIC) else _SQRT(value)


def _standing_in_for(kind: type, symbolic: Any) -> type:
    class Converter(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_size = len(args) == 1 and isinstance(args[0], _SYMBOLIC)
            return symbolic(*args) if is_size else kind(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

    return Converter(kind.__name__, (), {})


def _extreme(name: str, symbolic: Any) -> Any:
    """Return a `min` or `max` that chooses among floats computed from sizes, without a branch."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        are_numbers = all(isinstance(each, (int, float, *_SYMBOLIC)) for each in items)
        if are_numbers and not kwargs and any(isinstance(each, torch.SymFloat) for each in items):
            return reduce(symbolic, items)
        return getattr(builtins, name)(*args, **kwargs)  # torch.export patches these for sizes.

    return choose


_STAND_INS = {
    "min": _extreme("min", torch.sym_min),
    "max": _extreme("max", torch.sym_max),
    "len": _length,
    "int": _standing_in_for(int, torch.sym_int),
    "float": _standing_in_for(float, torch.sym_float),
}


def is_converting() -> bool:
    """Return whether the current torch call comes from one of our stand-ins for a builtin."""
    return any(frame.f_code.co_filename == __file__ for frame, _ in walk_stack(sys._getframe(1)))


@contextmanager
def kept_dynamic(model: Any) -> Iterator[None]:
    """Patch builtins such as `int` in the model's code, so that traced sizes stay dynamic."""
    if torch.compiler.is_dynamo_compiling():  # Dynamo reads the bytecode, and needs no stand-ins.
        yield
        return
    replaced = [
        (file, builtin)
        for file in files_of(model)
        for builtin in _replaceable_builtins(file) - vars(file).keys()
    ]
    compile_script = torch.jit.script

    def script(*args: Any, **kwargs: Any) -> Any:
        """Compile with the real builtins, since TorchScript would try to compile a stand-in."""
        removed = [(file, name) for file, name in replaced if vars(file).pop(name, None)]
        try:
            with mock.patch("math.sqrt", _SQRT):
                return compile_script(*args, **kwargs)
        finally:
            for file, name in removed:
                setattr(file, name, _STAND_INS[name])

    with ExitStack() as patches:
        for file, builtin in replaced:
            stand_in = _STAND_INS[builtin]
            patches.enter_context(mock.patch.object(file, builtin, stand_in, create=True))
        patches.enter_context(mock.patch("math.sqrt", _square_root))
        for compiler in ("torch.jit.script", private.SCRIPT_WHILE_TRACING):
            patches.enter_context(mock.patch(compiler, script))
        yield


def files_of(model: Any) -> set[ModuleType]:
    """Return the Python modules that hold the model's code.

    These are the modules that define its classes, and the modules from which those files import
    functions.
    """
    classes = {each for part in model.modules() for each in type(part).__mro__}
    model_files = _files(classes, excluding={"torch"})
    members = (each for file in model_files for each in vars(file).values())
    helpers = {each for each in members if type(each) in _HELPERS}
    return model_files | _files(helpers, excluding={"torch", "numpy", *sys.stdlib_module_names})


def _files(definitions: set[Any], excluding: set[str]) -> set[ModuleType]:
    names = {each.__module__ for each in definitions} & sys.modules.keys()
    return {sys.modules[name] for name in names if name.partition(".")[0] not in excluding}


@cache
def _replaceable_builtins(file: ModuleType) -> set[str]:
    """Return which of the builtins with a stand-in can safely be replaced in the module `file`.

    A builtin is unsafe if the file uses it as a value, as in `dtype=int` or `type(x) is int`.
    """
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(file))))
    except (OSError, TypeError):  # The module has no source file.
        return set()
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    harmless: list[Any] = [
        call.args[-1] for call in calls if getattr(call.func, "id", "") == "isinstance"
    ]
    harmless += [node.annotation for node in nodes if isinstance(node, _ANNOTATED)]
    harmless += [node.returns for node in nodes if isinstance(node, _FUNCTIONS)]
    safe = {id(call.func) for call in calls}
    safe |= {id(node) for each in harmless if each for node in ast.walk(each)}
    used = {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in safe}
    return _STAND_INS.keys() - used
