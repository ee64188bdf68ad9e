import pytest
import torch
import transformers

from support.project import statuses

SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


@pytest.mark.parametrize("family", ["Mixtral", pytest.param("GptOss", marks=pytest.mark.slow)])
def test_a_mixture_of_experts_equals_the_librarys_own_routing(project, family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        num_local_experts=4, num_experts_per_tok=2, initializer_range=0.3, **SIZES, **HEADS
    )
    transformers.AutoModel.from_config(config).save_pretrained("experts")
    profiles = [{"batch": 2, "sequence": [2, 4, 8]}]
    recipe = project.recipe(model={"huggingface": "experts"}, profiles=profiles)
    manifest = project.result("export", recipe)
    assert statuses(manifest)["export"] == "passed"
    assert "all 4 experts on every token" in str(manifest["warnings"])
