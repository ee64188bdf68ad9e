import numpy as np
import pytest

from support import graphs
from support.graphs import graph, normal, ops
from support.project import statuses
from support.rewriting import apply, assert_untouched

RACING = {
    "projection shortcut": "a = Conv(x, u) b = Conv(x, v) y = Add(a, b)",
    "one layer": "a = Conv(x, u) r = Relu(a) b = Conv(r, v) y = Add(r, b)",
    "frozen batch norm": "a = Conv(x, u) b = Conv(x, v) m = Mul(b, s) n = Add(m, s) y = Add(n, a)",
    "activated": "a = Conv(x, u) r = Relu(a) b = Conv(r, v) t = Relu(b) y = Sub(r, t)",
    "SiLU on both": "a = Conv(x, u) b = Conv(x, v) g = Sigmoid(a) h = Sigmoid(b) m = Mul(a, g) "
    "n = Mul(b, h) y = Add(m, n)",
    "after a pool": "a = MaxPool<kernel_shape=[1, 1]>(x) b = Conv(a, v) y = Add(b, a)",
}
SAFE = {
    "identity shortcut": "a = Conv(x, u) b = Conv(a, v) r = Relu(b) c = Conv(r, u) y = Add(c, a)",
    "squeeze and excitation": "a = Conv(x, u) p = GlobalAveragePool(a) b = Conv(p, v) "
    "g = Sigmoid(b) y = Mul(a, g)",
    "input": "a = Conv(x, u) y = Add(a, x)",
    "bias": "a = Conv(x, u) y = Add(a, s)",
    "generated kernel": "a = Conv(x, u) e = Softmax(a) b = Conv(x, v) y = Add(b, e)",
    "SiLU": "a = Conv(x, u) g = Sigmoid(a) y = Mul(a, g)",
}


def block(nodes, dtype=np.float32):
    kind = f"{'float' if dtype is np.float32 else 'float16'}[batch, 8, 6, 6]"
    weights = {"u": normal(8, 8, 1, 1), "v": normal(8, 8, 1, 1, seed=1), "s": normal(8, 1, 1)}
    weights = {name: values.astype(dtype) for name, values in weights.items()}
    return graph(f"({kind} x) => ({kind} y) {{ {nodes} }}", **weights)


@pytest.mark.parametrize("name", RACING)
def test_a_sum_that_could_race_waits_for_its_operand(rewriting, name):
    net = block(RACING[name])
    rewriting("conv_races", net)
    assert ops(net)["CumSum"] == 1


@pytest.mark.parametrize("name", SAFE)
def test_other_sums_do_not_wait(name):
    assert_untouched("conv_races", block(SAFE[name]))


def test_fp16_sums_do_not_wait():
    assert_untouched("conv_races", block(RACING["projection shortcut"], np.float16))


def test_the_three_parts_of_a_split_convolution_wait_for_each_other(rewriting):
    net = block("y = Conv(x, u)")
    apply("split_products", net, tf32=False)
    rewriting("conv_races", net)
    assert ops(net)["CumSum"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [True, False])
def test_a_resnet_block_in_fp32_does_not_race(project, tf32):
    shapes = {"a": (256, 256, 1, 1), "b": (256, 256, 3, 3), "c": (1024, 256, 1, 1)}
    weights = {name: normal(*shape, scale=0.03) for name, shape in shapes.items()}
    proto = graphs.model(
        """(float[batch, 256, 14, 14] x) => (float[batch, 1024, 14, 14] y) {
            p = Conv(x, a) q = Relu(p) r = Conv<pads=[1, 1, 1, 1]>(q, b) s = Relu(r)
            main = Conv(s, c) shortcut = Conv(x, d) sum = Add(main, shortcut) y = Relu(sum) }""",
        d=normal(*shapes["c"], seed=1, scale=0.03),
        **weights,
    )
    keys = {"profiles": [{"batch": [1, 8, 32]}], "builder": {"tf32": tf32}}
    manifest = project.result("build", project.onnx_recipe(proto, **keys))
    assert statuses(manifest)["engine"] == "passed"
