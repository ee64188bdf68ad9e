"""int4 weights, rounding by a layer's result, and the shift that gives a Relu all 256 codes."""

from itertools import pairwise

import numpy as np
import pytest

from support import graphs
from support.graphs import normal, ops
from support.precisions import Export, residual_block, save_samples, weight
from support.project import statuses
from trtbuild.engine.gpu import find_gpu
from trtbuild.graph import walk


def matmuls(*widths):
    """Matmuls in a row. The output's name keeps it from being judged as a classifier's."""
    pairs = list(enumerate(pairwise(widths)))
    nodes = " ".join(f"[layer{n}] x{n + 1} = MatMul(x{n}, w{n})" for n, _ in pairs)
    head = f"(float[batch, {widths[0]}] x0) => (float[batch, {widths[-1]}] features)"
    nodes = nodes.replace(f"x{len(pairs)} =", "features =")
    return graphs.model(f"{head} {{ {nodes} }}", **{f"w{n}": weight(*s, seed=n) for n, s in pairs})


def correlated(count, width, seed):
    return normal(count, 8, seed=seed) @ normal(8, width) + normal(count, width, seed=seed) / 10


@pytest.mark.parametrize("_", ["built", pytest.param("run", marks=pytest.mark.gpu)])
def test_int4_blocks_are_128_or_64_and_other_layers_say_why_not(project, _):
    keys = {"precision": "int4", "data": save_samples(project, 256)}
    export = Export.of(project, matmuls(256, 192, 48, 32), "build", **keys)
    assert export.layers == {"layer0": "int4", "layer1": "int4", "layer2": "fp16"}
    assert [each.shape for each in export.scales()] == [(2, 192), (3, 48)]
    assert "QuantizeLinear" not in ops(export.graph)
    assert "48 inputs do not divide" in str(export.report["kept"])
    assert statuses(export.manifest)["engine"] == ("passed" if find_gpu() else "not run")


def test_int4_rounded_by_the_result_beats_the_nearest_on_unseen_inputs(project):
    np.save("samples.npy", correlated(256, 128, seed=1))
    errors = {}
    for rounding in ("nearest", "compensated"):
        keys = {"precision": "int4", "data": "samples.npy", "calibration": {"rounding": rounding}}
        export = Export.of(project, matmuls(128, 64), **keys)
        errors[rounding] = export.error(x0=correlated(64, 128, seed=2))
    assert errors["compensated"] < errors["nearest"] / 3


def test_a_few_samples_do_not_make_the_rounding_worse(project):
    keys = {"precision": "int4", "data": save_samples(project, 128, count=16)}
    compensated, nearest = (
        Export.of(project, matmuls(128, 64), calibration={"rounding": each}, **keys)
        for each in ("compensated", "nearest")
    )
    assert compensated.error(x0=normal(64, 128)) < 1.05 * nearest.error(x0=normal(64, 128))


def test_int4_follows_keep_and_the_search(project):
    keys = {"precision": "int4", "data": save_samples(project, 128)}
    model = matmuls(128, 128, 128)
    kept = Export.of(project, model, keep={"layer1": "fp16"}, **keys)
    assert kept.layers == {"layer0": "int4", "layer1": "fp16"}
    limits = {"metric": "trtbuild.accuracy.metrics:relative_error", "tolerance": 0.15}
    searched = Export.of(project, model, verify=limits, **keys)
    assert sorted(searched.layers.values()) == ["fp16", "int4"] and searched.report["keep"]


def test_a_relu_before_an_unpadded_convolution_uses_all_codes_and_adds_no_op(project):
    keys = {"precision": "int8", "data": save_samples(project, 3, 8, 8)}
    export = Export.of(project, residual_block(), **keys)
    assert (ops(export.graph)["Relu"], ops(export.source)["Relu"]) == (1, 3)
    assert ops(export.graph)["Add"] == 1 and "Sub" not in ops(export.graph)
    assert export.error(x=normal(4, 3, 8, 8)) < 0.02


def test_a_convolution_is_rounded_the_same_beside_one_with_another_dilation(project):
    """The branches of an ASPP read one input through different windows."""
    np.save("samples.npy", normal(8, 32, 12, 12).cumsum(-1))
    head = "(float[batch, 32, 12, 12] x) => (float[batch, 32, 10, 10] a, float[batch, 32, 6, 6] b)"
    layers = "[plain] a = Conv(x, u)", "[dilated] b = Conv<dilations = [3, 3]>(x, v)"
    weights = {"u": weight(32, 32, 3, 3, seed=0), "v": weight(32, 32, 3, 3, seed=1)}
    codes = []
    for order in (layers, layers[::-1]):
        model = graphs.model(f"{head} {{ {' '.join(order)} }}", **weights)
        export = Export.of(project, model, precision="int8", data="samples.npy")
        codes.append(walk.producer(export.node("plain").inputs[1]).inputs[0].values)
    np.testing.assert_array_equal(*codes)
