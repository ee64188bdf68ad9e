"""Runs the user's Python program inside this process, as `python script.py` would run it."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trtbuild import logs
from trtbuild.errors import RecipeError, TrtbuildError, first_line
from trtbuild.tracking import file_reads
from trtbuild.tracking.installed import PACKAGE, is_library

KEY = ("model", "program")
INTERRUPTED = 130


class Stop(SystemExit):
    """Ends a program early. It passes through `except Exception`, and ends a thread silently."""


@dataclass(frozen=True)
class Program:
    """A Python command line, and the folder to run it in."""

    words: tuple[str, ...]
    """The script's absolute path, or `-m` and a module's name, and then the arguments."""
    folder: Path

    @property
    def script(self) -> Path | None:
        return None if self.words[0] == "-m" else Path(self.words[0])

    @property
    def name(self) -> str:
        """The script's file name, or the module's name."""
        return self.script.name if self.script else self.words[1]

    def has_the_code_of(self, other: Program) -> bool:
        """Return whether both run the same script or module, whatever their arguments."""
        if self.script and other.script:
            return self.script.resolve() == other.script.resolve()
        return self.words[:2] == other.words[:2]

    def __str__(self) -> str:
        first = os.path.relpath(self.script) if self.script else "-m"
        return shlex.join([first, *self.words[1:]])

    def run(self, main: ModuleType) -> int:
        """Run the program in the namespace `main`, which `as_main` gives, and return its exit code.

        An exception that the program does not catch is printed as Python would print it. Only a
        TrtbuildError is passed on. The program's changes to `sys.path` stay in effect.
        """
        before = sys.argv, sys.stdout, sys.stderr
        started_in, threads = Path.cwd(), set(threading.enumerate())
        os.chdir(self.folder)
        try:
            sys.path.insert(0, str(self.script.resolve().parent if self.script else self.folder))
            status = self._execute(main)
            if not status:
                _wait_for(set(threading.enumerate()) - threads)
            return status
        except Stop:
            return 0
        except KeyboardInterrupt:
            return INTERRUPTED
        except TrtbuildError:
            raise
        except Exception as error:
            _print_traceback(error)
            return 1
        finally:
            sys.argv, sys.stdout, sys.stderr = before
            os.chdir(started_in)

    def _execute(self, main: ModuleType) -> int:
        """Run the program's main thread, and return the code that it gives `sys.exit`, or 0."""
        try:
            exec(self._compiled(main), vars(main))
        except Stop:
            raise
        except SystemExit as ending:
            if ending.code is None or isinstance(ending.code, int):
                return ending.code or 0
            print(ending.code, file=sys.stderr)
            return 1
        return 0

    def _compiled(self, main: ModuleType) -> CodeType:
        """Return the program's code, and set `sys.argv` and the attributes of `main` for it."""
        file, arguments = self.script, self.words[1:]
        if file is None:
            main.__spec__ = spec = _spec_of(self.words[1])
            main.__package__, file, arguments = spec.parent, Path(spec.origin), self.words[2:]
        if not file.is_file():
            raise RecipeError(
                f"there is no script {file}",
                fix="name a Python file, or `-m` and a module",
                key=KEY,
            )
        file_reads.note(file)
        main.__file__, sys.argv = str(file), [str(file), *arguments]
        try:
            return compile(file.read_bytes(), str(file), "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            if file.suffix == ".py":
                raise
            raise RecipeError(
                f"{file} is not a Python program: {first_line(error)}",
                fix="name the Python script that it starts",
                key=KEY,
            ) from None


@contextmanager
def as_main(main: ModuleType | None = None) -> Iterator[ModuleType]:
    """Make `main`, or else a new module, Python's `__main__` inside the block.

    pickle, inspect and multiprocessing look there for the classes that a script defines.
    """
    before, sys.modules["__main__"] = sys.modules["__main__"], main or ModuleType("__main__")
    try:
        yield sys.modules["__main__"]
    finally:
        sys.modules["__main__"] = before


def calling_line() -> str | None:
    """Return the innermost `file:line` of the user's own code on the current call stack."""
    for frame, line in traceback.walk_stack(None):
        if not is_library(frame.f_code.co_filename):
            return f"{os.path.relpath(frame.f_code.co_filename)}:{line}"
    return None


@dataclass
class SharedRun:
    """Lets several recipes take their modules from one run of their program."""

    wanted: Counter[str] = field(default_factory=Counter)
    """The `model.module` of each recipe that has not been loaded yet."""
    result: Any = None


shared_run: ContextVar[SharedRun | None] = ContextVar("shared_run", default=None)


@contextmanager
def sharing_a_run(modules: Iterable[str]) -> Iterator[None]:
    """Run a program only once inside the block, for the recipes that name these modules of it."""
    token = shared_run.set(SharedRun(Counter(modules)))
    try:
        yield
    finally:
        shared_run.reset(token)


def _spec_of(name: str) -> Any:
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except (ModuleNotFoundError, ValueError):
        spec = None
    if spec is None or not spec.origin:
        raise RecipeError(f"Python finds no module `{name}` to run in {Path.cwd()}", key=KEY)
    return spec


def _wait_for(threads: Iterable[threading.Thread]) -> None:
    """Wait for a program's threads, as Python does before it exits."""
    for thread in threads:
        # An executor's idle workers would wait until the interpreter itself shuts down.
        code = getattr(thread, "_target", None) or thread
        if not thread.daemon and not str(code.__module__).startswith("concurrent.futures"):
            thread.join()


def _print_traceback(error: Exception) -> None:
    """Print an exception as Python would. Only `-v` shows trtbuild's own frames."""
    report = traceback.TracebackException.from_exception(error)
    if not logs.is_verbose():
        report.stack[:] = [f for f in report.stack if PACKAGE not in Path(f.filename).parents]
    sys.stdout.flush()
    sys.stderr.writelines(report.format())
