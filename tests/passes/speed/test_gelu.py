import math

import numpy as np
import onnx
import pytest

from support.graphs import graph, model
from support.rewriting import apply, assert_untouched
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session

NODE = "y = Gelu(x)"
WRITTEN_OUT = """z = Div(x, root) e = Erf(z) sum = Add(e, one) twice = Mul(x, sum)
                 y = Mul(twice, half)"""


def gelu(body, dtype="float16", root=2**0.5):
    numbers = {"root": root, "one": 1, "half": 0.5}
    weights = {name: np.array(value, np.float16) for name, value in numbers.items()}
    return graph(f"({dtype}[n, 64] x) => ({dtype}[n, 64] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("body", [NODE, WRITTEN_OUT], ids=["node", "written out"])
def test_replaces_erf(rewriting, body):
    rewriting("fast_gelu", gelu(body), removes=["Gelu", "Erf"], tolerance=1e-3)


def test_is_as_close_as_the_erf_form_on_every_fp16_value():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = np.where(np.abs(every) < 3e4, every, 0).reshape(-1, 64)
    exact = np.vectorize(lambda v: v * (1 + math.erf(v / 2**0.5)) / 2)(x.astype(float))
    fast = gelu(NODE)
    apply("fast_gelu", fast)
    ours, erf_form = (
        (np.abs(Session(emulated(g))({"x": x})["y"] - exact) / np.maximum(1, np.abs(exact))).max()
        for g in (fast, gelu(WRITTEN_OUT))
    )
    assert ours <= 1.25 * erf_form < 1.5e-3


@pytest.mark.parametrize(
    "net",
    [gelu(NODE, "float"), gelu('y = Gelu<approximate="tanh">(x)'), gelu(WRITTEN_OUT, root=2)],
    ids=["fp32", "tanh", "another erf"],
)
def test_leaves_the_rest(net):
    assert_untouched("fast_gelu", net)


@pytest.mark.parametrize(("tolerance", "fires"), [(0.1, True), (0.004, False)])
def test_gives_way_where_it_would_miss_the_limit(project, tolerance, fires):
    """In the negative tail GELU is so small that the sigmoid's error is percents of it."""
    onnx.save(
        model(f"(float[4, 64] x) => (float[4, 64] y) {{ {NODE} }}"), project.folder / "a.onnx"
    )
    inputs = {"x": {"shape": [4, 64], "range": [-3, -2]}}
    recipe = project.recipe(
        model={"onnx": "a.onnx"}, inputs=inputs, precision="fp16", verify={"tolerance": tolerance}
    )
    manifest = project.result("export", recipe)
    (report,) = [each for each in manifest["passes"] if each["name"] == "fast_gelu"]
    assert (bool(report["changes"]), bool(report["declined"])) == (fires, not fires)
    assert manifest["precision"]["compute_share"] == {"fp16": 1}
