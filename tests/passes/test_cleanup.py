from support.graphs import graph, ops
from support.rewriting import assert_untouched


def test_removes_identities_round_trips_and_repeats(rewriting):
    net = graph("""(float16[n, 4] x) => (float16[n, 4] y) {
        wide = Cast<to=1>(x)
        back = Cast<to=10>(wide)
        same = Identity(back)
        one = Relu(same)
        two = Relu(x)
        y = Add(one, two)
    }""")
    rewriting("cleanup", net)
    assert ops(net) == {"Relu": 1, "Add": 1}


def test_works_inside_a_branch(rewriting):
    net = graph("""(float[n, 4] x, bool flag) => (float[n, 4] y) {
        y = If(flag) <
            then_branch = a () => (float[n, 4] p) { same = Identity(x) p = Relu(same) },
            else_branch = b () => (float[n, 4] q) { q = Neg(x) }>
    }""")
    rewriting("cleanup", net, removes=["Identity"])


def test_keeps_a_cast_that_rounds():
    net = graph("(float[n] x) => (float[n] y) { narrow = Cast<to=10>(x) y = Cast<to=1>(narrow) }")
    assert_untouched("cleanup", net)
