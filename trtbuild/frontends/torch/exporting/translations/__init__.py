"""Replaces the torch functions that the ONNX exporters reject or export wrongly.

Each replacement, called a translation, is written in simpler torch functions, so it works with both
exporters and also runs eagerly. A file in this folder registers its translations in a dict called
`TRANSLATIONS`.
"""

from __future__ import annotations

import pkgutil
from importlib import import_module
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

TRANSLATIONS: dict[Any, list[Any]] = {}
"""Maps a torch function to its translations. Each returns None for a call that it cannot handle."""
for _file in pkgutil.iter_modules(__path__):
    _module = import_module(f"{__name__}.{_file.name}")
    for _function, _translation in getattr(_module, "TRANSLATIONS", {}).items():
        TRANSLATIONS.setdefault(_function, []).append(_translation)


class TranslationMode(TorchFunctionMode):
    """Intercepts calls to torch functions that export badly, and runs replacements instead."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.higher_order.cond and not torch.compiler.is_dynamo_compiling():
            args = [_translating(each) if callable(each) else each for each in args]
        elif function in TRANSLATIONS and kwargs.get("out") is None:
            for translation in TRANSLATIONS[function]:
                if (result := translation(*args, **kwargs)) is not None:
                    return result
        return function(*args, **kwargs)


def _translating(branch: Any) -> Any:
    """Wrap a branch of torch.cond so that `TranslationMode` is active inside it.

    torch disables a TorchFunctionMode while the mode handles a call, here `cond` itself.
    """

    def translated(*operands: Any) -> Any:
        with TranslationMode():
            return branch(*operands)

    return translated
