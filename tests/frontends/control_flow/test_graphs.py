"""The graphs have the forms that TensorRT's parser reads rightly, and do no needless work."""

import onnx_graphsurgeon as gs
import pytest

from support import flows
from trtbuild.graph import walk
from trtbuild.graph.io import files


def exported(project, body, **keys):
    manifest = project.result("export", flows.recipe(project, body, **keys))
    return manifest, files.load(project.folder / "build" / "net.onnx")


def only(graph, op):
    (node,) = (each for each in walk.nodes(graph) if each.op == op)
    return node


def ops(graph):
    return {node.op for node in walk.nodes(graph)}


@pytest.mark.parametrize("name", ["scan", "while_with_counters", "break_continue_and_else"])
def test_a_loop_has_one_limit_and_reads_no_input_that_mainline_leaves_undefined(project, name):
    """Its parser defines the trip number only with a count, and never updates the condition."""
    loop = only(exported(project, flows.CONVERTED[name][1], target="tensorrt")[1], "Loop")
    count, condition = (walk.optional(loop, index) for index in (0, 1))
    trip, goes_on = loop.attrs["body"].inputs[:2]
    assert (count is None) != (condition is None)
    assert not goes_on.outputs
    assert count is not None or (not trip.outputs and len(loop.outputs) == len(loop.inputs) - 2)


def test_rows_that_are_written_one_a_trip_are_not_carried(project):
    loop = only(exported(project, flows.CONVERTED["writes_by_index"][1])[1], "Loop")
    assert [len(each.shape) for each in loop.attrs["body"].inputs[2:]] == [2]


def test_what_is_the_same_on_each_trip_is_computed_before_the_loop(project):
    body = """
        total = 0
        for t in range(x.shape[1]):
            unused = x[:, t].cos()
            total = total + x[:, t] * self.one(x).mean()
        return total"""
    graph = exported(project, body)[1]
    assert "MatMul" in ops(graph)
    assert not ops(only(graph, "Loop").attrs["body"]) & {"MatMul", "Cos"}


def test_noise_is_drawn_on_each_trip(project):
    body = "return torch.stack([row + torch.randn(4) for row in x])"
    loop = only(exported(project, body)[1], "Loop")
    assert any(op.startswith("Random") for op in ops(loop.attrs["body"]))


def test_an_early_exit_skips_the_later_layers(project):
    graph = exported(project, flows.CONVERTED["early_exits"][1], target="tensorrt")[1]
    assert sum(node.op == "MatMul" for node in graph.nodes) == 2


def test_the_layers_of_a_branch_are_lowered_with_the_rest(project):
    body = flows.CONVERTED["if_with_layers"][1]
    manifest, graph = exported(project, body, target="tensorrt", precision="fp16")
    assert "If" not in ops(graph)
    assert [
        each["name"]
        for each in manifest["passes"]
        if "branches opened to lowering" in each["changes"]
    ] == ["selects"]
    weights = [t for t in walk.tensors(graph) if isinstance(t, gs.Constant) and t.values.ndim == 2]
    assert [str(each.dtype) for each in weights] == ["float16"] * 2


def test_the_summary_counts_each_trip_of_a_loop_as_fp32_work(project):
    body = "return torch.stack([self.one(frame) for frame in self.two(x).unbind(1)])"
    manifest, _ = exported(project, body, precision="fp16")
    assert 0.4 < manifest["precision"]["compute_share"]["fp32"] < 0.6
