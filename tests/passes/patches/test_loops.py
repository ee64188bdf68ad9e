import pytest

from support.graphs import graph, ints, normal
from support.rewriting import assert_untouched

APPENDS = "grown = Concat<axis=1>(s, item)"
UNTIL_FOUR_WIDE = "size = Shape(grown) width = Gather(size, one) again = Less(width, trips)"
GOES_ON = "again = Identity(c)"


def loop(*, limits="trips, go", step=APPENDS, condition=GOES_ON, trips=4):
    text = f"""(float[n, 2] x) => (float[n, ?] y, float[?, n, 1] items) {{
        rows = Size(x)
        y, items = Loop({limits}, x) <body = b (int64 i, bool c, float[n, ?] s)
            => (bool again, float[n, ?] grown, float[n, 1] item) {{
            mean = ReduceMean<axes=[1]>(s)
            place = Gather(table, i)
            item = Add(mean, place)
            {step} {condition} }}>
    }}"""
    weights = {"table": normal(16), "one": 1, "two": 2, "pads": ints(0, 1, 0, 0), "zero": normal()}
    return graph(text, 17, trips=trips, go=True, **weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step": "wider = Pad(s, pads) grown = Add(wider, item)"},
        {"condition": "again = Less(i, two)"},
        {"limits": '"", go', "condition": UNTIL_FOUR_WIDE},
        {"limits": '"", go', "condition": "again = Less(i, two)"},
    ],
)
def test_a_growing_tensor_is_unrolled(rewriting, options):
    rewriting("unroll_loops", loop(**options), removes=["Loop"])


def test_a_loop_of_one_shape_stays():
    assert_untouched("unroll_loops", loop(step="grown = Add(s, item)"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"limits": "rows, go"}, "dynamic size"),
        ({"condition": "top = ReduceMax<keepdims=0>(item) again = Less(top, zero)"}, "on data"),
        ({"trips": 10**6}, "20,000 nodes"),
    ],
)
def test_says_why_a_loop_cannot_be_unrolled(options, reason):
    assert_untouched("unroll_loops", loop(**options), because=reason)
