"""Segment Anything with seeded random weights: one pass of the encoder, and one for each prompt."""

import argparse
import time

import numpy as np
import torch
from transformers import SamConfig, SamModel

parser = argparse.ArgumentParser()
parser.add_argument("--small", action="store_true", help="a narrow, shallow encoder, for a CPU")
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
side, vision = 1024, {}
if options.small:
    side = 256
    vision = {"hidden_size": 96, "num_hidden_layers": 4, "global_attn_indexes": [1, 3]}
    vision |= {"num_attention_heads": 3, "mlp_dim": 384, "window_size": 7}

torch.manual_seed(0)
config = SamConfig(
    vision_config=vision | {"image_size": side, "initializer_range": 0.02},
    prompt_encoder_config={"image_size": side},
)
model = SamModel(config).to(device).eval()

with torch.inference_mode():
    for _ in range(6):
        started = time.perf_counter()
        embedding = model.get_image_embeddings(torch.randn(1, 3, side, side).to(device))
        masks = []
        for count in (1, 2, 2, 4):
            points = side * torch.rand(1, 1, count, 2)
            labels = torch.ones(1, 1, count, dtype=torch.int64)
            output = model(
                image_embeddings=embedding,
                input_points=points.to(device),
                input_labels=labels.to(device),
            )
            masks.append(output.pred_masks.cpu().numpy())
        print(f"round: {time.perf_counter() - started:.4f} s", flush=True)
np.save("result.npy", np.stack(masks))
