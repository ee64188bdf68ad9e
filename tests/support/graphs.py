"""Small graphs, written in ONNX's text format."""

from collections import Counter

import numpy as np
import onnx.parser
from onnx import numpy_helper

from trtbuild.graph import walk
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.graph.sizes import shapes


def model(text, opset=20, **weights):
    """`text` is `(inputs) => (outputs) { nodes }`, and `weights` become initializers."""
    imports = f'"": {opset}' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> main {text}")
    for name, values in weights.items():
        parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return parsed


def graph(text, opset=20, **weights):
    return loaded(model(text, opset, **weights))


def loaded(proto):
    parsed = Skeleton(proto, {}).to_graph()
    shapes.infer(parsed)
    return parsed


def ops(graph):
    return Counter(node.op for node in walk.nodes(graph))


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def in_a_branch(inputs, output, nodes):
    """`nodes` make `r`, in the branch of an If that is taken for every input."""
    return f"""({inputs}, float gate) => ({output} y) {{
        square = Mul(gate, gate)
        taken = GreaterOrEqual(square, square)
        y = If(taken) <
            then_branch = a () => ({output} r) {{ {nodes} }},
            else_branch = b () => ({output} s) {{ {nodes} s = Add(r, r) }}>
    }}"""


def dense(width=32, seed=0):
    """Two layers on `x: float32[batch, width]`."""
    text = f"""(float[batch, {width}] x) => (float[batch, {width}] y) {{
        [first] product = MatMul(x, w1)
        [relu] hidden = Relu(product)
        [second] y = MatMul(hidden, w2)
    }}"""
    weights = {f"w{n}": normal(width, width, seed=seed + n, scale=width**-0.5) for n in (1, 2)}
    return model(text, **weights)
