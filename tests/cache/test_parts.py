"""A model with parts in the user's own Python is divided again only when it has changed."""

import pytest

from trtbuild import api, frontends
from trtbuild.pipeline.exporting import fingerprints
from trtbuild.pipeline.reference.settings import ExportSettings

SPLIT = """
    import os, torch
    class Net(torch.nn.Module):
        def forward(self, x):
            return x * float(os.environ["GAIN"])
"""
GENERATOR = """
    import os, torch, transformers as hf
    class Head(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * float(os.environ["GAIN"])
    def Net():
        torch.manual_seed(0)
        model = {}
        model.lm_head = Head(16, 20)
        return model.eval()
"""
GPT2 = "hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))"
T5 = "hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=20, d_model=16, d_ff=16, num_layers=1))"
WITH_A_CACHE = {"kv_cache": {"length": 8}, "profiles": [{"sequence": [1, 2, 4]}]}
TOKENS = {"shape": ["batch", "sequence"], "dtype": "int64", "range": [0, 20]}
WITH_A_SPLIT = {
    "split": ["total"],
    "inputs": {"x": {"shape": ["n"]}},
    "profiles": [{"n": [1, 2, 4], "length": [1, 2, 4]}],
}


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        (SPLIT, WITH_A_SPLIT),
        (GENERATOR.format(GPT2), WITH_A_CACHE),
        (GENERATOR.format(T5), WITH_A_CACHE | {"inputs": {"input_ids": TOKENS}}),
    ],
    ids=["split", "decoder", "encoder and decoder"],
)
def test_its_fingerprint_follows_what_it_computes(project, monkeypatch, code, keys):
    project.write("model.py", code)
    recipe = api.load_recipe(project.recipe(model={"torch": "model.py:Net"}, **keys))
    found = []
    for gain in "223":
        monkeypatch.setenv("GAIN", gain)
        settings = ExportSettings.of(recipe)
        opened = frontends.open_generator if recipe.kv_cache else frontends.open_source
        of = fingerprints.of_generator_model if recipe.kv_cache else fingerprints.of_model
        with opened(settings) as model:
            found.append(of(model, settings))
    assert found[0] == found[1] != found[2]


def test_an_unchanged_decoder_comes_from_the_cache(project, redone, monkeypatch, tmp_path):
    monkeypatch.setenv("GAIN", "2")
    project.write("model.py", GENERATOR.format(GPT2))
    project.recipe(model={"torch": "model.py:Net"}, **WITH_A_CACHE)
    assert "graph" in redone(command="export")
    entries = set((tmp_path / "cache" / "entries").iterdir())
    assert redone(command="export") == []
    assert set((tmp_path / "cache" / "entries").iterdir()) == entries
