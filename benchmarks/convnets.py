"""Convolutional networks of kinds that transformers and diffusers do not have."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


class UNet3D(nn.Module):
    """A segmentation network for volumes, as in medical imaging."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.first = self._stage(1, widths[0], 1)
        self.down = nn.ModuleList(self._stage(a, b, 2) for a, b in pairwise(widths))
        steps = list(pairwise(reversed(widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in steps)
        self.merge = nn.ModuleList(self._stage(2 * b, b, 1) for _, b in steps)
        self.head = nn.Conv3d(widths[0], 4, 1)

    @staticmethod
    def _stage(before: int, after: int, stride: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width, step in ((before, stride), (after, 1)):
            layers += [nn.Conv3d(width, after, 3, step, 1), nn.InstanceNorm3d(after, affine=True)]
            layers.append(nn.LeakyReLU())
        return nn.Sequential(*layers)

    def forward(self, volume: torch.Tensor) -> torch.Tensor:
        x, skips = self.first(volume), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class VideoNet(nn.Module):
    """A residual video classifier, whose convolutions are factored into space and time."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv3d(3, 64, (1, 7, 7), (1, 2, 2), (0, 3, 3))
        widths = list(pairwise((64, 64, 128, 256)))
        self.down = nn.ModuleList(nn.Conv3d(a, b, 3, (1, 2, 2), 1) for a, b in widths)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv3d(width, width * 9 // 4, (1, 3, 3), padding=(0, 1, 1)),
                nn.ReLU(),
                nn.Conv3d(width * 9 // 4, width, (3, 1, 1), padding=(1, 0, 0)),
            )
            for _, width in widths
        )
        self.head = nn.Linear(256, 400)

    def forward(self, clip: torch.Tensor) -> torch.Tensor:
        x = self.stem(clip).relu()
        for down, block in zip(self.down, self.blocks, strict=True):
            x = down(x).relu()
            x = (x + block(x)).relu()
        return self.head(x.mean((2, 3, 4)))


class _DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.grow = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32, 3, padding=1) for i in range(4))
        self.close = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        maps = [x]
        for grow in self.grow:
            maps.append(functional.leaky_relu(grow(torch.cat(maps, 1)), 0.2))
        return x + 0.2 * self.close(torch.cat(maps, 1))


def dense_upscaler() -> nn.Module:
    """Return a super-resolution network of dense blocks, like ESRGAN."""
    layers = [nn.Conv2d(3, 64, 3, padding=1), *(_DenseBlock() for _ in range(4))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


class _ChannelAttentionBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(64, 4, 1), nn.ReLU(), nn.Conv2d(4, 64, 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change = self.body(x)
        return x + change * self.gate(change).sigmoid()


def shuffling_upscaler() -> nn.Module:
    """Return a super-resolution network with channel attention and pixel shuffles, like RCAN."""
    layers = [nn.Conv2d(3, 64, 3, padding=1), *(_ChannelAttentionBlock() for _ in range(6))]
    for _ in range(2):
        layers += [nn.Conv2d(64, 256, 3, padding=1), nn.PixelShuffle(2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


class FlowNet(nn.Module):
    """A coarse-to-fine optical flow network, which warps one frame's features at each level."""

    def __init__(self, widths: tuple[int, ...] = (3, 32, 64, 96)) -> None:
        super().__init__()
        self.pyramid = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.PReLU(b), nn.Conv2d(b, b, 3, 1, 1))
            for a, b in pairwise(widths)
        )
        self.refine = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(2 * width + 2, 96, 3, 2, 1),
                nn.PReLU(96),
                nn.ConvTranspose2d(96, 64, 4, 2, 1),
                nn.PReLU(64),
                nn.ConvTranspose2d(64, 2, 4, 2, 1),
            )
            for width in reversed(widths[1:])
        )

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        levels = []
        for level in self.pyramid:
            first, second = level(first), level(second)
            levels.append((first, second))
        flow = torch.zeros_like(first[:, :2])
        for refine, (first, second) in zip(self.refine, reversed(levels), strict=True):
            change = refine(torch.cat([first, self._warped(second, flow), flow], 1))
            flow = functional.interpolate(flow, scale_factor=2, mode="bilinear") + change
        return flow

    @staticmethod
    def _warped(features: torch.Tensor, flow: torch.Tensor) -> torch.Tensor:
        axes = [torch.linspace(-1, 1, size, device=flow.device) for size in flow.shape[:1:-1]]
        grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), 2).to(flow.dtype)
        moved = grid + 0.05 * flow.permute(0, 2, 3, 1)
        return functional.grid_sample(features, moved, align_corners=True)
