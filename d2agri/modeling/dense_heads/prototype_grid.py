"""Conversions between the pixels of the network input and the cells of YOLACT's prototype grid.

Shape legend:
    Hp, Wp: height and width of the prototypes

Boxes are (x1, y1, x2, y2), and sizes are (height, width).
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def size_to_xy(size: Sequence[int], reference: Tensor) -> Tensor:
    """Convert (height, width) to a tensor (width, height) with the dtype and device of `reference`.

    `torch.tensor` would turn symbolic sizes into constants of an exported graph.
    """
    height, width = size
    return torch.stack([reference.new_full((), width), reference.new_full((), height)])


def scale_boxes_to_grid(boxes: Tensor, grid_size: Sequence[int], input_size: Sequence[int]) -> Tensor:
    """Convert boxes (..., 4) from input pixels to the cells of a grid that spans the input."""
    scale = size_to_xy(grid_size, boxes) / size_to_xy(input_size, boxes)
    corners = boxes.unflatten(-1, (2, 2))
    return (corners * scale).flatten(-2)


def compute_crop_masks(boxes: Tensor, grid_size: Sequence[int]) -> Tensor:
    """Mark the cells whose centers lie within a box, after it is enlarged by one cell in each direction.

    Args:
        boxes: (..., 4) in cells.
        grid_size: (Hp, Wp).

    Returns:
        (..., Hp, Wp) bool.
    """
    y = torch.arange(grid_size[0], device=boxes.device) + 0.5
    x = torch.arange(grid_size[1], device=boxes.device) + 0.5
    row_mask = (y > boxes[..., 1:2] - 1) & (y < boxes[..., 3:4] + 1)
    column_mask = (x > boxes[..., 0:1] - 1) & (x < boxes[..., 2:3] + 1)
    return row_mask[..., :, None] & column_mask[..., None, :]
