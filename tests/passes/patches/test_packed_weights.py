import numpy as np
import pytest
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from support.graphs import graph, model, normal, ops
from support.rewriting import assert_untouched
from trtbuild.graph.io.skeleton import Skeleton


def result_of(quantizer):
    quantizer.process()
    return Skeleton(quantizer.model.model, {}).to_graph()


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_bitsandbytes_weights(rewriting, kind):
    source = model("(float[n, 21] x) => (float[n, 7] y) { y = MatMul(x, w) }", w=normal(21, 7))
    net = result_of(MatMulBnb4Quantizer(source, kind, 16))
    assert "MatMulBnb4" in ops(net)
    rewriting("unfuse", net, removes=["MatMulBnb4"])


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_an_embedding_table_in_four_bits(rewriting, is_symmetric):
    text = "(int64[n, 3] ids) => (float[n, 3, 40] y) { y = Gather(table, ids) }"
    options = {"is_symmetric": is_symmetric, "op_types_to_quantize": ("Gather",)}
    source = model(text, 21, table=normal(9, 40))
    net = result_of(MatMulNBitsQuantizer(source, block_size=16, **options))
    assert "GatherBlockQuantized" in ops(net)
    rewriting("unfuse", net, removes=["GatherBlockQuantized"], ranges={"ids": (0, 8)})


@pytest.mark.parametrize(("bits", "zeros"), [(4, ""), (4, ", zeros"), (8, "")])
def test_an_embedding_table_packed_in_bytes(rewriting, bits, zeros):
    text = f"""(int64[n] ids) => (float[n, 48] y) {{
        y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(t, ids, scales{zeros})
    }}"""
    table = np.random.default_rng(0).integers(0, 256, (9, 6 * bits), np.uint8)
    net = graph(text, 21, t=table, scales=normal(9, 3), zeros=table[:, :2])
    rewriting("unfuse", net, removes=["GatherBlockQuantized"], ranges={"ids": (0, 8)})


@pytest.mark.parametrize(
    ("given", "operands", "because"),
    [("uint8[8] zeros", "zeros", "not constant"), ("int32[16] groups", ", groups", "`g_idx`")],
)
def test_an_operand_that_is_computed_at_run_time_is_not_ignored(given, operands, because):
    text = f"""(float[n, 16] x, {given}) => (float[n, 8] y) {{
        y = com.microsoft.MatMulNBits<K=16, N=8, bits=4, block_size=16>(x, w, scales, {operands})
    }}"""
    net = graph(text, w=np.ones((8, 1, 8), np.uint8), scales=normal(8))
    assert_untouched("unfuse", net, because=because)
