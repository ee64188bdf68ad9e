"""Our own forms of the torch functions that the exporters refuse or get wrong.

Each is written in simpler torch functions, so that it serves both exporters and runs eagerly.
"""

from __future__ import annotations

import pkgutil
from importlib import import_module
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

TRANSLATIONS: dict[Any, list[Any]] = {}
"""By the function that each stands for. One returns None for a call that it has no form for."""
for _file in pkgutil.iter_modules(__path__):
    _module = import_module(f"{__name__}.{_file.name}")
    for _function, _form in getattr(_module, "TRANSLATIONS", {}).items():
        TRANSLATIONS.setdefault(_function, []).append(_form)


class TranslationMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.higher_order.cond and not torch.compiler.is_dynamo_compiling():
            args = [_translating(each) if callable(each) else each for each in args]
        elif function in TRANSLATIONS and kwargs.get("out") is None:
            for form in TRANSLATIONS[function]:
                if (result := form(*args, **kwargs)) is not None:
                    return result
        return function(*args, **kwargs)


def _translating(branch: Any) -> Any:
    """A mode is off inside the call that it handles, and so in the branches of a cond."""

    def translated(*operands: Any) -> Any:
        with TranslationMode():
            return branch(*operands)

    return translated
