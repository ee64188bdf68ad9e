"""Redirects model code that asks for a GPU, as `.cuda()` does, to the CPU, where tracing runs."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class RedirectToCpu(TorchFunctionMode):
    """Replaces each GPU device in a torch call with the CPU, and sets `was_needed` if it did."""

    was_needed = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            self.was_needed = True
            return args[0]
        if function is torch.Tensor.to:
            args = [self._moved(each) for each in args]
        kwargs = {k: self._moved(v) if k == "device" else v for k, v in (kwargs or {}).items()}
        return function(*args, **kwargs)

    def _moved(self, device: Any) -> Any:
        if isinstance(device, str | torch.device) and str(device).startswith(("cuda", "mps")):
            self.was_needed = True
            return "cpu"
        return device
