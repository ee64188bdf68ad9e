"""Rounds weights so as to minimize the error of each layer's output, as GPTQ does.

The weights of one input feature are rounded at a time. Features are correlated, so the weights that
are not yet rounded can compensate for much of the error.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.lib.stride_tricks import sliding_window_view

from trtbuild import progress
from trtbuild.accuracy.cpu.emulation import session_for_tensors
from trtbuild.data import Array, Arrays
from trtbuild.precision import formats
from trtbuild.precision.layers import Layer
from trtbuild.recipe.precision import Precision

_MAX_GROUP_WIDTH = 1536  # Covariances span at most this many features, to bound the memory.
_WINDOWS_PER_IMAGE = 256
_ROWS_AT_ONCE = 512
_DAMPING = 0.02
_BLOCK = 64


def compensated(
    graph: gs.Graph, layers: Sequence[Layer], samples: Iterable[Arrays], precision: Precision
) -> Arrays:
    """Quantize the layers' weights with GPTQ-style rounding, and return them by node name.

    The results are integers, to be multiplied by the scales from `Layer.scales`.
    """
    moments = {_input_key(layer): _Moments(layer) for layer in layers}
    session, rng = (
        session_for_tensors(graph, (layer.data.name for layer in layers)),
        np.random.default_rng(0),
    )
    for number, sample in enumerate(samples):
        progress.step("measuring how inputs correlate", number)
        tensors = session(sample)
        for each in moments.values():
            each.add(_rows(each.layer, tensors[each.layer.data.name], rng))
    del session
    return {
        layer.node.name: _rounded(layer, moments[_input_key(layer)], precision)
        for layer in progress.track("rounding the weights", layers)
    }


def suits(layer: Layer, precision: Precision) -> bool:
    """Return whether GPTQ-style rounding helps: always in int4, and for ungrouped convs in int8."""
    if precision == Precision.INT4:
        return True
    is_plain = layer.node.op == "Conv" and layer.node.attrs.get("group", 1) == 1
    return precision == Precision.INT8 and is_plain


@dataclass
class _Moments:
    """Accumulates the mean and covariance of one layer's input features."""

    layer: Layer
    count: int = 0
    total: Array = field(default_factory=lambda: np.zeros(()))
    gram_matrices: list[Array] = field(default_factory=list)
    waiting: list[Array] = field(default_factory=list)

    def add(self, rows: Array) -> None:
        self.waiting.append(np.nan_to_num(rows, posinf=0, neginf=0))
        if sum(map(len, self.waiting)) >= _ROWS_AT_ONCE:
            self._flush()

    def covariances(self) -> list[Array]:
        """Return a covariance matrix for each group of features.

        The mean is subtracted only for a convolution, whose bias absorbs the mean error.
        """
        self._flush()
        means = np.array_split(self.total / max(self.count, 1), len(self.gram_matrices))
        if not self.layer.is_convolution:
            means = [np.zeros_like(mean) for mean in means]
        measured = (
            each / max(self.count, 1) - np.outer(mean, mean)
            for each, mean in zip(self.gram_matrices, means, strict=True)
        )
        return [_shrunk(each, self.count) for each in measured]

    def _flush(self) -> None:
        if self.waiting:
            rows, self.waiting = np.concatenate(self.waiting), []
            runs = np.array_split(rows, math.ceil(rows.shape[1] / _MAX_GROUP_WIDTH), axis=1)
            self.gram_matrices = self.gram_matrices or [
                np.zeros((r.shape[1],) * 2, np.float32) for r in runs
            ]
            for gram, run in zip(self.gram_matrices, runs, strict=True):
                gram += run.T @ run
            self.count, self.total = self.count + len(rows), self.total + rows.sum(0, float)


def _shrunk(covariance: Array, rows: int) -> Array:
    """Shrink a covariance toward its diagonal, since few samples show spurious correlations.

    The amount is that of the oracle approximating shrinkage (OAS) estimator.
    """
    variances = covariance.diagonal().copy()
    inverse = np.divide(1, variances, out=np.zeros(len(variances)), where=variances > 1e-20)
    squares = inverse @ np.square(covariance, dtype=float) @ inverse
    size = np.count_nonzero(inverse)
    fraction = min(1, (squares + size**2) / ((rows + 1) * max(squares - size, 1e-9)))
    return covariance * (1 - fraction) + np.diag(variances * fraction)


def _input_key(layer: Layer) -> tuple[object, ...]:
    """Return a key that is equal for layers that read the same rows, and can share statistics."""
    return layer.data.name, layer.weight.shape[2:], tuple(layer.node.attrs.get("dilations", ()))


def _rows(layer: Layer, data: Array, rng: np.random.Generator) -> Array:
    """Return a layer's input as rows of features. For a convolution, these are random patches."""
    if not layer.is_convolution:
        return data.reshape(-1, layer.channels)
    kernel, count = layer.weight.shape[2:], min(math.prod(data.shape[2:]), _WINDOWS_PER_IMAGE)
    steps = layer.node.attrs.get("dilations", [1] * len(kernel))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, steps, strict=True)]
    padded = np.pad(data, [(0, 0), (0, 0), *((span // 2, (span - 1) // 2) for span in spans)])
    windows: Any = sliding_window_view(padded, spans, tuple(range(2, data.ndim)))
    windows = windows[(..., *(slice(None, None, step) for step in steps))]
    windows = np.moveaxis(windows, 1, len(kernel) + 1)
    places = rng.choice(math.prod(data.shape[2:]), count, replace=False)
    chosen = windows[(slice(None), *np.unravel_index(places, data.shape[2:]))]
    return chosen.reshape(-1, layer.weight[0].size)


def _rounded(layer: Layer, moments: _Moments, precision: Precision) -> Array:
    weight, scales = layer.by_input_and_output(layer.weight), layer.scales(precision)
    scales = scales.repeat(len(weight) // len(scales), axis=0)
    covariances = moments.covariances()
    weights, steps = (np.array_split(each, len(covariances)) for each in (weight, scales))
    codes = [
        _round_sequentially(*run, precision)
        for run in zip(weights, steps, covariances, strict=True)
    ]
    return layer.like_the_weight(np.concatenate(codes))


def _round_sequentially(
    weight: Array, scales: Array, covariance: Array, precision: Precision
) -> Array:
    """Quantize the weights of one input feature at a time, as GPTQ does, highest variance first.

    The weights that are not yet quantized are adjusted to cancel the rounding error so far.
    """
    order = np.argsort(-covariance.diagonal(), kind="stable")
    damping = _DAMPING * max(float(covariance.diagonal().mean()), 0) or 1.0
    damped = covariance[np.ix_(order, order)].astype(float) + damping * np.eye(len(order))
    try:  # Factor as `R R^T` with an upper triangular R, which avoids an inverse.
        factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    except np.linalg.LinAlgError:  # A constant input has a singular covariance.
        factor = np.eye(len(order))
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    weight, scales = weight[order], scales[order]
    errors, codes = np.zeros_like(weight), np.zeros(weight.shape, np.int8)
    lowest, highest = formats.code_range(precision)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = weight[block] + feedback[block, :start] @ errors[:start]
        for row, target in enumerate(targets, start):
            target = target + feedback[row, start:row] @ errors[start:row]
            codes[row] = rounded = np.rint(target / scales[row]).clip(lowest, highest)
            errors[row] = weight[row] - rounded * scales[row]
    return codes[np.argsort(order)]
