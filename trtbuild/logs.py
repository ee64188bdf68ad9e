"""Hides the log output of other libraries, unless the user passes `-v`."""

from __future__ import annotations

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path


def is_verbose() -> bool:
    return logging.getLogger("trtbuild").isEnabledFor(logging.INFO)


@contextmanager
def python_silenced() -> Iterator[None]:
    """Hide Python's warnings, logging and printed output inside the block."""
    with ExitStack() as stack:
        if not is_verbose():
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield


@contextmanager
def native_code_silenced() -> Iterator[None]:
    """Hide what C and C++ libraries write to the standard error descriptor inside the block."""
    with ExitStack() as stack:
        if not is_verbose():
            stack.callback(os.close, original := os.dup(2))
            stack.callback(os.dup2, original, 2)
            os.dup2(stack.enter_context(Path(os.devnull).open("wb")).fileno(), 2)
        yield
