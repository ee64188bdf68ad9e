"""Defines the example model that ships with trtbuild: a small conv and attention classifier."""

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, classes: int, width: int = 64, heads: int = 2) -> None:
        super().__init__()
        self.heads = heads
        self.stem = nn.Sequential(
            nn.Conv2d(3, width // 2, 3, 2, 1),
            nn.BatchNorm2d(width // 2),
            nn.ReLU(),
            nn.Conv2d(width // 2, width, 4, 4),
        )
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, classes)

    def forward(self, image: Tensor) -> Tensor:
        tokens = self.stem(image).flatten(2).transpose(1, 2)
        packed = self.qkv(self.norm(tokens)).unflatten(2, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.head((tokens + mixed.transpose(1, 2).flatten(2)).mean(1))


def untrained(classes: int) -> Classifier:
    torch.manual_seed(0)
    return Classifier(classes).eval()
