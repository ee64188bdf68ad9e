"""Hashes a loaded torch model for the cache, from its code, its weights and its behavior."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trtbuild.accuracy.cpu.session import RunFailed
from trtbuild.cache.fingerprint import Fingerprint, parts
from trtbuild.data import Arrays
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import Adapter


def fingerprint(
    adapter: Adapter, run: Callable[[Arrays], Arrays], examples: Sequence[Arrays]
) -> str:
    """Return a hash of the model, and of its torch calls on these examples.

    The calls reveal values that forward() reads from elsewhere, such as an environment variable.
    """
    digest = Fingerprint(adapter, torch.get_default_dtype())
    for inputs in examples:
        with adapter.in_initial_state(), _Recording(digest), suppress(RunFailed):
            digest.add(run(inputs))
    return str(digest)


class _Recording(torch.overrides.TorchFunctionMode):
    """Adds each torch function call that the model makes to a hash, along with its arguments.

    Intermediate tensors are skipped, since the calls that produced them are hashed already.
    """

    def __init__(self, digest: Fingerprint) -> None:
        super().__init__()
        self.digest, self.computed = digest, WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = private.tree_leaves([args, kwargs])
        external = (each for each in given if not (torch.is_tensor(each) and each in self.computed))
        self.digest.add(getattr(function, "__name__", ""), *external)
        result = function(*args, **kwargs or {})
        self.computed.update(dict.fromkeys(filter(torch.is_tensor, private.tree_leaves(result))))
        return result


@parts.register(torch.Tensor)
def _values(tensor: Any) -> Iterable[Any]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return ()
    plain = tensor.detach().cpu()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    content = plain.resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
    return str(tensor.dtype), tuple(tensor.shape), *parts(content)


@parts.register(torch.jit.ScriptModule)
@parts.register(torch.jit.ScriptFunction)
def _script(script: Any) -> Iterable[Any]:
    return [script.save_to_buffer()]
