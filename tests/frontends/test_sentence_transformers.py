"""A sentence-transformers plan gives what `encode` gives, with prompts."""

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer, models

from support import built, hub_models
from trtbuild import load_recipe
from trtbuild.errors import ModelError, RecipeError
from trtbuild.frontends import open_source
from trtbuild.frontends.settings import SourceSettings

TEXTS = ["the cat sat", "a red dog ran on the mat", "a dog"]
PROMPTS = {"query": "a red mat ", "document": "the "}
PROFILES = [{"batch": [1, 2, 4], "sequence": [2, 8, 16]}]


def saved(*, include_prompt=True, pooling="mean", side="right", **options):
    hub_models.bert(transformers.BertModel)
    first = models.Transformer("bert", max_seq_length=16)
    first.tokenizer.padding_side = side
    layers = [first, models.Pooling(16, pooling, include_prompt=include_prompt), models.Normalize()]
    model = SentenceTransformer(modules=layers, device="cpu", **options)
    model.save("st", create_model_card=False)
    return model


def recipe(project, args=None, **keys):
    model = {"sentence_transformers": "st", "args": args}
    return project.recipe(model=model, **{"profiles": PROFILES} | keys)


def tokens(model, prompt):
    texts = [prompt + text for text in TEXTS]
    return dict(model.tokenizer(texts, padding=True, return_tensors="np"))


def embedded(path, inputs):
    with open_source(SourceSettings.of(load_recipe(path))) as source:
        return source.run(inputs)["sentence_embedding"]


@built.EITHER_WAY
def test_pooling_leaves_out_the_default_prompt(project, opened):
    model = saved(
        include_prompt=False, prompts={"query": "a red mat "}, default_prompt_name="query"
    )
    manifest = project.result("build", recipe(project))
    found = opened()(tokens(model, manifest["metadata"]["prompt"]))["sentence_embedding"]
    np.testing.assert_allclose(found, model.encode(TEXTS), atol=3e-3)


def test_the_caller_can_pass_the_length_of_each_prompt(project):
    model = saved(include_prompt=False, prompts=PROMPTS)
    project.run("export", recipe(project, inputs={"prompt_length": {}}))
    for name, prompt in PROMPTS.items():
        lengths = {"prompt_length": np.full(len(TEXTS), 1 + len(prompt.split()))}
        found = built.emulation()(tokens(model, prompt) | lengths)["sentence_embedding"]
        np.testing.assert_allclose(found, model.encode(TEXTS, prompt_name=name), atol=1e-5)


@pytest.mark.parametrize("pooling", ["mean", "max", "cls", "lasttoken"])
def test_the_recipe_picks_one_of_several_prompts(project, pooling):
    model = saved(include_prompt=False, pooling=pooling, prompts=PROMPTS, truncate_dim=8)
    path = recipe(project, {"default_prompt_name": "document", "truncate_dim": 8})
    expected = model.encode(TEXTS, prompt_name="document")
    np.testing.assert_allclose(embedded(path, tokens(model, "the ")), expected, atol=1e-5)


def test_padding_on_the_left(project):
    model = saved(include_prompt=False, side="left", prompts=PROMPTS)
    found = embedded(recipe(project, {"default_prompt_name": "query"}), tokens(model, "a red mat "))
    np.testing.assert_allclose(found, model.encode(TEXTS, prompt_name="query"), atol=1e-5)


@pytest.mark.parametrize("default", [None, "query"])
def test_an_open_choice_of_prompt_is_refused(project, default):
    model = saved(include_prompt=False, prompts=PROMPTS, default_prompt_name=default)
    with pytest.raises(RecipeError, match=r"(?s)leaves out the prompt.*default_prompt_name"):
        embedded(recipe(project), {})
    found = embedded(recipe(project, inputs={"prompt_length": {"value": 0}}), tokens(model, ""))
    np.testing.assert_allclose(found, model.encode(TEXTS, prompt=""), atol=1e-5)


def test_a_profile_past_max_seq_length_is_refused(project):
    model, longer = saved(), [{"batch": 3, "sequence": [2, 8, 17]}]
    error = project.error("export", recipe(project, profiles=longer), exits=2)
    assert "max_seq_length of 16" in error
    assert "net.yaml:" in error
    raised = recipe(project, {"processor_kwargs": {"model_max_length": 17}}, profiles=longer)
    np.testing.assert_allclose(embedded(raised, tokens(model, "")), model.encode(TEXTS), atol=1e-5)


def test_a_model_whose_encode_does_more_is_refused(project, monkeypatch):
    saved()
    encode = SentenceTransformer.encode
    monkeypatch.setattr(SentenceTransformer, "encode", lambda *a, **k: encode(*a, **k) * 2)
    with pytest.raises(ModelError, match="do not give what `encode` gives"):
        embedded(recipe(project), {})
