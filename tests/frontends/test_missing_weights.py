"""An output that depends on weights which the checkpoint lacks is refused."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from support import hub_models
from trtbuild import load_recipe
from trtbuild.data.generated import generate
from trtbuild.errors import RecipeError
from trtbuild.frontends import open_source
from trtbuild.frontends.settings import SourceSettings

CLASSIFIER = {"huggingface": "bert", "class": "AutoModelForSequenceClassification"}


def run(project, model, **keys):
    with open_source(SourceSettings.of(load_recipe(project.recipe(model=model, **keys)))) as source:
        return source.run(generate(source.inputs, {"batch": 2, "sequence": 4}, seed=0))


def remove(path, prefix):
    state = safetensors.torch.load_file(path)
    kept = {name: each for name, each in state.items() if not name.startswith(prefix)}
    assert len(kept) < len(state)
    safetensors.torch.save_file(kept, path, metadata={"format": "pt"})


def test_a_head_that_was_never_trained(project):
    hub_models.bert(transformers.BertModel)
    with pytest.raises(RecipeError, match="no weights for classifier, so logits would be random"):
        run(project, CLASSIFIER)


def test_a_head_of_another_size(project):
    hub_models.bert(transformers.BertForSequenceClassification)
    with pytest.raises(RecipeError, match="no weights for classifier"):
        run(project, CLASSIFIER | {"args": {"num_labels": 5, "ignore_mismatched_sizes": True}})


def test_a_weights_file_can_bring_the_head(project):
    hub_models.bert(transformers.BertModel)
    trained, _ = hub_models.bert(transformers.BertForSequenceClassification, "trained")
    torch.save(trained.state_dict(), "trained.pt")
    found = run(project, CLASSIFIER | {"weights": "trained.pt"})
    np.testing.assert_array_equal(
        found["logits"], run(project, {"huggingface": "trained"})["logits"]
    )
    with pytest.raises(RecipeError, match="no weights for classifier"):
        run(project, CLASSIFIER | {"weights": {"file": "trained.pt", "ignore": "classifier"}})


def test_a_missing_pooler_counts_only_if_its_output_is_chosen(project):
    hub_models.bert(transformers.BertForMaskedLM)
    model = {"huggingface": "bert", "class": "AutoModel"}
    with pytest.raises(
        RecipeError, match=r"(?s)pooler_output would.*outputs: \[last_hidden_state\]"
    ):
        run(project, model)
    found = run(project, model, outputs=["last_hidden_state"])
    assert np.isfinite(found["last_hidden_state"]).all()
    assert list(run(project, {"sentence_transformers": "bert"})) == ["sentence_embedding"]


def test_sentence_transformers(project):
    hub_models.bert(transformers.BertModel)
    remove("bert/model.safetensors", "encoder.layer.0.output.dense")
    with pytest.raises(RecipeError, match=r"layer\.0\.output\.dense, so sentence_embedding"):
        run(project, {"sentence_transformers": "bert"})


def test_diffusers(project):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"sample_size": 8, "block_out_channels": [8], "norm_num_groups": 4}
    diffusers.UNet2DModel(**blocks, **sizes, layers_per_block=1).save_pretrained("unet")
    remove("unet/diffusion_pytorch_model.safetensors", "conv_out")
    with pytest.raises(RecipeError, match="no weights for conv_out"):
        run(project, {"diffusers": "unet"})


def test_a_decoder(project):
    settings = {"tie_word_embeddings": False, "num_key_value_heads": 2}
    hub_models.bert(transformers.LlamaModel, "llama", **settings)
    model = {"huggingface": "llama", "class": "AutoModelForCausalLM"}
    path = project.recipe(model=model, kv_cache={"length": 8})
    assert "no weights for lm_head" in project.error("export", path, exits=2)


def test_timm(project):
    timm = pytest.importorskip("timm")
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), "timm.safetensors")
    args = {"pretrained_cfg_overlay": {"file": "timm.safetensors"}}
    with pytest.raises(RecipeError, match="no weights for fc"):
        run(project, {"timm": "test_resnet", "args": args | {"num_classes": 7}})
    features = run(project, {"timm": "test_resnet", "args": args | {"num_classes": 0}})
    assert features["output"].shape == (2, 96)
