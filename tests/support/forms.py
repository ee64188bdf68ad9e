"""One small graph for each row of the table of forms."""

import numpy as np

from support import graphs
from support.graphs import ints, normal

IMAGE, ROWS, STEPS = "[n, 2, 6, 6]", "[n, 4]", "[5, n, 3]"
GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}


def example(shape, nodes, dtype="float32", *, to=None, more="", opset=22, **weights):
    """`nodes` make `y` from `x`. The float weights take the dtype of `x`."""
    kind = dtype.replace("float32", "float")
    if "float" in dtype:
        weights = {
            name: values.astype(dtype) if values.dtype == np.float32 and name != "wide" else values
            for name, values in weights.items()
        }
    text = f"({kind}{shape} x{more}) => ({to or kind}[] y) {{ {nodes} }}"
    return lambda: graphs.graph(text, opset, **weights)


def recurrent(op, dtype, operands="", attributes="", directions=1, **more):
    size = 4 * GATES[op]
    weights = {"w": normal(directions, size, 3), "r": normal(directions, size, 4, seed=1)}
    nodes = f"y = {op}<hidden_size=4{attributes}>(x, w, r{operands})"
    return example("[5, 2, 3]" if more else STEPS, nodes, dtype, **weights | more)


def sampling(mode, shape=IMAGE, grid="[n, 3, 3, 2]"):
    return example(shape, f'y = GridSample<mode="{mode}">(x, at)', more=f", float{grid} at")


STATE, ONE, KERNEL = normal(1, 2, 4), np.float32([1, 2]), normal(2, 2, 3, 3)
EXAMPLES = {
    "fp16_gru": recurrent("GRU", "float16", ', "", "", h', h=STATE),
    "bf16_gru": recurrent("GRU", "bfloat16", ', "", "", h', h=STATE),
    "half_sequence_lengths": recurrent(
        "LSTM", "float16", ', "", ends, h, h', h=STATE, ends=np.int32([5, 3])
    ),
    "bf16_ops": example(ROWS, "y = HardSwish(x)", "bfloat16"),
    "bf16_instance_norm": example(IMAGE, "y = InstanceNormalization(x, k, k)", "bfloat16", k=ONE),
    "half_ops": example(IMAGE, "y = MeanVarianceNormalization<axes=[2, 3]>(x)", "float16"),
    "half_mean": example(ROWS, "e = Exp(x) y = Mean(x, e)", "float16"),
    "half_signed_infinity": example(ROWS, "y = IsInf<detect_negative=0>(x)", "float16", to="bool"),
    "bf16_open_clip": example(ROWS, "m = ReduceMean<keepdims=0>(x) y = Clip(x, m)", "bfloat16"),
    "mixed_batch_norm": example(
        IMAGE, "y = BatchNormalization(x, wide, wide, wide, wide)", "float16", wide=ONE
    ),
    "half_without_state": recurrent("RNN", "float16"),
    "half_lstm_without_state": recurrent("LSTM", "float16", "", ', direction="bidirectional"', 2),
    "half_scaled_gemm": example(
        ROWS, "y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", "float16", w=normal(4, 2), b=ONE
    ),
    "named_scatter_mode": example(
        ROWS, 'y = ScatterND<reduction="none">(x, at, new)', at=np.int64([[1]]), new=normal(1, 4)
    ),
    "linear_sampling": sampling("linear"),
    "cubic_sampling": sampling("cubic"),
    "log_sum_exp": example(
        ROWS, "z = Mul(x, k) y = ReduceLogSumExp<keepdims=0>(z, a)", k=np.float32(200), a=ints(1)
    ),
    "log_softmax": example(ROWS, "z = Mul(x, k) y = LogSoftmax(z)", k=np.float32(200)),
    "mixed_power": example(ROWS, "y = Pow(x, k)", k=np.int64(3)),
    "integer_power": example(ROWS, "z = Add(x, k) y = Pow(z, k)", "int64", k=np.int64(5)),
    "negative_pads": example(IMAGE, "y = Pad(x, p)", p=ints(0, 0, -1, 2, 0, 0, 1, -2)),
    "unnamed_kernel_shape": example(IMAGE, "y = Conv(x, w)", more=", float[2, 2, 3, 3] w"),
    "empty_last_input": example(IMAGE, 'y = Conv(x, w, "")', w=KERNEL),
    "slice_without_axes": example(ROWS, "y = Slice(x, a, b)", a=ints(1), b=ints(2)),
    "unnamed_channel_axis": example(
        "[2, 2]", "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
        s=ONE / 20, z=np.int8([0, 0]),
    ),
    "unnamed_sampling_ratio": example(
        IMAGE, "y = RoiAlign(x, box, i)", box=np.float32([[0, 0, 4, 5]]), i=ints(0)
    ),
    "odd_global_norm": example(IMAGE, "y = GlobalLpPool<p=3>(x)", opset=20),
    "capital_labels": example(ROWS, 'y = Einsum<equation="aC,CB->Ba">(x, w)', w=normal(4, 3)),
    "dynamic_identity_matrix": example(ROWS, "y = EyeLike<k=1>(x)", opset=20),
    "unnamed_triangle": example(ROWS, "y = Trilu(x)"),
    "batch_first": recurrent("GRU", "float32", "", ", layout=1"),
    "scatter_reduction": example(
        ROWS, 'y = ScatterND<reduction="add">(x, at, new)', at=np.int64([[1]]), new=normal(1, 4)
    ),
    "dilated_pool": example(IMAGE, "y = MaxPool<kernel_shape=[2, 2], dilations=[2, 2]>(x)"),
    "pool_indices": example(IMAGE, "z, y = MaxPool<kernel_shape=[2, 2]>(x)", to="int64"),
    "batch_statistics": example(
        IMAGE, "y, m, v = BatchNormalization<training_mode=1>(x, k, k, k, k)", k=ONE
    ),
    "layer_statistics": example(ROWS, "z, y = LayerNormalization(x, k)", k=normal(4)),
    "cached_attention": example(IMAGE, "y = Attention<softcap=2.0>(x, x, x)", opset=23),
    "filtered_resize": example(
        IMAGE, 'y = Resize<mode="linear", antialias=1>(x, "", k)', k=np.float32([1, 1, 0.5, 0.5])
    ),
    "sampling_off_images": sampling("nearest", "[n, 2, 4, 4, 4]", "[n, 3, 3, 3, 3]"),
    "large_topk": example("[n, 4000]", "y, i = TopK(x, k)", k=ints(3900)),
    "extremes_of_a_vector": example("[n]", "y = ArgMax(x)", to="int64"),
    "zero_point": example(
        ROWS, "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
        s=np.float32(0.1), z=np.int8(3),
    ),
    "vector_times_stack": example(IMAGE, "y = MatMul(v, x)", v=normal(6)),
    "integer_product": example(ROWS, "y = MatMul(x, w)", "int64", w=np.ones((4, 2), np.int64)),
    "bool_reduction": example(ROWS, "y = ReduceMax(x, a)", "bool", a=ints(1)),
    "uint8_inside": example(ROWS, "y = Concat<axis=0>(x, x)", "uint8"),
    "integer_layers": example(ROWS, "y = Gemm(x, w)", "int32", w=np.ones((4, 2), np.int32)),
    "bool_images": example(IMAGE, "y = SpaceToDepth<blocksize=2>(x)", "bool"),
    "computed_reduction_axes": example(ROWS, "a = Abs(k) y = ReduceSum(x, a)", k=ints(1)),
    "computed_squeeze_axes": example(ROWS, "a = Abs(k) y = Unsqueeze(x, a)", k=ints(1)),
    "computed_sum_axis": example(ROWS, "a = Abs(k) y = CumSum(x, a)", k=np.int64(1)),
    "computed_pad_axes": example(ROWS, 'a = Abs(k) y = Pad(x, p, "", a)', k=ints(1), p=ints(1, 1)),
    "diagonal": example("[n, 4, 4]", 'y = Einsum<equation="bii->bi">(x)'),
    "even_window": example(IMAGE, "y = LRN<size=2>(x)"),
    "coupled_gates": recurrent("LSTM", "float32", "", ", input_forget=1"),
    "unequal_directions": recurrent(
        "RNN", "float32", "", ', direction="bidirectional", activations=["Tanh", "Relu"]', 2
    ),
    "deformable_volumes": example(
        IMAGE, "y = DeformConv<pads=[1, 1, 0, 0]>(x, w, by)",
        more=", float[n, 18, 5, 5] by", w=KERNEL,
    ),
    "automatic_deconvolution": example(
        IMAGE,
        'y = ConvTranspose<auto_pad="VALID", strides=[2, 2], output_padding=[1, 1]>(x, w)',
        w=KERNEL,
    ),
    "uncounted_scan_outputs": example(
        "[4]",
        """last, y = Loop("", go, x) <body = step (int64 i, bool on, float[4] v)
            => (bool more, float[4] w, float[4] seen)
            { w = Exp(v) seen = Neg(v) s = ReduceSum<keepdims=0>(w) more = Less(s, limit) }>""",
        go=np.array(True), limit=np.float32(9),
    ),
    "stateless_scan": example(
        ROWS,
        "y = Scan<num_scan_inputs=1, body = step (float[4] v) => (float[4] w) { w = Exp(v) }>(x)",
    ),
    "other_noise": example(ROWS, "y = RandomNormalLike<dtype=16>(x)", to="bfloat16"),
}  # fmt: skip
