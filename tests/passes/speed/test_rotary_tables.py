import numpy as np
import pytest

from support.graphs import graph
from support.rewriting import apply, assert_untouched


def rotary(scaled, axis=1):
    return graph(
        f"""(float[s, 4] x) => (float[?, ?] y) {{
            s1 = Shape<end=1>(x)  s = Squeeze(s1)  size = Cast<to=1>(s)
            counted = Range(zero, s, one)  column = Unsqueeze(counted, last)
            places = Cast<to=1>(column)  scaled = {scaled}
            half = Mul(scaled, speeds)  angles = Concat<axis={axis}>(half, half)
            y = Cos(angles)
        }}""",
        zero=np.array(0),
        one=np.array(1),
        last=np.array([1]),
        speeds=np.array([1, 0.01], np.float32),
    )


def test_angles_become_a_table(rewriting):
    rewriting("tabulate_positions", rotary("Add(places, speeds)"), removes=["Cos"])


@pytest.mark.parametrize(
    "change",
    [{"scaled": "Div(places, size)"}, {"scaled": "Add(places, speeds)", "axis": 0}],
    ids=["scaled by the length", "positions twice over"],
)
def test_leaves_angles_that_change_with_the_length(change):
    assert_untouched("tabulate_positions", rotary(**change))


@pytest.mark.parametrize(("most", "reason"), [(10**9, "1,048,576"), (2**20, None)])
def test_a_table_has_a_limit(most, reason):
    net, dims = rotary("Add(places, speeds)"), {"s": [1, 8, most]}
    if reason:
        assert_untouched("tabulate_positions", net, dims=dims, because=reason)
    else:
        assert apply("tabulate_positions", net, dims=dims).changes
