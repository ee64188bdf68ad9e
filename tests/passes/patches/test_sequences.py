import numpy as np
import pytest

from support.graphs import graph, ops
from support.rewriting import assert_untouched

CONSTANTS = {"one": np.int64(1), "two": np.int64(2), "last": np.int64(-1), "yes": np.array(True)}
PROGRAMS = {
    "edited": """a = SequenceConstruct(x, x) m = Neg(x) b = SequenceInsert(a, m, one)
        c = SequenceErase(b) y = ConcatFromSequence<axis=1>(c)""",
    "chunks of a dynamic axis": "s = SplitToSequence(x, two) y = SequenceAt(s, last)",
    "dynamic sizes": """n = Shape<end=1>(x) rest = Sub(n, one) head = Sub(n, rest)
        sizes = Concat<axis=0>(head, rest) s = SplitToSequence(x, sizes) y = SequenceAt(s, one)""",
    "unbound": """s = SplitToSequence<axis=0, keepdims=0>(x)
        y = ConcatFromSequence<axis=-1, new_axis=1>(s)""",
    "static chunks": "s = SplitToSequence<axis=1>(x, two) y = ConcatFromSequence<axis=0>(s)",
    "mapped": """s = SplitToSequence<axis=1>(x, two)
        t = SequenceMap(s) <body = f (float[?, 2] v) => (float[?, 2] w) { w = Relu(v) }>
        y = ConcatFromSequence<axis=0>(t)""",
    "optional": "o = Optional(x) v = OptionalGetElement(o) y = Relu(v)",
}
FILLED_BY_A_LOOP = """(float[n, 4] x) => (float[?, ?] y) {
    rows = SplitToSequence<axis=0, keepdims=0>(x, one)
    count = SequenceLength(rows)
    none = SequenceEmpty()
    all = Loop(count, yes, none) <body = step (int64 i, bool go, seq(float[4]) old)
                                              => (bool on, seq(float[4]) new) {
        on = Identity(go)
        row = SequenceAt(rows, i)
        soft = Tanh(row)
        new = SequenceInsert(old, soft)
    }>
    y = ConcatFromSequence<axis=1, new_axis=1>(all)
}"""


@pytest.mark.parametrize("name", PROGRAMS)
def test_leaves_only_tensors(rewriting, name):
    net = graph(f"(float[n, 4] x) => (float[?, ?] y) {{ {PROGRAMS[name]} }}", **CONSTANTS)
    rewriting("sequences", net)
    assert not [op for op in ops(net) if "Sequence" in op or "Optional" in op]


def test_a_list_that_a_loop_fills_becomes_its_scan_output(rewriting):
    net = graph(FILLED_BY_A_LOOP, **CONSTANTS)
    rewriting("sequences", net, removes=["SequenceInsert", "SplitToSequence"])


def test_declines_to_join_chunks_of_a_dynamic_axis():
    text = """(float[n, 4] x) => (float[?, ?] y) {
        s = SplitToSequence(x, two) t = SequenceErase(s) y = ConcatFromSequence<axis=0>(t) }"""
    assert_untouched("sequences", graph(text, **CONSTANTS), because="decided at run time")
