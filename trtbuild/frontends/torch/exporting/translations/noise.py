"""Translates random functions that are called with `generator=None`.

torch picks another overload whenever that keyword is present, and the exporters lack those.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch


def without_generator(function: Any, *args: Any, **options: Any) -> Any:
    if "generator" not in options or options.pop("generator") is not None:
        return None
    return function(*args, **options)


TRANSLATIONS: dict[Any, Any] = {
    function: partial(without_generator, function)
    for name in ("rand", "randn", "randint")
    for function in (getattr(torch, name), getattr(torch, f"{name}_like"))
}
