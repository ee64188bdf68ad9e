"""A custom op with a `symbolic` becomes a plugin node, and its Python is the reference."""

import onnx

from support import modules

KERNELS = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by, bias):
            return torch.from_numpy(x.numpy() * by) + bias, x + 1

        @staticmethod
        def symbolic(g, x, by, bias):
            return g.op("own::Scale", bias, x, by_f=by, outputs=2)

    @torch.library.custom_op("plugged::root", mutates_args=())
    def root(x: torch.Tensor, power: float, mode: str, shifts: list[int]) -> torch.Tensor:
        return torch.from_numpy((1 + abs(x.numpy())) ** power) + sum(shifts)

    root.register_fake(lambda x, *_: torch.empty_like(x))
    torch.onnx.register_custom_op_symbolic(
        "plugged::root", lambda g, x, *_: g.op("own::Root", x).setType(x.type()), 9
    )

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            y, z = Scale.apply(self.first(x), GAIN, self.first.bias)
            return self.last(root(y + z, 0.5, "fast", [1, -1])) + SHIFT
"""


def recipe(project, gain="1.5", shift="x", **keys):
    source = KERNELS.replace("GAIN", gain).replace("SHIFT", shift)
    return modules.recipe(project, source, target="tensorrt", **keys)


def last_weights(project):
    graph = onnx.load(project.folder / "build" / "net.onnx").graph
    assert {attribute.name for node in graph.node for attribute in node.attribute}.isdisjoint(
        ["trtbuild_call"]
    )
    *_, layer = (node for node in graph.node if node.op_type in ("Gemm", "MatMul"))
    return next(each.data_type for each in graph.initializer if each.name == layer.input[1])


def test_the_graph_around_plugins_is_checked_and_lowered(project):
    export = project.result("export", recipe(project, precision="fp16"))["accuracy"][1]
    assert export["status"] == "passed"
    assert "Python op ran in place of Scale, Root" in export["note"]
    assert last_weights(project) == onnx.TensorProto.FLOAT16


def test_layers_after_a_plugin_with_large_results_stay_in_fp32(project):
    project.run("export", recipe(project, gain="1e5", precision="fp16"))
    assert last_weights(project) == onnx.TensorProto.FLOAT


def test_a_wrong_export_after_a_plugin_is_caught(project):
    wrong = recipe(project, shift="(x if torch.jit.is_tracing() else -x)")
    result = project.run("export", wrong, "-q", exits=3)
    assert "the export stage is wrong" in result.stderr
