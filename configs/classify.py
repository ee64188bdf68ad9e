"""A plain torch program, to try `trtbuild record` and `trtbuild run` on."""

import torch
from torch import nn


class Classifier(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.append(nn.Linear(16, 10))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Classifier().to(device).eval()
with torch.no_grad():
    for batch in (1, 4, 4, 8):
        print(model(torch.rand(batch, 3, 64, 64).to(device)).argmax(1).tolist())
