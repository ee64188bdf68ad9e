import pytest

from support.graphs import graph, model, normal
from support.project import statuses
from support.rewriting import assert_untouched

WEIGHTS = {"w": normal(1, 12, 3, scale=0.3), "r": normal(1, 12, 4, scale=0.3)}


def text(dtype, first):
    return f"""({dtype}[n, 5, 3] x) => (float[5, 1, n, 4] y) {{
        a = {first}(x)
        steps = Transpose<perm=[1, 0, 2]>(a) y = GRU<hidden_size=4>(steps, w, r) }}"""


def test_a_cast_is_kept_from_the_loop(rewriting):
    rewriting("widened_steps", graph(text("float16", "Cast<to=1>"), **WEIGHTS))


def test_steps_that_were_never_in_16_bits_are_left():
    assert_untouched("widened_steps", graph(text("float", "Tanh"), **WEIGHTS))


@pytest.mark.parametrize("engine", ["built", pytest.param("passed", marks=pytest.mark.gpu)])
def test_a_gru_builds_in_a_bf16_model(project, engine):
    keys = {"precision": "bf16", "profiles": {"n": [1, 2, 4]}}
    manifest = project.result(
        "build", project.onnx_recipe(model(text("float", "Tanh"), **WEIGHTS), **keys)
    )
    assert [each["op"] for each in manifest["precision"]["kept"]] == ["GRU"]
    assert engine == "built" or statuses(manifest)["engine"] == engine
