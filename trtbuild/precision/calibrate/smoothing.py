"""Evens out the channels of an int8 activation by rescaling the weights, as SmoothQuant does.

A tensor has one scale, so its largest channel sets the step size of all the others. Dividing
channel j by s[j], and multiplying the weights that read it by s[j], leaves the result unchanged.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.data import Array, Arrays
from trtbuild.graph import walk
from trtbuild.precision.calibrate.probes import Channels
from trtbuild.precision.calibrate.regions import regions_of
from trtbuild.precision.layers import Layer

# Each pair (a, b) gives the factors max|activation| ** a / max|weight| ** b for each channel.
_EXPONENTS = ((0, 0), (0.5, 0.5), (0.7, 0.3), (0.85, 0.15), (0.5, 0), (0.75, 0), (1, 0))
# A channel's magnitude is at least this fraction of the mean, in case the samples missed its peak.
_FLOOR = 0.1
_FEW_VALUES = 64  # With this few values per channel, no channel is assumed to be below the median.
_WORTH_A_MUL = 1.5


def choose(graph: gs.Graph, layers: list[Layer], channels: Mapping[str, Channels]) -> Arrays:
    """Return the per-channel SmoothQuant factors that minimize quantization noise, by tensor name.

    Tensors that would not benefit are left out.
    """
    chosen, names = {}, {layer.node.name for layer in layers}
    for name, region in regions_of(graph, layers).items():
        readers = [
            _QuantizationNoise(layer, channels[layer.data.name])
            for layer in region.readers
            if layer.node.name in names
        ]
        activation = _relative_magnitudes([reader.largest for reader in readers])
        weight = _relative_magnitudes([reader.peaks.max(axis=1).ravel() for reader in readers])
        options = [(activation**a / weight**b).astype(np.float32) for a, b in _EXPONENTS]
        noise = np.array([sum(reader.with_factors(each) for reader in readers) for each in options])
        if noise.min() * (1 if region.writers else _WORTH_A_MUL) < noise[0]:
            chosen[name] = options[noise.argmin()]
    return chosen


def apply(graph: gs.Graph, layers: list[Layer], factors: Arrays) -> None:
    for name, region in regions_of(graph, layers).items():
        if name in factors:
            region.divide(graph, factors[name].astype(np.float32))
    walk.tidy(graph)


class _QuantizationNoise:
    """Estimates the noise that quantization adds to one layer's output."""

    def __init__(self, layer: Layer, channels: Channels) -> None:
        self.layer, self.channels = layer, channels
        weight = layer.grouped(layer.weight)
        likely = np.maximum(channels.largest, np.abs(channels.mean) + 4 * channels.variance**0.5)
        floor = min(1, (_FEW_VALUES / max(channels.count, 1)) ** 0.5)
        self.largest = np.maximum(likely, floor * np.median(likely))
        self.taps = weight.shape[3]
        self.peaks = np.abs(weight).max(axis=3, keepdims=True)
        self.gains = np.einsum("goit,goit->gi", weight, weight).ravel()

    def with_factors(self, factors: Array) -> float:
        """Return the noise under these smoothing factors, relative to the output's variance."""
        layer, channels = self.layer, self.channels
        from_data = (self.largest / factors).max() ** 2 * (self.gains @ factors**2)
        steps = (self.peaks * layer.by_input(factors)).max(axis=2, keepdims=True)
        spread = layer.by_input(channels.variance / factors**2).sum(axis=2, keepdims=True)
        from_weight = (steps**2 * spread).sum() * self.taps
        return float((from_data + from_weight) / (self.gains @ channels.variance or 1))


def _relative_magnitudes(magnitudes: list[Array]) -> Array:
    """Return each channel's magnitude relative to the mean, taking the maximum over tensors."""
    relative = np.max([each / (each.mean() or 1) for each in magnitudes], axis=0)
    return np.maximum(relative / (relative.mean() or 1), _FLOOR)
