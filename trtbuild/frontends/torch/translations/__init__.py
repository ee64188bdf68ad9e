"""Our own forms of the torch functions that the exporters refuse or get wrong.

Each is written in simpler torch functions, so that it serves both exporters and runs eagerly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtbuild.frontends.torch.translations import (
    attention,
    bags,
    elementwise,
    geometry,
    indexing,
    ordering,
    pooling,
    reductions,
    spectra,
    statistics,
)

_FAMILIES = (
    attention,
    bags,
    elementwise,
    geometry,
    indexing,
    ordering,
    pooling,
    reductions,
    spectra,
    statistics,
)
TRANSLATIONS = {key: form for family in _FAMILIES for key, form in family.TRANSLATIONS.items()}
"""By the function that each stands for. One returns None where the original exports well."""


class Translating(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.higher_order.cond and not torch.compiler.is_dynamo_compiling():
            args = [_translating(each) if callable(each) else each for each in args]
        elif function in TRANSLATIONS and kwargs.get("out") is None:
            result = TRANSLATIONS[function](*args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)


def _translating(branch: Any) -> Any:
    """A mode is off inside the call that it handles, and so in the branches of a cond."""

    def translated(*operands: Any) -> Any:
        with Translating():
            return branch(*operands)

    return translated
