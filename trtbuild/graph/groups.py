"""Rewrites the weight of a grouped convolution for fewer, wider groups."""

from __future__ import annotations

import numpy as np

from trtbuild.data import Array


def merged_groups(weight: Array, groups: int, count: int) -> Array:
    """Return the weight with each `count` neighbouring groups as one, and zeros between them."""
    filters, width, *kernel = weight.shape
    merged = np.zeros((filters, count, width, *kernel), weight.dtype)
    merged[np.arange(filters), np.arange(filters) * groups // filters % count] = weight
    return merged.reshape(filters, -1, *kernel)
