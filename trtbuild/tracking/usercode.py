"""Imports the Python code that a recipe names, and reports its errors with a short traceback."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trtbuild.errors import Key, RecipeError, TrtbuildError, first_line, suggest
from trtbuild.tracking import file_reads
from trtbuild.tracking.installed import is_library

_LAUNCHERS = ("__main__", "__mp_main__")  # These are the script that started trtbuild.


def local_modules() -> dict[str, Path]:
    """Return the file of each imported module that is not part of an installed library."""
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    }
    return {name: Path(file) for name, file in files.items() if file and not is_library(file)}


def note_editable(library: str) -> None:
    """Record a model library's Python files as build dependencies, if it is an editable install.

    Such files can change while the library's version stays the same.
    """
    packages = ("transformers", library) if library != "onnx" else ()
    for name, file in local_modules().items():
        if name.partition(".")[0] in packages:
            file_reads.note(file)


@contextmanager
def imported(reference: str, key: Key) -> Iterator[Any]:
    """Import and yield the object that `file.py:attr` or `package.module:attr` names.

    The file's folder is on `sys.path` inside the block. Afterwards `sys.path` is restored, and the
    modules from the added folders are unloaded, so that two recipes can each have a `model.py`.
    """
    source, _, attribute = reference.rpartition(":")
    folder = _import_root(Path(source)) if source.endswith(".py") else Path.cwd()
    before, wrote_no_bytecode = set(sys.modules), sys.dont_write_bytecode
    search_path = list(sys.path)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        with blaming_user(f"importing {source}", key):
            # A .pyc file's timestamp is in whole seconds, so it could hide a quick edit.
            sys.dont_write_bytecode = source.endswith(".py")
            module = _import_file(Path(source), folder, key) if source.endswith(".py") else None
            module = module or importlib.import_module(source)
            found = _attribute(module, attribute, key)
        if file := getattr(module, "__file__", None):
            file_reads.note(file)
        yield found
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
        folders = [folder, *(Path(each).resolve() for each in sys.path if each not in search_path)]
        new = sys.modules.keys() - before
        namespaces = [name for name in new if any(_is_namespace_in(name, f) for f in folders)]
        sys.path[:] = search_path
        for name, file in local_modules().items():
            is_beside = any(_is_within(file, each) for each in folders)
            if name in new or (is_beside and name not in _LAUNCHERS):
                file_reads.note(file)
            if name in new and is_beside:
                del sys.modules[name]
        for name in namespaces:
            del sys.modules[name]


@contextmanager
def blaming_user(activity: str, key: Key) -> Iterator[None]:
    """Re-raise an exception from the block as a RecipeError that says "`activity` failed".

    Use this around calls to the user's code. The message shows only the traceback frames that are
    in the user's files.
    """
    try:
        yield
    except TrtbuildError:
        raise
    except (Exception, SystemExit) as error:
        raise RecipeError(f"{activity} failed: {describe(error)}", key=key) from error


def describe(error: BaseException) -> str:
    """Format an exception with its root cause, and with only the user's frames of the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f"{type(error).__name__}: {first_line(error)}"]
    lines += [f"  {f.filename}:{f.lineno}: {f.line}" for f in frames if not is_library(f.filename)]
    origin = error
    while origin.__cause__:
        origin = origin.__cause__
    if first_line(origin) not in lines[0]:  # A lazy import, for one, hides the root cause.
        lines.append(f"  caused by {type(origin).__name__}: {first_line(origin)}")
    return "\n".join(lines)


def _is_within(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) or path.resolve().is_relative_to(folder)


def _is_namespace_in(name: str, folder: Path) -> bool:
    """Return whether a module is a namespace package in `folder`.

    Such a package has no `__file__`. It must be unloaded too, or it would keep its old submodules.
    """
    attributes = getattr(sys.modules[name], "__dict__", {})
    if attributes.get("__file__") or not attributes.get("__spec__"):
        return False
    places = map(Path, attributes.get("__path__", ()))
    return any(_is_within(place, folder) and not is_library(place) for place in places)


def _import_root(file: Path) -> Path:
    """Return the folder to add to `sys.path`: `file`'s nearest parent without an `__init__.py`."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _import_file(file: Path, root: Path, key: Key) -> ModuleType:
    if not file.is_file():
        raise RecipeError(f"there is no file {file}", key=key)
    file_reads.note(file)
    if root != file.parent:  # The file is in a package, so its relative imports must work.
        return importlib.import_module(".".join(file.relative_to(root).with_suffix("").parts))
    name = file.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attribute(module: ModuleType, path: str, key: Key) -> Any:
    found: Any = module
    for name in path.split("."):
        if not hasattr(found, name):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise RecipeError(
                f"{module.__file__} has no `{path}`", fix=suggest(name, public), key=key
            )
        found = getattr(found, name)
    return found
