"""Integer arithmetic is exact through both exporters, also for large and negative numbers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import built, modules
from trtbuild.frontends.torch.exporting import export
from trtbuild.frontends.torch.exporting.translations import TranslationMode

EXPRESSIONS = [
    "torch.div(a, 3, rounding_mode='trunc') % 1000",
    "a.div(b, rounding_mode='trunc')",
    "torch.divide(a, -7, rounding_mode='floor')",
    "a.clone().div_(b, rounding_mode='floor')",
    "a.div(a.shape[0], rounding_mode='trunc')",
    "a // b",
    "(10**12 + 1) // b",
    "a.fmod(b)",
    "a >> 3",
    "a >> 63",
    "a >> b.abs()",
    "a.floor() + a.trunc()",
    "torch.addcmul(a, b, b, value=3)",
    "(b % 9 + 1).cumprod(0)",
]


@given(
    st.integers(-(2**62), 2**62),
    st.integers(-30, 30).filter(bool),
    st.sampled_from([torch.int64, torch.int32]),
)
def test_the_translations_equal_torch(dividend, divisor, dtype):
    names = {"torch": torch, "a": torch.tensor([dividend, 5]).to(dtype)}
    names["b"] = torch.tensor([divisor, 2])
    for expression in EXPRESSIONS:
        with TranslationMode():
            translated = eval(expression, names)
        torch.testing.assert_close(translated, eval(expression, names), rtol=0, atol=0)


@built.EITHER_WAY
@pytest.mark.parametrize("exporter", list(export.EXPORTERS))
def test_the_plan_is_exact(project, monkeypatch, opened, exporter):
    monkeypatch.setattr(export, "EXPORTERS", {exporter: export.EXPORTERS[exporter]})
    body = (
        f"b = b.abs() % 9 + 1\nb = torch.where(a % 2 == 0, b, -b)\nreturn {', '.join(EXPRESSIONS)}"
    )
    inputs = {name: {"shape": ["batch"], "dtype": "int64"} for name in "ab"}
    path = modules.recipe(project, modules.forward(body, "a, b"), inputs, [{"batch": [1, 4, 16]}])
    project.run("build", path)
    a, b = np.random.default_rng(0).integers(-(10**15), 10**15, (2, 16))
    exec((project.folder / "net.py").read_text(), names := {})
    expected = names["Net"]()(torch.tensor(a), torch.tensor(b))
    actual = opened()({"a": a, "b": b})
    for index, expression in enumerate(EXPRESSIONS):
        np.testing.assert_array_equal(actual[f"output_{index}"], expected[index], expression)
