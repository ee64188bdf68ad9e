"""Our own forms of the torch functions that the exporters refuse or get wrong.

Each is written in simpler torch functions, so that it serves both exporters and runs eagerly.
"""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from trtbuild.frontends.translations import geometry, pooling, reductions

TRANSLATIONS = pooling.TRANSLATIONS | reductions.TRANSLATIONS | geometry.TRANSLATIONS
"""By the function that each stands for. One returns None where the original exports well."""


class Translating(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in TRANSLATIONS and kwargs.get("out") is None:
            result = TRANSLATIONS[function](*args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)
