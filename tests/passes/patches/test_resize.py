import numpy as np
import pytest

from support.graphs import graph, ints
from support.rewriting import assert_untouched

DIMS = {"h": [5, 9, 23], "w": [4, 16, 30]}


def resize(attributes, operands):
    text = f"""(float[n, 2, h, w] x) => (float[?, ?, ?, ?] y)
        {{ y = Resize<{attributes}>(x, {operands}) }}"""
    floats = {"scales": [1, 1, 0.6, 1.7], "two": [0.45, 0.3], "roi": [0.2, -0.1, 0.9, 1.3]}
    floats = {name: np.array(values, np.float32) for name, values in floats.items()}
    return graph(text, size=ints(8, 7), **floats)


@pytest.mark.parametrize(
    ("attributes", "operands"),
    [
        ('mode="linear", antialias=1, exclude_outside=1, axes=[2, 3]', '"", "", size'),
        ('mode="cubic", antialias=1, cubic_coeff_a=-0.5, axes=[3, 2]', '"", "", size'),
        ('mode="linear", antialias=1', '"", scales'),
        ('mode="linear", coordinate_transformation_mode="half_pixel_symmetric"', '"", scales'),
        ('mode="linear", keep_aspect_ratio_policy="not_smaller", axes=[2, 3]', '"", "", size'),
        (
            'mode="linear", coordinate_transformation_mode="tf_crop_and_resize", axes=[2, 3],'
            " extrapolation_value=9.0",
            'roi, "", size',
        ),
    ],
)
def test_resizes(rewriting, attributes, operands):
    rewriting("resize", resize(attributes, operands), removes=["Resize"], dims=DIMS)


def test_leaves_what_tensorrt_has():
    assert_untouched("resize", resize('mode="linear", axes=[2, 3]', '"", "", size'), dims=DIMS)
