"""YOLACT's anchor generator.

Shape legend:
    B: number of images in the batch
    Hi, Wi: height and width of the i-th pyramid level
    A: number of anchors per location
    N: total number of anchors, sum(Hi * Wi * A)
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class YolactAnchorGenerator(nn.Module):
    """Generates anchors whose centers are evenly spaced over the input.

    The spacing is the input size divided by the size of the level. Detectron2's generator uses the nominal stride,
    which differs if the input size is not a multiple of it.
    """

    anchor_shapes: Tensor  # (number of levels, A, 2) width and height

    def __init__(self, sizes: Sequence[Sequence[float]], aspect_ratios: Sequence[float]) -> None:
        """
        Args:
            sizes: For each level, the square roots of the anchor areas, in input pixels.
            aspect_ratios: Width / height ratios, each of which is combined with every size.
        """
        super().__init__()
        anchor_shapes = [
            [(size * ratio**0.5, size / ratio**0.5) for size in level_sizes for ratio in aspect_ratios]
            for level_sizes in sizes
        ]
        self.register_buffer("anchor_shapes", torch.tensor(anchor_shapes), persistent=False)

    @property
    def num_cell_anchors(self) -> int:
        """The number of anchors per location, A."""
        return self.anchor_shapes.shape[1]

    def forward(self, features: Sequence[Tensor], input_size: Sequence[int]) -> Tensor:
        """
        Args:
            features: One feature map (B, channels, Hi, Wi) per level.
            input_size: Height and width of the network input.

        Returns:
            (N, 4) anchors as (x1, y1, x2, y2) in input pixels, ordered by level, row, column and shape.
        """
        input_height, input_width = input_size
        anchors = []
        for feature, shapes in zip(features, self.anchor_shapes, strict=True):
            height, width = feature.shape[2:]
            y = (torch.arange(height, device=shapes.device) + 0.5) * input_height / height
            x = (torch.arange(width, device=shapes.device) + 0.5) * input_width / width
            centers = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)[:, :, None]  # (Hi, Wi, 1, 2)
            level_anchors = torch.cat([centers - shapes / 2, centers + shapes / 2], dim=3)  # (Hi, Wi, A, 4)
            anchors.append(level_anchors.flatten(0, 2))
        return torch.cat(anchors)
