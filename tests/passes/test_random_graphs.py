"""All the passes together keep the function of small random graphs, for old and new targets."""

import numpy as np
import onnx
from hypothesis import example, given
from hypothesis import strategies as st

from support.graphs import graph, in_a_branch, ints, normal, ops
from support.rewriting import assert_close, context_for, samples_for
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.passes.registry import PASSES
from trtbuild.passes.runner import run_passes

# Each step turns float[n, 2, h, w] into another such tensor. A name with $ is its own.
STEPS = [
    "Y = Gelu(X)",
    "Y = Transpose<perm=[0, 1, 3, 2]>(X)",
    "$c = Conv<pads=[1, 1, 1, 1]>(X, kernel) Y = BatchNormalization($c, two, two, two, variance)",
    "Y = MaxPool<kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 0, 1, 1]>(X)",
    "Y = AveragePool<kernel_shape=[2, 2], strides=[2, 1], pads=[1, 1, 1, 0], ceil_mode=1>(X)",
    'Y = Resize<mode="linear", antialias=1, axes=[2, 3]>(X, "", "", size)',
    "$w = Cast<to=11>(X) $s = Mul($w, $w) Y = Cast<to=1>($s)",
    "$c = Unsqueeze(X, last) $f = DFT($c) Y = ReduceMean<keepdims=0>($f, last)",
    "$s = SplitToSequence<axis=1>(X) Y = ConcatFromSequence<axis=1>($s)",
    "$a, $b = Split<axis=1, num_outputs=2>(X) Y = Concat<axis=1>($b, $a)",
    '$s = Shape(X) $i = Expand(first, $s) Y = ScatterElements<axis=2, reduction="add">(X, $i, X)',
    "$t = Trilu(X) Y = Add($t, X)",
    'Y = Pad<mode="edge">(X, size, "", last)',
    "$m = ReduceMax(X, last) Y = Sub(X, $m)",
]
CONSTANTS = {
    "kernel": normal(2, 2, 3, 3),
    "two": normal(2),
    "variance": np.array([0.5, 2], np.float32),
    "size": ints(3, 4),
    "last": ints(-1),
    "first": ints(0),
}
PATCHED = {"DFT", "ScatterElements", "SplitToSequence", "Resize"}


@given(
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    target=st.sampled_from(["rtx", "tensorrt-10.3", "tensorrt-8.6"]),
    is_nested=st.booleans(),
)
@example(steps=[STEPS[1], STEPS[-2], STEPS[1]], target="rtx", is_nested=False)
def test_the_passes_keep_the_function(steps, target, is_nested):
    nodes = " ".join(
        step.replace("X", f"v{n}").replace("Y", f"v{n + 1}").replace("$", f"t{n}")
        for n, step in enumerate(steps)
    )
    nodes += f" r = Identity(v{len(steps)})"
    source, result = "float[n, 2, h, w] v0", "float[?, 2, ?, ?]"
    flat = f"({source}) => ({result} r) {{ {nodes} }}"
    net = graph(in_a_branch(source, result, nodes) if is_nested else flat, **CONSTANTS)
    context = context_for(net, target=target, dims={"h": [3, 4, 7], "w": [3, 5, 6]})
    samples = samples_for(context)
    expected = list(map(Session(net), samples))

    run_passes(net, PASSES, context)

    onnx.checker.check_model(Skeleton.of(net).model, full_check=True)
    assert net.opset <= context.target.newest_opset
    assert not PATCHED & ops(net).keys()
    assert_close(map(Session(net), samples), expected, 1e-4)
