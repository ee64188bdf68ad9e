"""Defines the errors that users see. Each has a message, a location, a fix and an exit code."""

from __future__ import annotations

import difflib
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

Key = tuple[str | int, ...]
"""A path into a recipe, such as `("profiles", 0, "batch")`."""


class TrtbuildError(Exception):
    """The base class of all trtbuild errors.

    `what` says what is wrong, and `fix` what to do. `key` is the recipe key at fault, from which
    the pipeline fills in `where`: that key's file and line.
    """

    exit_code: ClassVar[int]

    def __init__(
        self, what: str, *, where: str | None = None, fix: str | None = None, key: Key = ()
    ) -> None:
        super().__init__(what)
        self.what = what
        self.where = where
        self.fix = fix
        self.key = key

    def __str__(self) -> str:
        text = f"{self.where}: {self.what}" if self.where else self.what
        if self.fix:
            text += "\n  fix: " + textwrap.indent(self.fix, " " * 7).lstrip()
        return text


class AccuracyError(TrtbuildError):
    """An accuracy check failed: the outputs differ too much from the reference."""

    exit_code = 1


class PrecisionFailure(AccuracyError):
    """An accuracy check failed because of the lower precision, not because of a graph rewrite."""


class MissedInFp32(PrecisionFailure):
    """The limits were missed with every layer in fp32, which still multiplies in TF32."""


class RecipeError(TrtbuildError):
    """The command line, the recipe or a file that it names is wrong."""

    exit_code = 2


class ModelError(TrtbuildError):
    """This model cannot be exported or built for this target."""

    exit_code = 3


class MachineError(TrtbuildError):
    """This machine lacks something: a package, a GPU, a matching TensorRT, disk space."""

    exit_code = 4


class InternalError(TrtbuildError):
    """trtbuild itself has a bug. Neither the model nor the recipe is at fault."""

    exit_code = 5

    @classmethod
    def of(cls, error: Exception) -> InternalError:
        return cls(
            f"trtbuild failed unexpectedly: {type(error).__name__}: {first_line(error)}",
            fix="this is a bug; run again with -v, and report the traceback",
        )


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Return advice for a misspelt name: the closest valid name, or else a list of valid names."""
    names = list(valid)
    lowered = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(wrong.lower(), lowered, n=1):
        return f"did you mean `{lowered[nearest[0]]}`?"
    return f"use one of: {listed(names, 20)}" if names else "remove it"


def listed(names: Iterable[object], limit: int = 5) -> str:
    """Join names with commas for a message. Past `limit` names, end as in "a, b and 3 more"."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def fix_for_unreadable(path: Path) -> str | None:
    """Return advice for an error message if a file is empty or a Git LFS pointer, or else None."""
    with suppress(OSError), path.open("rb") as file:
        if not (head := file.read(64)):
            return "it is empty; copy or write it again"
        if head.startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer; run `git lfs pull`"
    return None


def require(extra: str, *modules: str) -> None:
    """Raise an error that says to install `trtbuild[extra]` if any of `modules` is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise MachineError(
                f"this feature needs the Python package `{module}`, which is not installed",
                fix=f"install it with: pip install 'trtbuild[{extra}]'",
            )
