"""Scales down the activations of a convolutional network that would overflow fp16.

Between two convolutions, ReLUs, pools and residual sums pass a positive factor through unchanged.
So the first convolution can divide by a power of two and the next one multiply by it. That is
exact, adds no work, and lets both stay in fp16.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph import walk
from trtbuild.precision.calibrate.ranges import Ranges
from trtbuild.precision.calibrate.regions import regions_of
from trtbuild.precision.layers import layers_of
from trtbuild.precision.rewrite.policy import LARGEST

_LARGEST_FACTOR = 64
"""A larger factor would push ordinary weights toward fp16's subnormal range."""


def avoid_overflow(graph: gs.Graph, ranges: Ranges) -> Ranges:
    """Scale down, in place, the tensors that overflow if an input with no `range` is large.

    Return the new ranges. If rescaling cannot remove an overflow, its nodes later stay in fp32.
    """
    if max(ranges.guessed.values(), default=0) <= LARGEST:
        return ranges
    largest, guessed = dict(ranges.largest), dict(ranges.guessed)
    convolutions = [layer for layer in layers_of(graph) if layer.is_convolution]
    for region in regions_of(graph, convolutions).values():
        peak = max(guessed.get(name, 0) for name in region.tensors)
        if not LARGEST < peak <= LARGEST * _LARGEST_FACTOR / 2:
            continue
        # The spare factor of two is for a convolution's partial sums, which are in fp16 too.
        factor = 2.0 ** math.ceil(math.log2(2 * peak / LARGEST))
        region.divide(graph, np.full(len(region.writers[0].weight), factor, np.float32))
        for table in (largest, guessed):
            table |= {name: table[name] / factor for name in region.tensors & table.keys()}
    walk.tidy(graph)
    return replace(ranges, largest=largest, guessed=guessed)
