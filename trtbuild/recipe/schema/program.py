"""Parses `model.program`, a Python command line, and `model.module`, a module that it calls."""

from __future__ import annotations

import re
import shlex
from pathlib import PureWindowsPath
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator

from trtbuild.recipe.schema.fields import resolve

_INTERPRETER = re.compile(r"python[\d.]*(\.exe)?|py")
_MODULE_NAME = re.compile(r"(\w+)\s*(?:#\s*([1-9]\d*))?(?:\.(.+))?")


class ModuleName(NamedTuple):
    """Names a torch module of a running program, as in `Tower`, `Tower#2` or `Denoiser.body`."""

    class_name: str
    """The class of a module that the program calls itself, and not through another module."""
    number: int = 1
    """Which module of that class is meant, counted in the order of their first calls."""
    path: str = ""
    """The dotted path to a submodule of that module."""

    @staticmethod
    def parse(text: str) -> ModuleName:
        if not (found := _MODULE_NAME.fullmatch(text.strip())):
            raise ValueError(
                f"`{text}` does not name a module; write its class, as in `Encoder`, `Encoder#2` "
                "or `Encoder.backbone`"
            )
        return ModuleName(found[1], int(found[2] or 1), found[3] or "")

    def __str__(self) -> str:
        number = f"#{self.number}" if self.number > 1 else ""
        return ".".join(filter(None, [self.class_name + number, self.path]))

    def holds(self, other: ModuleName) -> bool:
        """Return whether `other` is a submodule of this module, at any depth."""
        return str(other).startswith(f"{self}.")


def python_arguments(words: list[Any]) -> list[Any]:
    """Return a command line from its script or `-m` on, without a leading `python` or `-u`."""
    if words and _INTERPRETER.fullmatch(PureWindowsPath(str(words[0])).name):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    if not words or words == ["-m"]:
        raise ValueError("the program is missing; write a script, or `-m` and a module")
    if str(words[0]).startswith("-") and words[0] != "-m":
        raise ValueError(
            f"Python's option `{words[0]}` is not supported; start with the script, or with `-m`"
        )
    return words


def _command_line(value: Any) -> Any:
    """Split a command line if it is one string, and make its script's path absolute."""
    if not isinstance(value, str | list | tuple):
        return value
    first, *rest = python_arguments(shlex.split(value) if isinstance(value, str) else list(value))
    if first != "-m" and isinstance(first, str):
        first = resolve(value if isinstance(value, str) else first, first)
    return [first, *rest]


CommandLine = Annotated[tuple[str, ...], BeforeValidator(_command_line)]
ModuleText = Annotated[str, AfterValidator(lambda text: str(ModuleName.parse(text)))]
