import numpy as np
import pytest

from support.graphs import loaded, normal
from support.precisions import residual_block
from trtbuild.accuracy.cpu.emulation import emulated_plan
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.metrics import relative_error
from trtbuild.graph.io import skeleton
from trtbuild.precision.rewrite import casts
from trtbuild.precision.search.switches import SwitchedSession

NODES = ("stem", "one", "two", "join", "head")


def lowered(graph, names=NODES):
    casts.lower(graph := skeleton.copy(graph), dict.fromkeys(names, "float16"))
    return emulated_plan(graph)


@pytest.mark.parametrize("names", [["one"], ["two", "join"], ["stem", "head"]])
def test_a_switch_gives_the_error_of_lowering_its_node(names):
    graph = loaded(residual_block())
    session, inputs = SwitchedSession(graph, NODES, lowered), {"x": normal(4, 3, 8, 8)}
    exact, wanted = (Session(each)(inputs)["y"] for each in (graph, lowered(graph, names)))
    np.testing.assert_allclose(session.lowering([])(inputs)["y"], exact, atol=1e-5)
    found = session.lowering(names)(inputs)["y"]
    assert relative_error(found, wanted) < relative_error(exact, wanted) / 4
