import subprocess
import sys

from support.graphs import graph, ints, normal


def test_folds_static_shape_arithmetic_and_keeps_large_weights(rewriting):
    text = """(float[n, 64] x) => (float[n, 64] y) {
        shape = Shape(w) rows = Gather(shape, zero) count = Cast<to=1>(rows)
        product = MatMul(x, w) y = Div(product, count) }"""
    rewriting("simplify", graph(text, w=normal(64, 64), zero=ints(0)), removes=["Shape", "Cast"])


def test_onnxsim_comes_without_torch():
    code = """if True:
        import sys
        from trtbuild.passes.simplify import load_onnxsim
        load_onnxsim()
        sys.exit("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
