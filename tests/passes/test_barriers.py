import numpy as np
import onnx_graphsurgeon as gs
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph import walk
from trtbuild.graph.ops import Ops
from trtbuild.passes import barriers

ANY_FLOATS = st.floats(width=32)


def through(barrier, values):
    x = gs.Variable("x", np.float32, [f"axis{n}" for n in range(values.ndim)])
    graph = gs.Graph([], [x], opset=18)
    graph.outputs = [barrier(Ops(graph, "barrier"), x)]
    walk.tidy(graph)
    (result,) = Session(graph)({"x": values}).values()
    return result


@given(arrays(np.float32, array_shapes(min_dims=0, min_side=0), elements=ANY_FLOATS))
def test_a_copy_changes_no_value(values):
    np.testing.assert_array_equal(through(barriers.copied, values), values, strict=True)


@given(arrays(np.float32, array_shapes(min_side=0), elements=ANY_FLOATS))
def test_a_delay_changes_no_value_even_if_it_waits_for_nan(values):
    result = through(lambda op, x: barriers.delayed(op, x, x), values)
    np.testing.assert_allclose(result, values, rtol=0, atol=np.finfo(np.float32).tiny, strict=True)
