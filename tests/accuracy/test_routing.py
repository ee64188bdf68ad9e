"""A router may pick another expert where its scores nearly tie, and nowhere else."""

import numpy as np
import pytest

from support import graphs
from support.graphs import ints, normal
from support.judging import cases_of, judge_case, problems
from support.precisions import Export
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.limits import Limits
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria

TOKENS = 24
CLEAR = np.float32([3, 1, 0, -2])
TIED = np.float32([3, 1, 0.999, -2])
LAYER = """
    p{n} = Softmax(logits{n})
    weights{n}, picks{n} = TopK(p{n}, two)
    experts{n} = Gather(table{n}, picks{n})
    row{n} = Unsqueeze(weights{n}, third)
    mixed{n} = MatMul(row{n}, experts{n})
    flat{n} = Squeeze(mixed{n}, third)
    sum{n} = Add(x{n}, flat{n})
    x{next} = MatMul(sum{n}, w{n})
"""


def mixture(pooled=False):
    """Two layers that each mix 2 of 4 experts. Their logits are inputs, so that tests set them."""
    tokens = f"batch, {TOKENS}"
    text = f"""(float[{tokens}, 16] x0, float[{tokens}, 4] logits0, float[{tokens}, 4] logits1)
        => (float[{"batch, 1" if pooled else tokens}, 16] y) {{
        {LAYER.format(n=0, next=1)} {LAYER.format(n=1, next=2)}
        y = {"ReduceMean(x2, second)" if pooled else "Identity(x2)"}
    }}"""
    weights = {f"table{n}": normal(4, 16, seed=n, scale=4) for n in range(2)}
    weights |= {f"w{n}": normal(16, 16, seed=2 + n, scale=0.25) for n in range(2)}
    return graphs.model(text, two=ints(2), second=ints(1), third=ints(2), **weights)


def feed(usual=CLEAR):
    logits = {f"logits{n}": np.tile(usual, (2, TOKENS, 1)) for n in range(2)}
    return {"x0": normal(2, TOKENS, 16), **logits}


def swapped(inputs, **tokens):
    """Return the inputs with the second and third experts' logits swapped at these tokens."""
    inputs = {name: values.copy() for name, values in inputs.items()}
    for name, places in tokens.items():
        inputs[name][places] = inputs[name][places][..., [0, 2, 1, 3]]
    return inputs


def case_and_run(inputs, pooled=False):
    graph = graphs.loaded(mixture(pooled))
    return cases_of(graph, inputs)[0], Session(graph)


def test_ties_may_go_either_way_for_any_token_in_any_layer():
    case, run = case_and_run(inputs := feed(TIED))
    actual = run(swapped(inputs, logits0=np.s_[:, ::2], logits1=np.s_[0, ::3]))
    (check,) = judge_case(case, actual, Limits(Precision.FP16, Criteria()))
    assert not check.problem and check.allowances == ("near tie",)
    assert check.error < 1e-3 < 0.05 < check.raw_error


def test_a_tie_is_found_behind_an_output_that_pools_the_tokens():
    inputs = feed()
    inputs["logits0"][:, 3:6] = TIED
    case, run = case_and_run(inputs, pooled=True)
    actual = run(swapped(inputs, logits0=np.s_[:, 4:6]))
    (check,) = judge_case(case, actual, Limits(Precision.FP16, Criteria()))
    assert not check.problem and check.error < 1e-3 < 0.01 < check.raw_error


@pytest.mark.parametrize("logits", [CLEAR, [3, 1, 0.95, -2]])
def test_an_expert_whose_score_does_not_tie_fails(logits):
    inputs = feed(TIED)
    inputs["logits0"][1, 5] = logits
    case, run = case_and_run(inputs)
    assert not problems(case, **run(swapped(inputs, logits0=np.s_[0])))
    assert "is off by" in problems(case, **run(swapped(inputs, logits0=np.s_[:])))


def test_small_probabilities_tie_only_if_their_logits_do():
    case, run = case_and_run(inputs := feed(np.float32([4, 0.1, 0, -2])))
    assert "is off by" in problems(case, **run(swapped(inputs, logits0=np.s_[:])))


def test_a_tie_excuses_only_the_expert_that_ties():
    case, run = case_and_run(inputs := feed(TIED))
    wrong = inputs | {"logits0": inputs["logits0"].copy()}
    wrong["logits0"][0, 7] = TIED[[0, 3, 2, 1]]
    assert "is off by" in problems(case, **run(wrong))


def test_a_tie_excuses_no_other_error_and_no_blend_of_both_experts():
    case, run = case_and_run(inputs := feed(TIED))
    other = run(swapped(inputs, logits0=np.s_[:]))["y"]
    assert "is off by" in problems(case, y=other * 1.02)
    assert "is off by" in problems(case, y=(other + case.expected["y"]) / 2)


def test_a_tie_that_fp16_breaks_the_other_way_keeps_no_layer_in_fp32(project):
    inputs = feed(np.float32([3, 1, 1.0001, -2]))
    np.savez(project.folder / "d.npz", **{n: np.tile(v, (4, 1, 1)) for n, v in inputs.items()})
    export = Export.of(project, mixture(), precision="fp16", data="d.npz")
    assert not export.report["trials"] and not export.report["kept"]
    outputs = [o for case in export.manifest["accuracy"][-2]["cases"] for o in case["outputs"]]
    assert any("near tie" in each["allowances"] and each["raw_error"] > 0.05 for each in outputs)
