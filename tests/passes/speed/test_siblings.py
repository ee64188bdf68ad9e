import numpy as np

from support.graphs import graph, normal, ops
from support.rewriting import assert_untouched
from trtbuild.graph import walk

PROJECTIONS = "q = MatMul(x, wq) k = Gemm<transB=1>(x, wk, bias) y = Mul(q, k)"


def layers(nodes, dtype=np.float16):
    name = "float16" if dtype == np.float16 else "float"
    weights = {f"w{n}": normal(128, 128, seed=ord(n), scale=0.1, dtype=dtype) for n in "qk"}
    text = f"({name}[n, 128] x) => ({name}[n, 128] y) {{ {nodes} }}"
    return graph(text, **weights, bias=normal(128, dtype=dtype))


def test_layers_that_read_one_tensor_become_one(rewriting):
    rewriting("join_matmuls", net := layers(PROJECTIONS), removes=["Gemm"], tolerance=2e-3)
    assert ops(net)["MatMul"] == 1


def test_layers_that_are_used_twice_keep_one_copy_of_their_weights(rewriting):
    again = "r = MatMul(z, wq) s = Gemm<transB=1>(z, wk, bias) y = Add(r, s)"
    net = layers(f"{PROJECTIONS.replace('y =', 'z =')} {again}")
    rewriting("join_matmuls", net, tolerance=2e-3)
    weights = {id(node.inputs[1]) for node in walk.nodes(net) if node.op == "MatMul"}
    assert (ops(net)["MatMul"], len(weights)) == (2, 1)


def test_leaves_layers_in_a_row_and_fp32_ones():
    assert_untouched("join_matmuls", layers("q = MatMul(x, wq) y = MatMul(q, wk)"))
    assert_untouched("join_matmuls", layers(PROJECTIONS, np.float32))
