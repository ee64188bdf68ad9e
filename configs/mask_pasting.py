"""A form of torchvision's `paste_masks_in_image` with no loop over the boxes."""

import torch
from torch.nn import functional


def paste_masks(
    masks: torch.Tensor, boxes: torch.Tensor, img_shape: tuple[int, int], padding: int = 1
) -> torch.Tensor:
    """Resize every mask into its box at once. A bilinear resize is one matmul for each axis."""
    side = int(masks.shape[-1]) + 2 * padding
    growth, cells = side / (side - 2 * padding), torch.arange(side).float()

    def weights(low: torch.Tensor, high: torch.Tensor, size: int) -> torch.Tensor:
        """Return how much each cell of a mask gives to each pixel along one axis of the image."""
        centre, half = (high + low) * 0.5, (high - low) * 0.5 * growth
        first, last = (centre - half).long().float(), (centre + half).long().float()
        pixels = torch.arange(size).float().view(1, -1, 1)
        source = (pixels - first + 0.5) * side / (last - first + 1).clamp(min=1) - 0.5
        is_inside = (pixels >= first) & (pixels <= last)
        return (1 - (source.clamp(0, side - 1) - cells).abs()).clamp(min=0) * is_inside

    left, top, right, bottom = boxes[:, None, None, None].unbind(-1)
    rows, columns = weights(top, bottom, img_shape[0]), weights(left, right, img_shape[1])
    return rows @ functional.pad(masks, (padding,) * 4) @ columns.transpose(2, 3)
