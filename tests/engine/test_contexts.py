"""How many execution contexts a plan gets on mainline TensorRT.

A context needs a GPU, so these count the requests to a stand-in. test_api.py runs the same rule.
"""

import random
from unittest.mock import MagicMock

import pytest

from trtbuild.engine.runtime import loaded_plan
from trtbuild.engine.runtime.bindings import ProfileShapes


@pytest.fixture
def plan():
    trt = MagicMock(__name__="tensorrt", __version__="10.3.0", IOutputAllocator=object)
    trt.ILogger = object
    del trt.IRuntimeCache
    engine = MagicMock(num_io_tensors=0, num_optimization_profiles=0)
    engine.create_execution_context().infer_shapes.return_value = []
    engine.create_execution_context.reset_mock()
    plan = loaded_plan.LoadedPlan(trt, engine, MagicMock(), graphs=True, scratch=MagicMock())
    plan.interface.profiles = [
        ProfileShapes({"x": (1, 2)}, {"x": (8, 64)}, {"x": (32, 256)}),
        ProfileShapes(*[{"x": (8, 64)}] * 3),
    ]
    return plan


def contexts_made(plan, shapes):
    for shape in shapes:
        plan.at({"x": shape}, 0)
    return plan.engine.create_execution_context.call_count


def test_mixed_shapes_share_their_profiles_context(plan):
    draw = random.Random(0).randint
    assert contexts_made(plan, [(draw(1, 32), draw(2, 256)) for _ in range(2000)]) < 10


def test_many_shapes_that_all_repeat_do_not_take_contexts_from_each_other(plan):
    shapes = [(1, length) for length in range(2, 202)] * 20
    assert contexts_made(plan, shapes) == 1 + loaded_plan.MAX_DEDICATED_CONTEXTS
    assert contexts_made(plan, [(2, 2)] * 50) == 2 + loaded_plan.MAX_DEDICATED_CONTEXTS
    assert plan.at({"x": (2, 2)}, 0).records


def test_a_graph_is_recorded_only_on_a_context_that_keeps_its_shape(plan):
    assert [plan.at({"x": (1, 9)}, 0).records for _ in range(4)] == [False, False, True, True]
    assert plan.at({"x": (8, 64)}, 0).records
    assert contexts_made(plan, [(8, 64)] * 9) == 3
