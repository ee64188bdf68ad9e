"""The files come from onnxruntime's own quantizer, and its kernels are the reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from support.graphs import graph, ints, model, normal, ops
from support.rewriting import context_for, samples_for
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.passes.registry import PASSES
from trtbuild.passes.runner import run_passes

CNN = """(float[n, 4, 8, 8] x) => (float[n, 5] y, float[n, 8, 12, 12] z) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w, b)
    r = LeakyRelu<alpha=0.1>(a)
    s = Sigmoid(a)
    m = Mul(r, s)
    d = Add(m, x)
    chosen = Where(mask, d, r)
    big = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(chosen)
    mean = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(d)
    both = Concat<axis=1>(big, mean)
    padded = Pad(both, pads)
    z = Resize<mode="linear">(padded, , scales)
    p = GlobalAveragePool(both)
    f = Flatten(p)
    g = Gemm<transB=1>(f, v, c)
    y = Softmax(g)
}"""
CNN_WEIGHTS = {
    "w": normal(4, 4, 3, 3, scale=0.2),
    "b": normal(4),
    "mask": normal(8) > 0,
    "pads": ints(0, 0, 1, 1, 0, 0, 1, 1),
    "scales": np.float32([1, 1, 2, 2]),
    "v": normal(5, 8, scale=0.3),
    "c": normal(5, scale=0.3),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = ({"x": normal(2, 4, 8, 8, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.left, None)


@pytest.fixture
def builds(rewriting):
    """All the passes leave standard ops that build, with a mean error of at most `tolerance`."""

    def check(net, tolerance=2e-3, **options):
        context = context_for(net, **options)
        samples = samples_for(context)
        expected = list(map(Session(net), samples))
        run_passes(net, PASSES, context)
        assert not any(node.domain for node in walk.nodes(net))
        for results, references in zip(map(Session(net), samples), expected, strict=True):
            for name, values in references.items():
                error = np.abs(results[name].astype(float) - values).mean()
                assert error <= tolerance * np.abs(values.astype(float)).mean(), name
        rewriting.assert_runs(net, samples, expected, DEFAULT_TOLERANCE["int8"], **options)

    return check


def quantized_statically(folder, **options):
    options.setdefault("extra_options", {"ForceQuantizeNoInputCheck": True})  # Where needs it.
    onnx.save(model(CNN, 13, **CNN_WEIGHTS), folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "q.onnx", Samples(), **options)
    return folder / "q.onnx"


def quantized_dynamically(folder, source, **options):
    onnx.save(source, folder / "float.onnx")
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        folder / "float.onnx", folder / "q.onnx", extra_options=extra, **options
    )
    return folder / "q.onnx"


def optimized(path):
    """Return the file as onnxruntime saves it after its own fusions and layout changes."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized", 3
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return path.with_suffix(".onnx.optimized")


@pytest.mark.parametrize(("dtype", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_the_operator_format(builds, tmp_path, dtype, per_channel):
    options = {"activation_type": QuantType[dtype], "per_channel": per_channel}
    path = quantized_statically(
        tmp_path, quant_format=QuantFormat.QOperator, reduce_range=True, **options
    )
    net = files.load(path)
    assert {"QGemm", "QLinearConcat", "QLinearSoftmax", "QLinearWhere"} <= ops(net).keys()
    builds(net)


def test_the_channels_last_ops_of_an_optimized_file(builds, tmp_path):
    options = {"activation_type": QuantType.QUInt8, "reduce_range": True}
    path = quantized_statically(tmp_path, quant_format=QuantFormat.QOperator, **options)
    net = files.load(optimized(path))
    assert any(node.attrs.get("channels_last") for node in net.nodes)
    builds(net)


@pytest.mark.parametrize(("activations", "weights"), [("QUInt16", "QInt8"), ("QInt8", "QInt4")])
def test_qdq_in_the_contrib_domain(builds, tmp_path, activations, weights):
    path = quantized_statically(
        tmp_path,
        activation_type=QuantType[activations],
        weight_type=QuantType[weights],
        op_types_to_quantize=["Conv", "Gemm"],
        extra_options={"UseQDQContribOps": True},
    )
    builds(files.load(path))


@pytest.mark.parametrize(
    ("direction", "per_channel"), [("forward", False), ("bidirectional", True)]
)
def test_a_dynamically_quantized_lstm(builds, tmp_path, direction, per_channel):
    count = 1 + (direction == "bidirectional")
    text = f"""(float[5, n, 6] x, float[{count}, n, 8] h) => (float[5, {count}, n, 8] y,
        float[{count}, n, 8] c) {{
        y, last, c = LSTM<hidden_size=8, direction="{direction}">(x, w, r, b, , h) }}"""
    weights = {"w": (count, 32, 6), "r": (count, 32, 8), "b": (count, 64)}
    source = model(text, 14, **{name: normal(*shape, scale=0.3) for name, shape in weights.items()})
    path = quantized_dynamically(tmp_path, source, per_channel=per_channel, reduce_range=True)
    net = files.load(path)
    assert "DynamicQuantizeLSTM" in ops(net)
    builds(net, tolerance=0.01)


def test_a_dynamically_quantized_transformer(builds, tmp_path):
    text = """(int32[n, 6] ids, int32[n, 6] attention_mask) => (float[n, 6, 8] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization<epsilon=1e-5>(
            ids, , words, places, , gain, offset, attention_mask)
        a = com.microsoft.Attention<num_heads=2>(e, qkv, bias, lengths)
        one = MatMul(a, w)
        two = MatMul(a, v)
        sum = Add(one, two)
        product = MatMul(sum, w)
        y = Add(product, offset)
    }"""
    shapes = {"words": (9, 8), "places": (6, 8), "gain": (8,), "offset": (8,), "qkv": (8, 24)}
    shapes |= {"bias": (24,), "w": (8, 8), "v": (8, 8)}
    weights = {name: normal(*shapes[name], seed=i, scale=0.4) for i, name in enumerate(shapes)}
    path = quantized_dynamically(tmp_path, model(text, 17, **weights), reduce_range=True)
    net = files.load(optimized(path))
    assert {"QAttention", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= ops(net).keys()
    builds(net, ranges={"ids": (0, 8)})


LEVELS = np.random.default_rng(0).integers(0, 128, (8, 8)).astype(np.uint8)


@pytest.mark.parametrize(
    "nodes",
    [
        "r = com.microsoft.QLinearAdd(q, s, z, row, s, z, out) y = DequantizeLinear(r, out)",
        "r = com.microsoft.QLinearSoftmax<opset=11, axis=0>(q, s, z, fine, z)"
        "y = DequantizeLinear(r, fine, z)",
        "y = com.microsoft.QGemm<alpha=0.5>(q, s, z, w, scales, row, bias)",
        "r = com.microsoft.QLinearWhere(mask, q, s, z, row, out, z, out, z)"
        "y = DequantizeLinear(r, out, z)",
        "a = Cast<to=5>(q) b = Cast<to=5>(w) r = com.microsoft.MatMulInteger16(a, b)"
        "y = Cast<to=1>(r)",
    ],
)
def test_forms_that_the_quantizer_seldom_writes(builds, nodes):
    text = f"(float[n, 8] x) => (float[n, 8] y) {{ q = QuantizeLinear(x, s, z) {nodes} }}"
    scales = {"s": 0.031, "out": 0.0713, "fine": 0.0021, "scales": np.linspace(0.01, 0.02, 8)}
    weights = {name: np.float32(value) for name, value in scales.items()}
    weights |= {"z": np.uint8(99), "w": LEVELS, "row": LEVELS[0], "mask": LEVELS[1] > 64}
    builds(graph(text, 17, bias=np.arange(8, dtype=np.int32) * 500, **weights), tolerance=1e-5)


def test_quantized_embeddings(builds):
    text = """(int32[n, 6] ids, int32[n, 6] kinds) => (float[n, 6, 8] y) {
        y, lengths = com.microsoft.QEmbedLayerNormalization<epsilon=1e-5>(
            ids, kinds, w, w, w, row, row, , s, t, s, t, s, z, z, u, z, u) }"""
    numbers = {"s": np.float32(0.03), "t": np.float32(0.01), "z": np.uint8(60), "u": np.uint8(9)}
    net = graph(text, 17, w=LEVELS, row=LEVELS[0], **numbers)
    builds(net, tolerance=1e-5, ranges={"ids": (0, 7), "kinds": (0, 1)})


def test_a_dynamically_quantized_lstm_is_checked_as_int8(project, tmp_path):
    text = "(float[5, 2, 6] x) => (float[5, 1, 2, 8] y) { y = LSTM<hidden_size=8>(x, w, r) }"
    source = model(text, 14, w=normal(1, 32, 6, scale=0.3), r=normal(1, 32, 8, scale=0.3))
    recipe = project.onnx_recipe(onnx.load(quantized_dynamically(tmp_path, source)))
    assert project.result("export", recipe)["arithmetic"] == "int8"
