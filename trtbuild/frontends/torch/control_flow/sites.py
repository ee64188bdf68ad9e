"""Identifies a branch or a loop in the model's source, and says why one cannot be converted."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from traceback import walk_stack
from types import FrameType

from trtbuild.diagnosis.report import Blocker
from trtbuild.records.graph import Origin
from trtbuild.tracking.installed import is_library

OPERATORS = "<operators>"
"""The variable in which interpreted code finds its `Operators`."""
SIDE_EFFECT = "side effect"
NEEDS_A_VALUE = "Python value"
_NOT_THE_MODEL = frozenset(["torch", "trtbuild", *sys.stdlib_module_names])


@dataclass(frozen=True, order=True)
class Site:
    """Identifies a place in the model's source, such as an `if` statement."""

    file: str
    line: int
    """The first line of the statement."""
    keyword: str = ""
    """The statement or operator, such as `if`, `while`, `for` or `and`."""
    function: str = ""
    position: tuple[int, int] = (0, 0)
    """The line and the column of an operator, which tell it from others in the statement."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @classmethod
    def of_caller(cls, keyword: str) -> Site:
        """Return the line of the model that is running now."""
        frame = model_frame()
        return cls(frame.f_code.co_filename, frame.f_lineno, keyword=keyword)


class Unconvertible(BaseException):
    """Raised when control flow has no equivalent in a plan.

    It is not an `Exception`, so that neither the model's code nor the exporter can swallow it.
    """

    def __init__(self, site: Site, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.site, self.cause, self.fix = site, cause, fix
        self.inside: list[Site] = []
        """The branches and loops that were being converted, the innermost first."""

    @property
    def blocker(self) -> Blocker:
        return Blocker(self.site.keyword, self.cause, self.fix, Origin(line=self.site.place))


class Blocked(BaseException):
    """Raised when a function that is not being converted needs the value of a traced tensor."""

    def __init__(self, frame: FrameType) -> None:
        super().__init__()
        self.site = Site(frame.f_code.co_filename, frame.f_lineno)
        self.stack = [each.f_code for each, _ in walk_stack(frame)]


def value_needed() -> Blocked | Unconvertible:
    """Return what to raise when the model's current line needs a traced value in Python."""
    if OPERATORS not in (frame := model_frame()).f_globals:
        return Blocked(frame)
    return Unconvertible(
        Site.of_caller(NEEDS_A_VALUE),
        "this line needs a Python number or list, such as to pick a module or to set a shape, but "
        "the value depends on data, on the trip of a loop, or on a dynamic size",
        "keep the value a tensor: index a tensor with it, or compute every choice and mask",
    )


def is_in_the_model(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    file = frame.f_code.co_filename
    return not (file.startswith("<") or (package in _NOT_THE_MODEL and is_library(file)))


def model_frame() -> FrameType:
    """Return the innermost stack frame that belongs neither to torch nor to trtbuild."""
    frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
    return next(filter(is_in_the_model, frames), frames[0])
