"""Swaps a function or a class wherever Python code refers to it. Each swap can be undone."""

from __future__ import annotations

import inspect
import sys
from contextlib import ExitStack
from functools import cache
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

_GENERATED = "<replace>"
_ABSENT = object()
# References inside these packages are not rebound, since the exporter needs the originals.
_TRACING_PACKAGES = ("torch", "trtbuild", "onnxscript")


def assign(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute of a class or of a Python module."""
    if (before := vars(owner).get(name, _ABSENT)) is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)
    setattr(owner, name, value)


def copy_of(function: FunctionType) -> FunctionType:
    code, scope, closure = function.__code__, function.__globals__, function.__closure__
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def redirect(function: FunctionType, to: Any, undo: ExitStack) -> None:
    """Make a Python function call `to` instead of running its own code.

    The function object itself changes. That reaches every reference to it, including those in
    default arguments, closures, registries and `functools.partial`.
    """
    assign(function, "__signature__", inspect.signature(function), undo)
    changes = {
        "__code__": _forwarding_code(len(function.__code__.co_freevars)),
        "__defaults__": None,
        "__kwdefaults__": {"redirected_to": to},
    }
    for name, value in changes.items():
        undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


def calling_file(frame: FrameType | None) -> str:
    """Return the source file of a stack frame, or of its caller if `redirect` made the frame."""
    while frame and frame.f_code.co_filename == _GENERATED:
        frame = frame.f_back
    return frame.f_code.co_filename if frame else ""


def rebind(original: Any, substitute: Any, model: Any, undo: ExitStack) -> bool:
    """Replace `original` with `substitute` in Python globals and attributes of `model`'s modules.

    Stored class methods, as in `kernel = Kernel.apply`, are replaced too. Returns whether any
    reference was replaced.
    """
    scopes = [vars(part) for part in model.modules()]
    scopes += [
        vars(module)
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name.partition(".")[0] not in _TRACING_PACKAGES
    ]
    is_found = False
    for scope in scopes:
        for name, value in list(scope.items()):
            # From torch 2.14 on, an autograd.Function's `apply` is a built-in method.
            is_method = type(value) in (MethodType, BuiltinMethodType)
            is_same_method = is_method and type(value) is type(original) and value == original
            if value is original or is_same_method:
                scope[name] = substitute
            elif is_method and value.__self__ is original:
                scope[name] = getattr(substitute, value.__name__, value)
            else:
                continue
            undo.callback(scope.__setitem__, name, value)
            is_found = True
    return is_found


def swap_class(original: type, substitute: type, model: Any, undo: ExitStack) -> bool:
    """Give the model's instances of `original` the methods of `substitute`.

    If the model stores no instance, as with an autograd.Function, the class's name is rebound
    instead. Returns whether anything was swapped.
    """
    stored = (each for part in model.modules() for each in (part, *vars(part).values()))
    instances = {id(each): each for each in stored if issubclass(type(each), original)}
    for each in instances.values():
        undo.callback(object.__setattr__, each, "__class__", type(each))
        object.__setattr__(each, "__class__", _derived(type(each), original, substitute))
    return bool(instances) or rebind(original, substitute, model, undo)


def _derived(kind: type, original: type, substitute: type) -> type:
    """Return a subclass of `kind` in which the methods of `substitute` override `original`'s."""
    bases = [substitute] if issubclass(substitute, original) else [substitute, original]
    if kind is not original:
        bases.insert(0, kind)
    return type(kind.__name__, tuple(bases), {"__module__": substitute.__module__})


@cache
def _forwarding_code(cells: int) -> CodeType:
    """Compile a function that forwards its arguments, and has `cells` closure variables.

    Python lets a function's `__code__` be replaced only by code with as many closure variables.
    """
    names = "".join(f"cell{index}, " for index in range(cells))
    source = (
        f"def outer({names}):\n"
        "    def redirected(*args, redirected_to, **kwargs):\n"
        f"        if False: ({names})\n"
        "        return redirected_to(*args, **kwargs)\n"
        "    return redirected"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, _GENERATED, "exec"), scope)
    code: CodeType = scope["outer"](*range(cells)).__code__
    return code
