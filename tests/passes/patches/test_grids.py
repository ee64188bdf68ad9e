import pytest

from support.graphs import graph
from support.rewriting import assert_untouched


@pytest.mark.parametrize(("sizes", "rank", "align"), [("h, w", 2, 0), ("h, 3, w", 3, 1)])
def test_affine_grid(rewriting, sizes, rank, align):
    text = f"""(float[n, 1, {sizes}] x, float[n, {rank}, {rank + 1}] theta)
        => (float[n, {sizes}, {rank}] y) {{
        size = Shape(x)
        y = AffineGrid<align_corners={align}>(theta, size)
    }}"""
    rewriting("grids", graph(text), removes=["AffineGrid"])


def volume(attributes):
    return graph(f"""(float[n, 2, d, 4, 3] x, float[n, 3, m, 2, 3] grid) => (float[n, 2, 3, m, 2] y)
        {{ y = GridSample<{attributes}>(x, grid) }}""")


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="linear"',
        'mode="nearest", padding_mode="border"',
        'padding_mode="reflection"',
        'padding_mode="reflection", align_corners=1',
    ],
)
def test_samples_a_volume_where_the_target_cannot(rewriting, attributes):
    rewriting("grids", volume(attributes), removes=["GridSample"], target="tensorrt-10.3")


def test_leaves_a_volume_to_a_target_that_has_it():
    assert_untouched("grids", volume('mode="linear"'))
