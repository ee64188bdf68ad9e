"""A merged PEFT or LoRA adapter computes what the library's own unmerged model does."""

import json
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
import transformers

from support import hub_models
from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.loading.load import load_model
from trtbuild.recipe import load_recipe

peft = pytest.importorskip("peft")
TOKENS = torch.arange(6)[None]


def merged(project, **model):
    with load_model(SourceSettings.of(load_recipe(project.recipe(model=model)))) as loaded:
        assert not loaded.missing
        return loaded.module.eval()


def lora(*layers, **options):
    return peft.LoraConfig(
        r=2, lora_alpha=8, target_modules=list(layers), init_lora_weights=False, **options
    )


def saved(base, config):
    tuned = peft.get_peft_model(base, config).eval()
    tuned.peft_config["default"].base_model_name_or_path = "bert"
    tuned.save_pretrained(
        "adapter", save_embedding_layers=base.config.vocab_size > len(hub_models.WORDS)
    )
    return tuned


def test_an_adapter_brings_its_base_model_class_head_and_tokenizer(project):
    hub_models.bert(transformers.BertModel)
    base = transformers.BertForSequenceClassification.from_pretrained("bert", num_labels=5)
    tuned = saved(base, lora("value", task_type="SEQ_CLS"))
    torch.testing.assert_close(merged(project, huggingface="adapter")(TOKENS)[0], tuned(TOKENS)[0])
    project.write("texts.txt", "the cat sat\na dog ran on a mat")
    keys = {"profiles": [{"batch": 1, "sequence": 6}], "data": {"text": "texts.txt"}}
    manifest = project.result("export", project.recipe(model={"huggingface": "adapter"}, **keys))
    assert {"../adapter/adapter_model.safetensors", "../bert/model.safetensors"} <= {
        *manifest["sources"]
    }


def test_added_tokens_and_tied_embeddings_merge_exactly(project):
    base, _ = hub_models.bert(transformers.BertForMaskedLM)
    base.resize_token_embeddings(20)
    tuned = saved(base, lora("word_embeddings"))
    module = merged(project, huggingface="bert", adapter="adapter")
    torch.testing.assert_close(module(TOKENS)[0], tuned(TOKENS)[0], atol=1e-4, rtol=1e-4)


def test_an_adapter_of_another_model_is_refused(project):
    saved(hub_models.bert(transformers.BertModel, num_hidden_layers=2)[0], lora("value"))
    hub_models.bert(transformers.BertModel)
    with pytest.raises(RecipeError, match=r"does not fit BertModel: .*layer\.1"):
        merged(project, huggingface="adapter")


@pytest.fixture
def unet(project):
    torch.manual_seed(0)
    module = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    ).eval()
    module.save_pretrained("sd/unet")
    parts = {
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "scheduler": ["diffusers", "PNDMScheduler"],
    }
    project.write("sd/model_index.json", json.dumps(parts))
    return module


@pytest.mark.parametrize("writer", ["pipeline", "model", "kohya"])
def test_a_diffusers_lora_keeps_its_alpha_and_takes_a_scale(project, unet, writer):
    unet.add_adapter(config := lora("to_q", "to_v"))
    state = peft.get_peft_model_state_dict(unet)
    if writer == "pipeline":
        diffusers.StableDiffusionPipeline.save_lora_weights(
            name := "lora", state, unet_lora_adapter_metadata=config.to_dict()
        )
    elif writer == "model":
        unet.save_lora_adapter(name := "lora")
    else:
        tensors = {}
        for key, tensor in state.items():
            layer, side = key.split(".lora_")
            layer = f"lora_unet_{layer.replace('.', '_')}"
            tensors[f"{layer}.lora_{'down' if side[0] == 'A' else 'up'}.weight"] = tensor
            tensors[f"{layer}.alpha"] = torch.tensor(8.0)
        safetensors.torch.save_file(tensors, name := "style.safetensors")
    adapter = {"name": name, "scale": 0.5}
    module = merged(project, diffusers="sd", args={"subfolder": "unet"}, adapter=adapter)
    unet.set_adapters("default", 0.5)
    inputs = torch.randn(1, 4, 8, 8), 3, torch.randn(1, 5, 8)
    torch.testing.assert_close(module(*inputs)[0], unet(*inputs)[0], atol=1e-4, rtol=1e-4)


def test_a_lora_needs_its_base_and_all_its_layers(project, unet):
    unet.add_adapter(lora("to_q"))
    state = peft.get_peft_model_state_dict(unet)
    state |= {name.replace("mid_block", "absent"): each.clone() for name, each in state.items()}
    diffusers.StableDiffusionPipeline.save_lora_weights("lora", state)
    with pytest.raises(RecipeError, match="diffusers: BASE"):
        merged(project, diffusers="lora")
    with pytest.raises(RecipeError, match="does not fit UNet2DConditionModel"):
        merged(project, diffusers="sd", args={"subfolder": "unet"}, adapter="lora")


def test_the_parts_of_a_pipeline_are_named(project, unet):
    with pytest.raises(RecipeError, match="unet, vae, text_encoder\n"):
        merged(project, diffusers="sd")
    project.run("init", "sd")
    assert (
        "model: {huggingface: sd, args: {subfolder: text_encoder}}" in Path("sd.yaml").read_text()
    )
