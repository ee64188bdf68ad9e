"""Imports the Python code that a recipe names, and reports its errors with a short traceback."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trtbuild.errors import Key, RecipeError, TrtbuildError, first_line, listed, suggest
from trtbuild.tracking import file_reads, load_fixes
from trtbuild.tracking.import_roots import import_root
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
    """Import and yield the object that `file.py:attr` or `package.module:attr` names."""
    with Importer() as importer:
        yield importer.find(reference, key)


class Importer:
    """Imports the user's Python from the folder `root`, and undoes that when its `with` block ends.

    At the end `sys.path` is restored, and the modules from the added folders are unloaded, so that
    two recipes can each have a `model.py`. Their files are recorded as dependencies of the build.
    """

    def __init__(self, root: Path | None = None) -> None:
        self.root, self._started_in = root, Path.cwd()
        self._folders: list[Path] = []

    def __enter__(self) -> Importer:
        self._modules_before, self._path_before = set(sys.modules), list(sys.path)
        self._wrote_no_bytecode = sys.dont_write_bytecode
        # A .pyc file's timestamp is in whole seconds, so it could hide a quick edit.
        sys.dont_write_bytecode = True
        if self.root:
            self._add(self.root)
        return self

    def __exit__(self, *_: object) -> None:
        sys.dont_write_bytecode = self._wrote_no_bytecode
        added = (Path(each).resolve() for each in sys.path if each not in self._path_before)
        folders, new = [*self._folders, *added], sys.modules.keys() - self._modules_before
        namespaces = [name for name in new if any(_is_namespace_in(name, f) for f in folders)]
        sys.path[:] = self._path_before
        for name, file in local_modules().items():
            is_beside = any(_is_within(file, each) for each in folders)
            if name in new or (is_beside and name not in _LAUNCHERS):
                file_reads.note(file)
            if name in new and is_beside:
                del sys.modules[name]
        for name in namespaces:
            del sys.modules[name]

    @contextmanager
    def in_root(self) -> Iterator[None]:
        """Make `root` the working directory inside the block."""
        os.chdir(self.root or self._started_in)
        try:
            yield
        finally:
            # Research code often runs `sys.path.append("core")`, and imports from it later.
            sys.path[:] = [
                p if p in self._path_before else str(Path(p).absolute()) for p in sys.path
            ]
            os.chdir(self._started_in)

    def find(self, name: str, key: Key) -> Any:
        """Return the object at `file.py:attr`, `package.module:attr` or `package.module.attr`."""
        module, attribute = self.split(name, key)
        return attribute_of(module, attribute, key)

    def split(self, name: str, key: Key) -> tuple[ModuleType, str]:
        """Import the module in a name such as `nets.parts.Block.forward`.

        Returns that module, and the rest of the name: `Block.forward`.
        """
        source, colon, attribute = name.rpartition(":")
        with blaming_user(f"importing {source or name}", key, self.fix_for):
            if source.endswith(".py"):
                module = self._import_file(Path(source).absolute(), key)
            else:
                self._add(self._started_in, is_last=bool(self.root))
                module, attribute = (
                    (importlib.import_module(source), attribute) if colon else _longest_module(name)
                )
        if file := getattr(module, "__file__", None):
            file_reads.note(file)
        return module, attribute

    def loaded_from(self, path: str) -> list[ModuleType]:
        """Return the modules imported in this block whose file's path ends in `path`."""
        new = (item for item in local_modules().items() if item[0] not in self._modules_before)
        parts = Path(path).parts
        return [sys.modules[name] for name, file in new if file.parts[-len(parts) :] == parts]

    def fix_for(self, error: BaseException) -> str | None:
        """Return advice for a module or file that the user's code did not find, or else None."""
        return load_fixes.fix_for(error, self.root, self._started_in)

    def _add(self, folder: Path, *, is_last: bool = False) -> None:
        if folder not in self._folders:
            self._folders.append(folder)
            sys.path.insert(len(sys.path) if is_last else 0, str(folder))
            importlib.invalidate_caches()

    def _import_file(self, file: Path, key: Key) -> ModuleType:
        if not file.is_file():
            raise RecipeError(f"there is no file {file}", fix=load_fixes.for_file(file), key=key)
        file_reads.note(file)
        if loaded := self.loaded_from(str(file)):
            return loaded[0]
        self._add(folder := import_root(file, self.root))
        if folder != file.parent:
            return _import_from_package(file, folder, key)
        name = file.stem
        while name in sys.modules:
            name += "_"
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


@contextmanager
def blaming_user(
    activity: str, key: Key, fix_for: Callable[[BaseException], str | None] = lambda _: None
) -> Iterator[None]:
    """Re-raise an exception from the block as a RecipeError that says "`activity` failed".

    Use this around calls to the user's code. The message shows only the traceback frames that are
    in the user's files. `fix_for` returns the advice for an exception.
    """
    try:
        yield
    except TrtbuildError:
        raise
    except (Exception, SystemExit) as error:
        raise RecipeError(
            f"{activity} failed: {describe(error)}", fix=fix_for(error), key=key
        ) from error


def describe(error: BaseException) -> str:
    """Format an exception with its root cause, and with only the user's frames of the traceback.

    If there are none, as for a model from a library, the line of that model is shown.
    """
    frames = traceback.extract_tb(error.__traceback__)
    shown = [each for each in frames if not is_library(each.filename)]
    if not shown:
        model_files = _model_files(error)
        shown = [each for each in frames if each.filename in model_files and each.line][-1:]
    lines = [f"{type(error).__name__}: {first_line(error)}"]
    lines += [f"  {f.filename}:{f.lineno}: {f.line}" for f in shown]
    origin = error
    while origin.__cause__:
        origin = origin.__cause__
    if first_line(origin) not in lines[0]:  # A lazy import, for one, hides the root cause.
        lines.append(f"  caused by {type(origin).__name__}: {first_line(origin)}")
    return "\n".join(lines)


def _model_files(error: BaseException) -> set[str]:
    """Return the files of a traceback in which a model's `forward` method was running."""
    return {
        frame.f_code.co_filename
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "forward"
        and frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "trtbuild")
    }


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


def _import_from_package(file: Path, folder: Path, key: Key) -> ModuleType:
    parts = file.relative_to(folder).with_suffix("").parts
    package = importlib.import_module(parts[0])
    places = [Path(each).resolve() for each in getattr(package, "__path__", ())]
    if (folder / parts[0]).resolve() not in places:
        raise RecipeError(
            f"{file} is in the package `{parts[0]}`, but Python finds another `{parts[0]}` first: "
            f"{getattr(package, '__file__', None) or listed(places)}",
            fix=f"add an empty {folder / parts[0] / '__init__.py'}, or rename one of the two",
            key=key,
        )
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


def _longest_module(name: str) -> tuple[ModuleType, str]:
    """Import as much of a dotted name as is a module, and return that module and the rest."""
    first, *rest = name.split(".")
    module = importlib.import_module(first)
    while rest and hasattr(module, "__path__"):
        is_attribute = len(rest) == 1 and hasattr(module, rest[0])
        if is_attribute or not importlib.util.find_spec(f"{module.__name__}.{rest[0]}"):
            break
        module = importlib.import_module(f"{module.__name__}.{rest.pop(0)}")
    return module, ".".join(rest)


def attribute_of(module: ModuleType, path: str, key: Key) -> Any:
    """Return the object at a dotted path inside `module`, or the module for an empty path."""
    found: Any = module
    for name in filter(None, path.split(".")):
        if not hasattr(found, name):
            public = [each for each in dir(found) if not each.startswith("_")]
            where = getattr(module, "__file__", None) or module.__name__
            raise RecipeError(f"{where} has no `{path}`", fix=suggest(name, public), key=key)
        found = getattr(found, name)
    return found
