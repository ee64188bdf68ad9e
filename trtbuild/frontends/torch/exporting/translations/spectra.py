"""Translates complex arithmetic into real and imaginary parts, and translates the inverse STFT."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Parts = tuple[Any, Any]


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (torch.is_tensor(value) and value.is_complex())


def _parts(value: Any) -> Parts:
    if isinstance(value, complex):
        return value.real, value.imag
    return torch.view_as_real(value).unbind(-1) if _is_complex(value) else (value, 0.0)


def _on_parts(formula: Callable[..., Parts]) -> Callable[..., Tensor | None]:
    """Build an exportable replacement for a complex op, from a `formula` in real arithmetic.

    `formula` takes each operand's real and imaginary parts, and returns those of the result.
    """

    def translated(*operands: Any, **options: Any) -> Tensor | None:
        if options or not any(map(_is_complex, operands)):
            return None
        real, imaginary = formula(*(part for each in operands for part in _parts(each)))
        if not torch.is_tensor(imaginary):  # A real tensor was combined with a complex scalar.
            imaginary = torch.full_like(real, imaginary)
        return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))

    return translated


def _on_each_part(function: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """Extend a linear `function` to complex tensors, by applying it to each part separately.

    The real and the imaginary part are ordinary float tensors, which can be exported.
    """

    def translated(input: Any, *args: Any, **options: Any) -> Tensor | None:
        if not _is_complex(input) or "dtype" in options or torch.dtype in map(type, args):
            return None
        parts = [function(part.contiguous(), *args, **options) for part in _parts(input)]
        return torch.view_as_complex(torch.stack(parts, -1))

    return translated


def _quotient(a: Any, b: Any, c: Any, d: Any) -> Parts:
    square = c * c + d * d
    return (a * c + b * d) / square, (b * c - a * d) / square


_FORMULAS: dict[str, Callable[..., Parts]] = {
    "add __add__ __radd__": lambda a, b, c, d: (a + c, b + d),
    "sub __sub__": lambda a, b, c, d: (a - c, b - d),
    "__rsub__": lambda a, b, c, d: (c - a, d - b),
    "mul __mul__ __rmul__": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    "div __truediv__": _quotient,
    "exp": lambda a, b: (a.exp() * b.cos(), a.exp() * b.sin()),
    "conj": lambda a, b: (a, -b),
}


_LINEAR = (
    "__getitem__ expand flatten mean permute repeat reshape sum transpose unsqueeze view".split()
)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor | None:
    """Compute the inverse STFT, with its overlap-add, as one transposed convolution."""
    if return_complex:
        return None
    hop, bins = hop_length or n_fft // 4, n_fft // 2 + 1
    window = torch.ones(win_length or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    window = F.pad(window, (spare // 2, spare - spare // 2))
    spectrum = torch.view_as_real(input).transpose(-1, -2)[..., :bins, :, :].flatten(-3, -2)
    spectrum = spectrum if spectrum.dim() == 3 else spectrum[None]
    # There is one row for each bin's real part, and one for its imaginary part.
    units = np.kron(np.eye(bins), [[1], [1j]])
    basis = np.fft.irfft(units, n_fft, norm="ortho" if normalized else "backward")
    kernel = torch.tensor(basis.astype(np.float32)) * window
    signal = F.conv_transpose1d(spectrum, kernel[:, None], stride=hop)
    ones = torch.ones_like(spectrum[:1, :1])
    envelope = F.conv_transpose1d(ones, window.square()[None, None], stride=hop)
    start = n_fft // 2 if center else 0
    kept = slice(start, (-start or None) if length is None else start + length)
    signal = signal[:, 0, kept] / envelope[:, 0, kept]
    if length is not None:
        signal = F.pad(signal, (0, length - signal.shape[1]))
    return signal if input.dim() == 3 else signal[0]


TRANSLATIONS: dict[Any, Any] = {
    getattr(owner, name): _on_parts(formula)
    for names, formula in _FORMULAS.items()
    for name in names.split()
    for owner in (torch, Tensor)
    if hasattr(owner, name)
} | dict.fromkeys([torch.istft, Tensor.istft], istft)
TRANSLATIONS |= {
    function: _on_each_part(function)
    for name in _LINEAR
    for owner in (torch, Tensor)
    if (function := getattr(owner, name, None))
}
