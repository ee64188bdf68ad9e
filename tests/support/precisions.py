"""Small models to lower, samples for them, and a look at what came out."""

from dataclasses import dataclass

import numpy as np

from support import graphs
from support.graphs import normal
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.metrics import relative_error
from trtbuild.graph import walk
from trtbuild.graph.io import files

BATCHES = [{"batch": [1, 2, 4]}]


def weight(*shape, seed):
    return normal(*shape, seed=seed, scale=np.prod(shape[1:]) ** -0.5)


def residual_block(gains=1.0):
    """A stem, two convolutions with a skip, pooling and a head. `gains` skew the channels."""
    text = """(float[batch, 3, 8, 8] x) => (float[batch, 16] y) {
        [stem] a = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
        skip = Relu(a)
        [one] c = Conv<pads = [1, 1, 1, 1]>(skip, w1, b1)
        d = Relu(c)
        [two] e = Conv(d, w2)
        [join] f = Add(e, skip)
        g = Relu(f)
        [three] h = Conv(g, w3)
        i = GlobalAveragePool(h)
        j = Flatten(i)
        [head] y = Gemm<transB = 1>(j, w4, b1)
    }"""
    gains = np.broadcast_to(np.float32(gains), 16)
    rows, columns = gains.reshape(-1, 1, 1, 1), gains.reshape(1, -1, 1, 1)
    return graphs.model(
        text,
        w0=weight(16, 3, 3, 3, seed=0) * rows,
        b0=normal(16, scale=0.1) * gains,
        w1=weight(16, 16, 3, 3, seed=1) / columns,
        b1=normal(16, seed=1, scale=0.1),
        w2=weight(16, 16, 1, 1, seed=2) * rows,
        w3=weight(16, 16, 1, 1, seed=3) / columns,
        w4=weight(16, 16, seed=4),
    )


def chain(depth=6, fragile=(), offset=300.0, width=32):
    """Products in a row. Around each `fragile` one, the signal rides on a large offset."""
    lines, weights = [], {"offset": np.float32(offset)}
    for n in range(depth):
        matrix = np.linalg.qr(normal(width, width, seed=n))[0].astype(np.float32)
        weights[f"w{n}"] = matrix
        if n in fragile:
            weights[f"back{n}"] = offset * matrix.sum(0)
            lines += [f"[up{n}] u{n} = Add(x{n}, offset)", f"[layer{n}] p{n} = MatMul(u{n}, w{n})"]
            lines += [f"[down{n}] d{n} = Sub(p{n}, back{n})", f"x{n + 1} = Tanh(d{n})"]
        else:
            lines += [f"[layer{n}] p{n} = MatMul(x{n}, w{n})", f"x{n + 1} = Tanh(p{n})"]
    head = f"(float[batch, {width}] x0) => (float[batch, {width}] x{depth})"
    return graphs.model(head + "{" + "\n".join(lines) + "}", **weights)


@dataclass
class Export:
    """What `trtbuild export` wrote."""

    manifest: dict
    graph: object
    source: object

    @classmethod
    def of(cls, project, proto, command="export", **keys):
        recipe = project.onnx_recipe(proto, **{"profiles": BATCHES} | keys)
        manifest = project.result(command, recipe)
        assert not any("onnx.reference" in check["note"] for check in manifest["accuracy"])
        paths = project.folder / "build" / "net.onnx", project.folder / "net.onnx"
        return cls(manifest, *map(files.load, paths))

    @property
    def report(self):
        return self.manifest["precision"]

    @property
    def layers(self):
        return {layer["node"]: layer["precision"] for layer in self.report["layers"]}

    @property
    def warnings(self):
        return "\n".join(self.manifest["warnings"])

    def node(self, name):
        return next(node for node in self.graph.nodes if node.name == name)

    def dequantized(self, name):
        """For each input of a node, whether it comes from a DQ."""
        return [bool(walk.producer(t, "DequantizeLinear")) for t in self.node(name).inputs]

    def scales(self):
        return [n.inputs[1].values for n in self.graph.nodes if n.op == "DequantizeLinear"]

    def error(self, **inputs):
        actual, expected = (Session(emulated(g))(inputs) for g in (self.graph, self.source))
        return max(relative_error(actual[name], expected[name]) for name in expected)


def save_samples(project, *shape, count=32, name="samples.npy", scale=1.0):
    np.save(project.folder / name, normal(count, *shape, seed=7, scale=scale))
    return name
