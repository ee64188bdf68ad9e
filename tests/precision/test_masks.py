"""Rows that a mask hides whole, in each form that masks take."""

import numpy as np
import pytest

from support import graphs
from support.graphs import normal, ops
from support.precisions import Export
from support.project import statuses

ATTENTION = """(float[batch, 2, 8, 16] x, float[batch, 1, 8, 8] {input}) => (float[?, ?, ?, ?] y) {{
    q = MatMul(x, w)
    k = Transpose<perm = [0, 1, 3, 2]>(x)
    product = MatMul(q, k)
    s = Mul(product, scale)
    {masking}
    p = Softmax<axis = -1>(t)
    y = MatMul(p, x)
}}"""
FORMS = {
    "added": "h = Sub(one, mask) b = Mul(h, fill) t = Add(s, b)",
    "chosen and added": "h = Less(mask, one) b = Where(h, fill, zero) t = Add(b, s)",
    "subtracted": "h = Sub(mask, one) b = Mul(h, fill) t = Sub(s, b)",
    "beside a bias": "h = Sub(one, mask) b = Mul(h, fill) c = Add(near, b) t = Add(s, c)",
    "filled into a learned bias": "c = MatMul(x, k) d = Sigmoid(c) h = Less(mask, one) "
    "b = Where(h, fill, d) t = Add(s, b)",
}
UNIT = {"x": {"kind": "data"}}  # With no kind, `x` may hold 0 to 255, and the scores overflow.
LOWEST = float(np.finfo(np.float32).min)
VISIBLE = np.broadcast_to((np.arange(8) >= 3) & (np.arange(8)[:, None] >= 3), (1, 1, 8, 8))


def attention(masking, fill=0, input="mask"):
    numbers = {"scale": 0.25, "one": 1, "zero": 0, "fill": fill, "near": normal(2, 8, 8, scale=9)}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    text = ATTENTION.format(masking=masking, input=input)
    return graphs.model(text, w=normal(16, 16) / 2, **constants)


def is_wholly_fp16(export):
    return export.report["trials"] == 0 and set(export.layers.values()) == {"fp16"}


@pytest.mark.parametrize("fill", [-1e4, LOWEST])
@pytest.mark.parametrize("form", FORMS)
def test_a_row_that_is_all_masked_is_right_in_fp16(project, form, fill):
    export = Export.of(project, attention(FORMS[form], fill), precision="fp16", inputs=UNIT)
    assert is_wholly_fp16(export)
    assert ops(export.graph)["Attention"] == (form != "subtracted")
    assert export.error(x=normal(1, 2, 8, 16), mask=np.float32(VISIBLE)) < 0.01


def test_an_additive_mask_that_is_an_input_may_have_any_mask_value(project):
    proto = attention("t = Add(s, extra)", input="extra")
    export = Export.of(project, proto, precision="fp16", inputs=UNIT | {"extra": {"kind": "bias"}})
    assert is_wholly_fp16(export)
    for fill in (-1e4, -5e4, -1e9, LOWEST):
        bias = np.where(VISIBLE, 0, fill).astype(np.float32)
        assert export.error(x=normal(1, 2, 8, 16), extra=bias) < 0.01


def test_keeping_a_mask_in_fp32_keeps_its_value(project):
    proto = attention("h = Sub(one, mask) [fill] b = Mul(h, fill) t = Add(s, b)", -1e9)
    export = Export.of(project, proto, precision="fp16", keep={"fill": "fp32"})
    assert export.report["clamped_masks"] == []
    assert export.error(x=normal(1, 2, 8, 16), mask=np.float32(VISIBLE)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("fill", [-1e4, LOWEST])
def test_a_row_that_is_all_masked_is_right_on_the_gpu(project, fill):
    export = Export.of(project, attention(FORMS["added"], fill), "build", precision="fp16")
    assert statuses(export.manifest)["engine"] == "passed"
