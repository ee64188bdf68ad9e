"""The benchmarks' models, with seeded random weights, and a recipe for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf
from torch import nn

PROFILE = {"batch": [1, 16, 32], "length": [8, 128, 512]}
TOKENS = {
    "input_ids": {"shape": ["batch", "length"], "dtype": "int64", "range": [0, 30000]},
    "attention_mask": {"shape": ["batch", "length"], "dtype": "int64", "range": [0, 2]},
}
LATENTS = {
    "sample": {"shape": ["batch", 4, 32, 32]},
    "timestep": {"shape": ["batch"], "dtype": "int64", "range": [0, 1000]},
    "encoder_hidden_states": {"shape": ["batch", 77, 512]},
}


def _images(side: int) -> dict[str, Any]:
    return {"pixel_values": {"shape": ["batch", 3, side, side]}}


@dataclass(frozen=True)
class Architecture:
    make: Callable[..., nn.Module]
    inputs: dict[str, Any]
    output: str
    config: dict[str, Any] = field(default_factory=dict)


def _stock(kind: str, head: str) -> Callable[..., nn.Module]:
    return lambda **config: getattr(hf, kind + head)(getattr(hf, f"{kind}Config")(**config))


def _classifier(kind: str, **config: Any) -> Architecture:
    make = _stock(kind, "ForImageClassification")
    return Architecture(make, _images(224), "logits", {"num_labels": 1000, **config})


def _text(kind: str, head: str = "Model", **config: Any) -> Architecture:
    return Architecture(_stock(kind, head), TOKENS, "last_hidden_state", config)


def _unet(**config: Any) -> nn.Module:
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=(128, 256),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=4,
        layers_per_block=1,
        cross_attention_dim=512,
        **config,
    )


def _detr(**config: Any) -> nn.Module:
    backbone = hf.ResNetConfig(
        layer_type="basic",
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        out_features=["stage4"],
    )
    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **config))


TUNED_ON = {
    "resnet50": _classifier("ResNet"),
    "convnext": _classifier("ConvNext", layer_scale_init_value=0.2),
    "mobilenet": _classifier("MobileNetV2"),
    "swin": _classifier("Swin"),
    "segformer": Architecture(
        _stock("Segformer", "ForSemanticSegmentation"), _images(512), "logits", {"num_labels": 19}
    ),
    "unet": Architecture(_unet, LATENTS, "sample"),
    "bert": _text("Bert"),
    "llama": _text(
        "Llama",
        num_hidden_layers=6,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    ),
}
HELD_OUT = {
    "regnet": _classifier("RegNet"),
    "detr": Architecture(
        _detr, _images(384), "logits", {"encoder_layers": 3, "decoder_layers": 3, "num_labels": 91}
    ),
    "whisper": Architecture(
        lambda **config: hf.WhisperModel(hf.WhisperConfig(**config)).encoder,
        {"input_features": {"shape": ["batch", 80, 3000]}},
        "last_hidden_state",
    ),
    "t5": _text("T5", "EncoderModel"),
}
"""No pass was written or chosen by looking at these."""
ARCHITECTURES = TUNED_ON | HELD_OUT


class OneOutput(nn.Module):
    """Every route exports or compiles this same module."""

    def __init__(self, model: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.model, self.names, self.output = model, list(architecture.inputs), architecture.output

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(**dict(zip(self.names, inputs, strict=True))), self.output)


@torch.no_grad()
def network(name: str, **config: Any) -> nn.Module:
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    model = OneOutput(architecture.make(**architecture.config | config), architecture).eval()
    for path, part in model.named_modules():
        # Training starts these at zero. At one, a random network amplifies every rounding.
        if path.endswith(("layer.2.normalization", "layer.3.normalization")):
            nn.init.constant_(part.weight, 0.2)
        if path.endswith(("1x1.normalization", "3x3.normalization")):
            nn.init.constant_(part.bias, 1.5)  # so does one that cuts off half of each channel
    for bias in (each for each in model.parameters() if each.ndim == 1 or not each.any()):
        bias += 0.02 * torch.randn_like(bias)  # zeros and ones would be folded away
    if norms := [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]:
        for norm in norms:  # with default statistics, activations grow as no trained model's do
            norm.train().momentum = None
        model(torch.randn(4, *architecture.inputs["pixel_values"]["shape"][1:]))
    return model.eval()


def recipe(name: str) -> dict[str, Any]:
    inputs = ARCHITECTURES[name].inputs
    used = {size for spec in inputs.values() for size in spec["shape"]}
    return {
        "model": {"torch": f"{__file__}:network", "args": {"name": name}},
        "inputs": inputs,
        "profiles": [{dimension: span for dimension, span in PROFILE.items() if dimension in used}],
        "precision": "fp16",
    }
