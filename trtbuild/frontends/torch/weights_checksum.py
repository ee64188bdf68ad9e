"""Checksums a module's weights, to tell later whether a live module is the one that was built."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch

_KEY = "weights_checksums"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CHUNK = 1 << 20  # Converting this many elements at a time needs no copy of a large tensor.


def as_metadata(module: Any) -> dict[str, str]:
    """Return the checksums for a build's metadata: of the weights in fp32, fp16 and bf16.

    A program often loads in 16 bits the checkpoint that a recipe loads in fp32.
    """
    return {_KEY: " ".join(_checksums(weights_of(module), _DTYPES))}


def in_metadata(metadata: Mapping[str, str]) -> list[str]:
    """Return the checksums that `as_metadata` stored, or [] if the build has none."""
    return metadata.get(_KEY, "").split()


def of(module: Any) -> str:
    """Return the checksum of a module's weights, rounded to the narrowest dtype among them."""
    return of_tensors(weights_of(module))


def of_tensors(tensors: Sequence[Any]) -> str:
    used = {tensor.dtype for tensor in tensors}
    return _checksums(tensors, [next((d for d in _DTYPES[::-1] if d in used), torch.float32)])[0]


def weights_of(module: Any) -> list[Any]:
    """Return a module's parameters and buffers that hold values, ordered by name."""
    named = chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    tensors = (tensor for _, tensor in sorted(named, key=lambda each: each[0]))
    return [each for each in tensors if not (torch.nn.parameter.is_lazy(each) or each.is_meta)]


def _checksums(tensors: Iterable[Any], dtypes: Iterable[Any]) -> list[str]:
    sums = dict.fromkeys(dtypes, 0)
    for chunk in chain.from_iterable(map(_chunks, tensors)):
        for dtype in sums:
            values = chunk.to(dtype) if chunk.is_floating_point() else chunk
            content = values.cpu().contiguous().view(torch.uint8).numpy()
            sums[dtype] = zlib.crc32(content, sums[dtype])
    return [f"{str(dtype).removeprefix('torch.')}:{value:08x}" for dtype, value in sums.items()]


def _chunks(tensor: Any) -> Iterator[Any]:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if plain.numel():
        yield from plain.resolve_conj().contiguous().view(-1).split(_CHUNK)
