import numpy as np
import pytest

from support.graphs import graph
from support.rewriting import assert_untouched


def indexed(start=0, order="row_index, column_index", column_axes=(0, 1, 2)):
    """mask[arange(n)[:, None, None, None], arange(start, s)[None, None, None, :]]"""
    return graph(
        f"""(float[n, s] mask) => (float[?, ?, ?, ?] y) {{
            n1 = Shape<end=1>(mask)  n = Squeeze(n1)  s1 = Shape<start=1>(mask)  s = Squeeze(s1)
            rows = Range(zero, n, one)  columns = Range(start, s, one)
            down = Unsqueeze(rows, row_axes)  across = Unsqueeze(columns, column_axes)
            both = Max(down, across)  shape = Shape(both)
            all_rows = Expand(down, shape)  all_columns = Expand(across, shape)
            row_index = Unsqueeze(all_rows, last)  column_index = Unsqueeze(all_columns, last)
            index = Concat<axis=-1>({order})
            y = GatherND(mask, index)
        }}""",
        zero=np.array(0),
        one=np.array(1),
        start=np.array(start),
        last=np.array([-1]),
        row_axes=np.array([1, 2, 3]),
        column_axes=np.array(column_axes),
    )


def test_a_padding_mask_is_sliced(rewriting):
    rewriting("slice_masks", indexed(), removes=["GatherND"])


@pytest.mark.parametrize(
    "change",
    [{"start": 1}, {"order": "column_index, row_index"}, {"column_axes": (1, 2, 3)}],
    ids=["offset", "transposed", "diagonal"],
)
def test_leaves_other_indices(change):
    assert_untouched("slice_masks", indexed(**change))
