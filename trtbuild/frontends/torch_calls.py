"""Follows a model's calls into torch, with the module and the line that each comes from."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trtbuild.frontends.torch_adapter import Adapter, module_path
from trtbuild.graph.origins import innermost_line
from trtbuild.records.graph import Origin

_TORCH = Path(torch.__file__).parent
_DISPATCH = {str(_TORCH / "overrides.py"), str(_TORCH / "_tensor.py"), __file__}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: list[Any]
    """Positional and keyword arguments, with lists flattened."""
    result: Any
    caller: FrameType
    modules: dict[int, str]

    @property
    def is_torchs_own(self) -> bool:
        return Path(self.caller.f_code.co_filename).is_relative_to(_TORCH)

    def origin(self) -> Origin:
        """Valid only while the call is being observed."""
        frames = [self.caller]
        while frames[-1].f_back and not isinstance(frames[-1].f_locals.get("self"), Adapter):
            frames.append(frames[-1].f_back)
        owners = (self.modules.get(id(frame.f_locals.get("self"))) for frame in frames)
        return Origin(
            module=next((path for path in owners if path is not None), ""),
            line=innermost_line([(f.f_code.co_filename, str(f.f_lineno)) for f in frames[::-1]]),
        )


@contextmanager
def observing(adapter: Adapter, observe: Callable[[Call], None]) -> Iterator[None]:
    modules = {id(module): module_path(path) for path, module in adapter.named_modules()}

    class Observer(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result, caller = function(*args, **kwargs or {}), sys._getframe(1)
            while caller.f_back and caller.f_code.co_filename in _DISPATCH:
                caller = caller.f_back
            name = getattr(function, "__name__", "")
            observe(Call(name, tree_leaves([args, kwargs]), result, caller, modules))
            return result

    with ExitStack() as stack:
        for context in (torch.no_grad(), adapter.as_it_was_made(), Observer()):
            stack.enter_context(context)
        yield
