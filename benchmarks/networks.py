"""The benchmarks' models, with seeded random weights, and a recipe for each."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import transformers as hf

IMAGES = {"pixel_values": {"shape": ["batch", 3, 224, 224]}}
TOKENS = {
    "input_ids": {"shape": ["batch", "length"], "dtype": "int64", "range": [0, 30000]},
    "attention_mask": {"shape": ["batch", "length"], "dtype": "int64", "range": [0, 2]},
}
TUNED_ON = ("resnet50", "bert", "vit")
HELD_OUT = ("regnet", "gpt2")


class Images(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        norms = [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = None
        if norms:  # with default statistics, activations grow as no trained model's do
            with torch.no_grad():
                model.train()(torch.randn(4, 3, 224, 224))
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixel_values).logits


class Tokens(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def network(name: str, **config: Any) -> torch.nn.Module:
    torch.manual_seed(0)
    model = _untrained(name, config)
    with torch.no_grad():  # biases of zero and gains of one would be folded away
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector += 0.02 * torch.randn_like(vector)
    return model


def _untrained(name: str, config: dict[str, Any]) -> torch.nn.Module:
    if name == "bert":
        return Tokens(hf.BertModel(hf.BertConfig(**config), add_pooling_layer=False))
    if name == "gpt2":
        return Tokens(hf.GPT2Model(hf.GPT2Config(use_cache=False, **config)))
    kind = {"resnet50": "ResNet", "regnet": "RegNet", "vit": "ViT"}[name]
    settings = getattr(hf, f"{kind}Config")(num_labels=1000, **config)
    model = getattr(hf, f"{kind}ForImageClassification")(settings)
    for path, part in model.named_modules():
        # Training starts these at zero. At one, a random network amplifies every rounding.
        if path.endswith(("layer.2.normalization", "layer.3.normalization")):
            torch.nn.init.constant_(part.weight, 0.2)
    return Images(model)


@cache
def on_gpu(name: str) -> torch.nn.Module:
    return network(name).cuda()


def recipe(name: str) -> dict[str, Any]:
    """One profile for single requests, and one for batches."""
    is_text = name in ("bert", "gpt2")
    length = {"length": [8, 128, 512]} if is_text else {}
    return {
        "model": {"torch": f"{__file__}:network", "args": {"name": name}},
        "inputs": TOKENS if is_text else IMAGES,
        "profiles": [{"batch": batch} | length for batch in ([1, 1, 8], [1, 32, 64])],
        "precision": "fp16",
        "verify": {"max_gflops": 30},
    }
