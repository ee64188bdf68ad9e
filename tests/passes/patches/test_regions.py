"""RoiAlign and DeformConv as gathers and products."""

import numpy as np
import pytest

from support.graphs import graph, ints, normal
from support.rewriting import assert_untouched

BOXES = np.float32([[1, 2, 9.5, 14], [-3, -2, 4, 30], [5, 5, 5.2, 5.1], [0, 0, 23, 19]])


def roi_align(attributes):
    text = f"""(float[2, 3, h, w] x, float[4, 4] shift) => (float[4, 3, 2, 3] y) {{
        boxes = Add(corners, shift)
        y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {attributes}>(
            x, boxes, images)
    }}"""
    return graph(text, corners=BOXES, images=ints(0, 1, 1, 0))


@pytest.mark.parametrize("mode", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(rewriting, mode, samples):
    model = roi_align(f'sampling_ratio = {samples}, coordinate_transformation_mode = "{mode}"')
    rewriting("regions", model, removes=["RoiAlign"], dims={"h": [6, 8, 10], "w": [7, 9, 12]})


def test_roi_align_stays_where_a_plugin_has_it_or_it_takes_a_maximum():
    assert_untouched("regions", roi_align("sampling_ratio = 2"), target="tensorrt-10.3")
    assert_untouched("regions", roi_align('mode = "max"'), because="maximum")


@pytest.mark.parametrize(
    ("attributes", "groups", "offset_groups", "side", "more"),
    [
        ("pads = [1, 1, 1, 1]", 1, 1, 6, ""),
        ("strides = [2, 2], group = 2, offset_group = 2", 2, 2, 2, ", b, mask"),
        ("dilations = [2, 2]", 1, 1, 2, ", b"),
    ],
)
def test_deformable_convolution(rewriting, attributes, groups, offset_groups, side, more):
    taps, sides = 9 * offset_groups, f"{side}, {side}"
    mask = f", float[n, {taps}, {sides}] mask" * ("mask" in more)
    text = f"""(float[n, 4, 6, 6] x, float[n, {2 * taps}, {sides}] offsets{mask})
        => (float[n, 6, {sides}] y) {{ y = DeformConv<{attributes}>(x, w, offsets{more}) }}"""
    model = graph(text, w=normal(6, 4 // groups, 3, 3), b=normal(6))
    rewriting("regions", model, removes=["DeformConv"])
