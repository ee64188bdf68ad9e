"""Finds the line at which a model asks for a GPU, though it is run and traced on the CPU."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtbuild.diagnosis.report import Blocker, report
from trtbuild.errors import ModelError
from trtbuild.frontends.torch.adapter import Adapter
from trtbuild.frontends.torch.explain.calls import Call, caller, module_paths

_CAUSE = "it asks for the device `{}`, and the model is run and traced on the CPU"
_FIX = "take the device from a tensor, as in device=x.device or .to(x.device)"


class _Watching(TorchFunctionMode):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.modules = module_paths(adapter)
        self.found: list[Blocker] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        asked = [kwargs.get("device"), *args[1:2] * (name == "to"), *[name] * (name == "cuda")]
        for device in asked:
            if isinstance(device, str | torch.device) and torch.device(device).type != "cpu":
                origin = Call(name, [], None, caller(), self.modules).origin()
                self.found.append(Blocker(name, _CAUSE.format(device), _FIX, origin))
        return function(*args, **kwargs)


def refuse_named_device(adapter: Adapter, tensors: tuple[Any, ...]) -> None:
    """For a model that has just failed on these inputs."""
    watching = _Watching(adapter)
    with suppress(Exception), adapter.as_it_was_made(), watching:
        adapter.named_outputs(*tensors)
    if watching.found:
        raise ModelError(report("this model cannot be exported", watching.found), key=("model",))
