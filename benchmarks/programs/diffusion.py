"""Text to image with Stable Diffusion 1.5's architecture, and seeded random weights."""

import argparse
import time

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("--small", action="store_true", help="a tenth of the width, for a CPU")
parser.add_argument("--compile", action="store_true", help="put the denoiser under torch.compile")
options = parser.parse_args()
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
width, text, side, steps = (32, 64, 128, 4) if options.small else (320, 768, 512, 20)

torch.manual_seed(0)
letters = "abcdefghijklmnopqrstuvwxyz"
words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{each}</w>" for each in letters)]
pipe = StableDiffusionPipeline(
    vae=AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32, 32, 64, 64] if options.small else [128, 256, 512, 512],
        layers_per_block=2,
    ).eval(),
    text_encoder=CLIPTextModel(
        CLIPTextConfig(
            hidden_size=text,
            intermediate_size=4 * text,
            num_attention_heads=text // 64,
            bos_token_id=0,
            eos_token_id=1,
        )
    ).eval(),
    tokenizer=CLIPTokenizer({w: i for i, w in enumerate(words)}, [], model_max_length=77),
    unet=UNet2DConditionModel(
        sample_size=64,
        block_out_channels=[width, 2 * width, 4 * width, 4 * width],
        cross_attention_dim=text,
    ).eval(),
    scheduler=DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
    ),
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
).to(device, dtype)
pipe.set_progress_bar_config(disable=True)
if options.compile:
    pipe.unet = torch.compile(pipe.unet)

for prompt in ("a cat", "a red bridge", "two boats at sea") * 2:
    started = time.perf_counter()
    noise = torch.Generator().manual_seed(1)
    images = pipe(prompt, side, side, steps, generator=noise, output_type="np").images
    print(f"round: {time.perf_counter() - started:.4f} s", flush=True)
np.save("result.npy", images)
