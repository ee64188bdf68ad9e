"""Lets `len()`, `int()` and `float()` pass a dynamic size on, where Python would freeze it.

Python wants a plain number back from those, so during a trace the model's files get stand-ins, as
do the files of the functions that they import.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import torch

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def _length(value: Any) -> Any:
    return value.shape[0] if torch.is_tensor(value) and value.dim() else len(value)


def _standing_in_for(kind: type, symbolic: Any) -> type:
    class Converter(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_size = len(args) == 1 and isinstance(args[0], _SYMBOLIC)
            return symbolic(*args) if is_size else kind(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

    return Converter(kind.__name__, (), {})


_STAND_INS = {
    "len": _length,
    "int": _standing_in_for(int, torch.sym_int),
    "float": _standing_in_for(float, torch.sym_float),
}


def is_converting() -> bool:
    """Whether the running call comes from a stand-in, as one does for a size held in a tensor."""
    return any(frame.f_code.co_filename == __file__ for frame, _ in walk_stack(sys._getframe(1)))


@contextmanager
def kept_dynamic(model: Any) -> Iterator[None]:
    if torch.compiler.is_dynamo_compiling():  # which reads the bytecode, and needs no stand-in
        yield
        return
    with ExitStack() as patches:
        for file in _files_of(model):
            for builtin in _only_called(file) - vars(file).keys():
                stand_in = _STAND_INS[builtin]
                patches.enter_context(mock.patch.object(file, builtin, stand_in, create=True))
        yield


def _files_of(model: Any) -> set[ModuleType]:
    classes = {each for part in model.modules() for each in type(part).__mro__}
    own = _files(classes, but={"torch"})
    helpers = {each for file in own for each in vars(file).values() if type(each) is FunctionType}
    return own | _files(helpers, but={"torch", "numpy", *sys.stdlib_module_names})


def _files(definitions: set[Any], but: set[str]) -> set[ModuleType]:
    names = {each.__module__ for each in definitions} & sys.modules.keys()
    return {sys.modules[name] for name in names if name.partition(".")[0] not in but}


@cache
def _only_called(file: ModuleType) -> set[str]:
    """A stand-in would not do as a dtype, or in `type(x) is int`, so such a file gets none."""
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(file))))
    except (OSError, TypeError):  # it has no source
        return set()
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    harmless: list[Any] = [
        call.args[-1] for call in calls if ast.unparse(call.func) == "isinstance"
    ]
    harmless += [getattr(node, key, None) for node in nodes for key in ("annotation", "returns")]
    safe = {id(call.func) for call in calls}
    safe |= {id(node) for each in harmless if each for node in ast.walk(each)}
    used = {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in safe}
    return _STAND_INS.keys() - used
