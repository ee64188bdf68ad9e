import numpy as np
import pytest

from support.graphs import graph, in_a_branch, normal
from support.rewriting import assert_untouched

SELECT = """lead = Gather<axis=2>(x, first) mask = Greater(lead, zero)
    found = NonZero(mask) places = Transpose(found)"""
CONSTANTS = {"first": np.int64(0), "zero": np.float32(0), "w": normal(4, 4), "list": normal(25, 4)}


def masked(nodes):
    return graph(f"(float[n, m, 4] x) => (float[n, m, 4] r) {{ {SELECT} {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize("step", ["Log(rows)", "Softmax<axis=-1>(rows)", "MatMul(rows, w)"])
def test_assigns_a_function_of_the_selected_rows(rewriting, step):
    net = masked(
        f"all = GatherND(x, places) rows = Abs(all) new = {step} r = ScatterND(x, places, new)"
    )
    rewriting("masking", net, removes=["NonZero", "ScatterND"])


def test_assigns_values_from_a_list(rewriting):
    net = masked("""axis = Constant<value_ints=[0]>()
        shape = Shape(places) count = Gather(shape, first) end = Unsqueeze(count, axis)
        cut = Slice(list, axis, end, axis) r = ScatterND(x, places, cut)""")
    rewriting("masking", net, removes=["NonZero"])


@pytest.mark.parametrize("threshold", [0, 99])
def test_assigns_one_row_to_all_or_none(rewriting, threshold):
    nodes = """shape = Shape<end=1>(places) size = Concat<axis=0>(shape, width)
        rows = Expand(row, size) r = ScatterND(x, places, rows)"""
    constants = {"zero": np.float32(threshold), "row": normal(4), "width": np.int64([4])}
    text = f"(float[n, m, 4] x) => (float[n, m, 4] r) {{ {SELECT} {nodes} }}"
    rewriting("masking", graph(text, **CONSTANTS | constants), removes=["NonZero"])


COUNT = """flat = Constant<value_ints=[-1]>() line = Reshape(mask, flat) ones = Cast<to=7>(line)
    count = ReduceSum(ones) four = Constant<value_ints=[4]>() size = Concat<axis=0>(count, four)"""


def test_copies_rows_that_are_spread_to_the_masks_sum(rewriting):
    net = masked(f"""{COUNT} other = Neg(x) rows = GatherND(other, places)
        new = Expand(rows, size) r = ScatterND(x, places, new)""")
    rewriting("masking", net, removes=["NonZero", "ScatterND"])


def test_one_row_that_is_spread_stays_so():
    net = masked(f"""{COUNT} rows = GatherND(x, places) mean = ReduceMean(rows)
        new = Expand(mean, size) r = ScatterND(x, places, new)""")
    assert_untouched("masking", net, because="mixes the rows")


def test_works_inside_a_branch(rewriting):
    nodes = f"{SELECT} rows = GatherND(x, places) new = Neg(rows) r = ScatterND(x, places, new)"
    net = graph(in_a_branch("float[n, m, 4] x", "float[n, m, 4]", nodes), **CONSTANTS)
    rewriting("masking", net, removes=["NonZero"])


@pytest.mark.parametrize(
    "nodes",
    [
        "new = Softmax<axis=0>(rows)",
        "mean = ReduceMean(rows) new = Sub(rows, mean)",
        "count = Shape<end=1>(rows) n = Cast<to=1>(count) new = Div(rows, n)",
    ],
)
def test_declines_where_rows_meet(nodes):
    net = masked(f"rows = GatherND(x, places) {nodes} r = ScatterND(x, places, new)")
    assert_untouched("masking", net, because="mixes the rows")


def test_declines_where_the_selection_is_an_output():
    text = f"(float[n, m, 4] x) => (float[?, 4] y) {{ {SELECT} y = GatherND(x, places) }}"
    assert_untouched("masking", graph(text, **CONSTANTS), because="one row for each position")
