"""Replaces a torch model's random numbers with fixed ones, so that it can be compared with ONNX.

The checks give the exported graph the same numbers, from `graph/random_ops.py`.
"""

from __future__ import annotations

from typing import Any

import torch

from trtbuild.frontends.torch import private
from trtbuild.graph import random_ops


class FixedRandom(private.TorchDispatchMode):
    """Overwrites the result of each uniform, normal or Bernoulli draw with fixed numbers."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in op.tags and torch.is_tensor(result):
            named = {
                each.name: each.default_value for each in getattr(op, private.SCHEMA).arguments
            }
            named |= dict(zip(named, args, strict=False)) | (kwargs or {})
            name = op.overloadpacket.__name__.removesuffix("_like").rstrip("_")
            if (values := _fixed(name, named, tuple(result.shape))) is not None:
                result.copy_(values)
        return result


def _fixed(op: str, arguments: dict[str, Any], shape: tuple[int, ...]) -> Any:
    uniform, normal = (
        torch.tensor(random_ops.fixed(kind, shape)) for kind in ("uniform", "normal")
    )
    match op:
        case "randn" | "normal":
            return arguments.get("mean", 0) + arguments.get("std", 1) * normal
        case "rand" | "uniform":
            low, high = arguments.get("from", 0), arguments.get("to", 1)
            return low + (high - low) * uniform
        case "randint":
            low, high = arguments.get("low", 0), arguments["high"]
            return (low + (high - low) * uniform).floor()
        case "bernoulli":
            return uniform < arguments.get("p", arguments["self"])
    return None
