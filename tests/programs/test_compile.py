"""`trtbuild.compile` and `trtbuild.attach` give modules that are called as the originals are."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from torch import nn

import trtbuild
from support.programs import EITHER_WAY
from trtbuild import progress

pytestmark = pytest.mark.usefixtures("project")


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x, y, scale=1.0):
        return self.inner(x) * scale + y, len(x)


def near(actual, expected, tolerance=0.01):
    return 0 < (actual - expected).norm() / expected.norm() < tolerance


@EITHER_WAY
@torch.no_grad()
def test_a_compiled_module_is_called_as_the_original_is(emulate):
    model, x = Mixer().eval(), torch.randn(6, 8)
    calls = [(x[:2], x[:2]), {"x": x, "y": x}, (x, x, 2.0)]
    fast = trtbuild.compile(model, calls, precision="fp16", emulate=emulate)
    assert isinstance(fast, Mixer) and fast.inner is model.inner and "forward" not in vars(model)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    for rows in (3, 5, 3):
        result, count = fast(x[:rows], y=x[:rows])
        assert near(result, model(x[:rows], x[:rows])[0]) and count == rows
    assert near(fast(x, x, scale=2.0)[0], model(x, x, 2.0)[0])
    with pytest.raises(trtbuild.RecipeError, match="no profile covers batch=1"):
        fast(x[:1], x[:1])
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert other(x[:1], x[:1])[0].equal(model(x[:1], x[:1])[0])
    assert torch.compile(fast, backend="eager")(x, x)[0].equal(fast(x, x)[0])
    traced = torch.export.export(fast, (x, x + 1)).module()
    assert traced(-x, x)[0].equal(model(-x, x)[0])

    activities = []
    with progress.listening(lambda activity, *_: activities.append(activity)):
        trtbuild.compile(model, calls, precision="fp16", emulate=emulate)
    assert set(activities) == {"loading the model"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_stays_as_it_is_and_recipe_keys_widen_the_guess(dtype):
    model, x = Mixer().eval().to(dtype), torch.randn(9, 8, dtype=dtype)
    fast = trtbuild.compile(model, [x[:2], x[:2]], profiles={"batch": [1, 2, 9]}, emulate=True)
    result = fast(x, x)[0]
    assert result.dtype == model.inner.weight.dtype == dtype
    assert torch.allclose(result, model(x, x)[0], atol=0.05)


@EITHER_WAY
def test_a_build_from_a_checkpoint_attaches_to_the_model_in_fp16(project, emulate):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=30, intermediate_size=16, **sizes)
    transformers.BertModel(config).save_pretrained("bert")
    profiles = [{"batch": 2, "sequence": [2, 4, 8]}]
    trtbuild.build(project.recipe(model={"huggingface": "bert"}, profiles=profiles))
    model = transformers.BertModel.from_pretrained("bert", dtype=torch.half)
    ids = torch.arange(10).view(2, 5)
    batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    expected = model(**batch)
    assert trtbuild.attach(model, "build/net.json", emulate=emulate) is model
    actual = model(**batch)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert actual.pooler_output is actual["pooler_output"]
    assert near(actual.last_hidden_state, expected.last_hidden_state)
    assert model(**batch, return_dict=False)[1].equal(actual.pooler_output)
    del model.forward
    assert model(**batch).last_hidden_state.equal(expected.last_hidden_state)
    with pytest.raises(trtbuild.RecipeError, match="weights of BertModel differ"):
        trtbuild.attach(transformers.BertModel(config), "build/net.json")


def test_an_output_far_below_its_usual_size_is_no_false_alarm():
    torch.manual_seed(0)
    model, x = nn.Linear(64, 1).eval().requires_grad_(False), torch.randn(8, 1, 64)
    fast = trtbuild.compile(model, list(x), precision="fp16", emulate=True)
    on_the_boundary = x[0] - (model(x[0]) - 1e-4) * model.weight / model.weight.square().sum()
    assert not near(fast(on_the_boundary), model(on_the_boundary))
    assert fast(on_the_boundary).abs() < 0.01


@pytest.mark.parametrize(
    ("model", "calls", "keys", "said"),
    [
        (print, [torch.ones(1)], {}, "not a torch.nn.Module"),
        (nn.ReLU(), [], {}, "`calls` is empty"),
        (nn.ReLU(), [torch.ones(1)], {"precison": "fp16"}, "did you mean `precision`"),
        (nn.Dropout(), [torch.ones(99)], {}, "call eval"),
        (nn.ReLU(inplace=True), [-torch.ones(1)], {}, "in place"),
        (nn.ReLU(), [("text",)], {}, "takes no tensor"),
    ],
)
def test_a_wrong_use_is_named(model, calls, keys, said):
    with pytest.raises(trtbuild.TrtbuildError, match=said):
        trtbuild.compile(model, calls, **keys)
