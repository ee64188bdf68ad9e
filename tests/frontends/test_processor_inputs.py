"""A plan takes every input that its tokenizer or processor makes and that changes the result."""

import numpy as np
import pytest
import torch
import transformers

from support import built, hub_models
from trtbuild import load_recipe
from trtbuild.frontends import open_source
from trtbuild.frontends.settings import SourceSettings
from trtbuild.records.ignored_inputs import ignored_inputs

PAIRS = ["the cat sat", "a red dog ran on the mat"], ["the dog", "a cat ran"]
PROFILES = [{"batch": [1, 2, 4], "sequence": [2, 8, 16]}]
IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"


def interface(project, folder="bert", **keys):
    """Return the shape of each input, and the ignored keys."""
    recipe = load_recipe(project.recipe(model={"huggingface": folder}, **keys))
    with open_source(SourceSettings.of(recipe)) as source:
        return {spec.name: spec.shape for spec in source.inputs}, ignored_inputs(source.metadata)


def logits(model, made):
    with torch.no_grad():
        return model(**{name: torch.tensor(each) for name, each in made.items()}).logits


@built.EITHER_WAY
def test_a_pair_is_given_as_the_tokenizer_makes_it(project, opened):
    model, tokenizer = hub_models.bert(transformers.BertForSequenceClassification)
    project.run("build", project.recipe(model={"huggingface": "bert"}, profiles=PROFILES))
    made = dict(tokenizer(*PAIRS, padding=True, return_tensors="np"))
    np.testing.assert_allclose(opened()(made)["logits"], logits(model, made), rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_engine_drops_a_key_that_changes_nothing(project):
    model, tokenizer = hub_models.bert(
        transformers.BertForSequenceClassification, type_vocab_size=1
    )
    project.run("build", project.recipe(model={"huggingface": "bert"}, profiles=PROFILES))
    made = dict(tokenizer(PAIRS[0], padding=True, return_tensors="np"))
    engine = built.engine()
    assert TYPES in made.keys() - engine.input_names
    np.testing.assert_allclose(engine(made)["logits"], logits(model, made), rtol=0.02, atol=0.02)


def test_the_other_inputs_follow_the_recipes_dimension_names(project):
    hub_models.bert(transformers.BertModel)
    shapes, ignored = interface(project, inputs={IDS: {"shape": ["rows", 8]}})
    assert (shapes, ignored) == (dict.fromkeys([IDS, MASK, TYPES], ("rows", 8)), set())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DistilBertModel", {}),
        ("BertModel", {"type_vocab_size": 1}),
        ("LlamaForCausalLM", {"num_key_value_heads": 2}),
    ],
)
def test_a_key_that_changes_nothing_is_no_binding_unless_it_is_listed(project, kind, settings):
    hub_models.bert(getattr(transformers, kind), **settings)
    shapes, ignored = interface(project)
    assert (list(shapes), ignored) == ([IDS, MASK], {TYPES})
    shapes, ignored = interface(project, inputs={TYPES: {}})
    assert (list(shapes), ignored) == ([IDS, MASK, TYPES], set())


def test_a_tokenizer_with_no_padding_token_still_has_a_mask(project):
    _, tokenizer = hub_models.bert(transformers.LlamaForCausalLM, num_key_value_heads=2)
    tokenizer.pad_token = None
    tokenizer.save_pretrained("bert")
    assert list(interface(project, inputs={IDS: {"shape": [1, 8]}})[0]) == [IDS, MASK]


def test_a_value_fills_the_whole_input(project):
    model, tokenizer = hub_models.bert(transformers.BertForSequenceClassification)
    inputs = {MASK: {"value": 1}, TYPES: {"value": 0}}
    path = project.recipe(model={"huggingface": "bert"}, profiles=PROFILES, inputs=inputs)
    assert [each["name"] for each in project.result("export", path)["bindings"]["inputs"]] == [IDS]
    made = {IDS: tokenizer(PAIRS[0][1], return_tensors="np")[IDS]}
    np.testing.assert_allclose(built.emulation()(made)["logits"], logits(model, made), atol=1e-4)


@pytest.mark.parametrize("has_mask", [True, False])
def test_an_audio_mask(project, has_mask):
    convolution = {"conv_dim": [8], "conv_stride": [50], "conv_kernel": [50]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    hub_models.bert(transformers.Wav2Vec2ForCTC, "audio", **convolution, **positions)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask).save_pretrained("audio")
    names = ["input_values", MASK] if has_mask else ["input_values"]
    assert interface(project, "audio")[0] == dict.fromkeys(names, ("batch", "samples"))


def test_a_pixel_mask_unless_the_plan_prepares_the_images(project):
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], out_features=["stage1"]
    )
    layers = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 16, "num_queries": 3}
    config = transformers.DetrConfig(backbone_config=backbone, init_std=0.5, **layers)
    transformers.DetrForObjectDetection(config).save_pretrained("detr")
    size = {"shortest_edge": 64, "longest_edge": 128}
    transformers.DetrImageProcessor(size=size).save_pretrained("detr")
    assert interface(project, "detr")[0]["pixel_mask"] == ("batch", "height", "width")
    preprocess = {"pixel_values": {"dtype": "uint8", "layout": "nhwc"}}
    assert list(interface(project, "detr", preprocess=preprocess)[0]) == ["pixel_values"]
