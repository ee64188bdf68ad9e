import pytest

from support.graphs import graph
from support.rewriting import apply, assert_untouched
from trtbuild.errors import RecipeError

TEXT = "(int64[n] a, int64[n] b) => (int64[n] y) { y = Add(a, b) }"


def interface(net):
    return {tensor.name: str(tensor.dtype) for tensor in (*net.inputs, *net.outputs)}


def test_a_name_outranks_a_dtype(rewriting):
    net = graph(TEXT)
    rewriting("bindings", net, bindings={"int64": "int32", "b": "int64"})
    assert interface(net) == {"a": "int32", "b": "int64", "y": "int32"}


def test_a_dtype_that_the_target_lacks_becomes_the_nearest():
    net = graph("(double[n] x, int16[n] k) => (double[n] y) { y = Neg(x) }")
    apply("bindings", net)
    assert interface(net) == {"x": "float32", "k": "int32", "y": "float32"}


def test_int64_stays_where_the_target_has_it():
    assert_untouched("bindings", graph(TEXT))


@pytest.mark.parametrize(
    ("bindings", "message"),
    [({"aa": "int32"}, "did you mean `a`"), ({"a": "int64"}, "no int64 bindings")],
)
def test_refuses(bindings, message):
    with pytest.raises(RecipeError, match=message):
        apply("bindings", graph(TEXT), bindings=bindings, target="tensorrt-8.6")
