"""The benchmarks' models, with seeded random weights, and a recipe for each."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf
from torch import nn

from benchmarks import convnets

PROFILE = {"batch": [1, 16, 32], "length": [8, 128, 512]}
TOKENS = {
    "input_ids": {"shape": ["batch", "length"], "dtype": "int64", "range": [0, 30000]},
    "attention_mask": {"shape": ["batch", "length"], "dtype": "int64", "range": [0, 2]},
}
_STEPS = {"shape": ["batch"], "dtype": "int64", "range": [0, 1000]}
_SHALLOW = {"num_hidden_layers": 4}
LATENTS = {
    "sample": {"shape": ["batch", 4, 32, 32]},
    "timestep": _STEPS,
    "encoder_hidden_states": {"shape": ["batch", 77, 512]},
}


def _images(side: int) -> dict[str, Any]:
    return {"pixel_values": {"shape": ["batch", 3, side, side]}}


@dataclass(frozen=True)
class Architecture:
    make: Callable[..., nn.Module]
    inputs: dict[str, Any]
    output: str | None = None
    """The field of the model's result to return. None if it takes and returns plain tensors."""
    config: dict[str, Any] = field(default_factory=dict)


def _stock(kind: str, head: str) -> Callable[..., nn.Module]:
    return lambda **config: getattr(hf, kind + head)(getattr(hf, f"{kind}Config")(**config))


def _classifier(kind: str, **config: Any) -> Architecture:
    make = _stock(kind, "ForImageClassification")
    return Architecture(make, _images(224), "logits", {"num_labels": 1000, **config})


def _text(kind: str, head: str = "Model", **config: Any) -> Architecture:
    return Architecture(_stock(kind, head), TOKENS, "last_hidden_state", config)


def _shaped(**shapes: list[int]) -> dict[str, Any]:
    return {name: {"shape": ["batch", *shape]} for name, shape in shapes.items()}


def _speech(kind: str, inputs: dict[str, Any], **config: Any) -> Architecture:
    return Architecture(_stock(kind, "Model"), inputs, "last_hidden_state", config)


def _diffusers(kind: str) -> Callable[..., nn.Module]:
    return lambda **config: getattr(importlib.import_module("diffusers"), kind)(**config)


def _vae_decoder() -> nn.Module:
    return _diffusers("AutoencoderKL")(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[64, 128, 256],
    ).decoder


def _unet(**config: Any) -> nn.Module:
    return _diffusers("UNet2DConditionModel")(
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
    "unet3d": Architecture(convnets.UNet3D, _shaped(volume=[1, 32, 32, 32])),
    "video": Architecture(convnets.VideoNet, _shaped(clip=[3, 8, 112, 112])),
    "esrgan": Architecture(convnets.dense_upscaler, _images(48)),
    "rcan": Architecture(convnets.shuffling_upscaler, _images(64)),
    "flow": Architecture(convnets.FlowNet, _shaped(first=[3, 192, 256], second=[3, 192, 256])),
    "efficientnet": _classifier(
        "EfficientNet",
        width_coefficient=1.0,
        depth_coefficient=0.5,
        hidden_dim=1280,
        initializer_range=0.2,
    ),
    "mobilevit": _classifier("MobileViT", initializer_range=0.15),
    "vit": _classifier("ViT", **_SHALLOW),
    "vae": Architecture(_vae_decoder, _shaped(latents=[4, 24, 24])),
    "dit": Architecture(
        _diffusers("DiTTransformer2DModel"),
        _shaped(hidden_states=[4, 32, 32]) | {"timestep": _STEPS, "class_labels": _STEPS},
        "sample",
        {"num_layers": 6, "num_attention_heads": 12, "attention_head_dim": 64},
    ),
    "wav2vec2": _speech("Wav2Vec2", _shaped(input_values=[32000]), **_SHALLOW),
    "conformer": _speech(
        "Wav2Vec2Bert",
        _shaped(input_features=[200, 160]),
        hidden_size=512,
        intermediate_size=2048,
        num_attention_heads=8,
        **_SHALLOW,
    ),
    "hifigan": Architecture(
        lambda **config: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(**config)),
        _shaped(spectrogram=[48, 80]),
        config={"upsample_initial_channel": 256, "initializer_range": 0.04},
    ),
    "deberta": _text(
        "DebertaV2",
        hidden_size=768,
        intermediate_size=3072,
        num_attention_heads=12,
        vocab_size=30000,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        **_SHALLOW,
    ),
    "modernbert": _text("ModernBert", num_hidden_layers=6),
    "mixtral": _text(
        "Mixtral",
        hidden_size=512,
        intermediate_size=1024,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
        **_SHALLOW,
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
    "roformer": _text("RoFormer", use_cache=False, **_SHALLOW),
    "dpt": Architecture(
        _stock("DPT", "ForSemanticSegmentation"),
        _images(224),
        "logits",
        {"image_size": 224, "backbone_out_indices": [0, 1, 2, 3], "fusion_hidden_size": 128}
        | _SHALLOW,
    ),
    "dac": Architecture(
        lambda **config: hf.DacModel(hf.DacConfig(**config)).decoder,
        _shaped(codes=[1024, 24]),
        config={"decoder_hidden_size": 512},
    ),
    "pixart": Architecture(
        _diffusers("PixArtTransformer2DModel"),
        _shaped(hidden_states=[4, 32, 32], encoder_hidden_states=[64, 1152]) | {"timestep": _STEPS},
        "sample",
        {"num_layers": 4, "sample_size": 32},
    ),
}
"""No pass was written or chosen by looking at these."""
ARCHITECTURES = TUNED_ON | HELD_OUT


class OneOutput(nn.Module):
    """Wraps a model to take and return plain tensors. Every route exports or compiles this."""

    def __init__(self, model: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.model, self.names, self.output = model, list(architecture.inputs), architecture.output

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        if self.output is None:
            return self.model(*inputs)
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
