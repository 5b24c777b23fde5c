"""Ground-truth masks of a batch, stored as crops in one flat buffer.

Shape legend:
    B: number of images in the batch
    G: number of ground-truth objects per image, including padding
    M: number of masks that are sampled
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from d2agri.structures import Mask


def _compute_interpolation_taps(start: Tensor, end: Tensor, num_cells: int) -> tuple[Tensor, Tensor]:
    """Compute the source pixels for linear interpolation at the centers of equal cells along one axis.

    Args:
        start: (M, 1) start of the first cell, in pixels.
        end: (M, 1) end of the last cell, in pixels.
        num_cells: Number of cells.

    Returns:
        indices: (M, 2 * num_cells) the lower pixel of every cell, followed by the upper pixel of every cell.
        upper_weights: (M, num_cells) the weight of the upper pixel.
    """
    cell_centers = (torch.arange(num_cells, device=start.device) + 0.5) / num_cells
    positions = start + cell_centers * (end - start) - 0.5
    lower = positions.floor()
    indices = torch.cat([lower, lower + 1], dim=1).long()
    return indices, positions - lower


class MaskTargets(NamedTuple):
    """Binary masks, each cropped to its object. In a dense scene, that takes 1% of the memory of full-size masks.

    Each crop has a one-pixel border of zeros, so clamping a coordinate to the crop reads 0 outside of the object.
    """

    pixels: Tensor  # (total area,) bool: the concatenated crops, each in row-major order
    windows: Tensor  # (B, G, 5) left, top, width and height of each crop, and its offset in `pixels`

    @classmethod
    def from_masks(cls, masks_per_image: Sequence[Sequence[Mask]], max_objects: int) -> MaskTargets:
        """Pack the masks of a batch.

        Args:
            masks_per_image: The masks of each image.
            max_objects: G.
        """
        total_area = sum((mask.width + 2) * (mask.height + 2) for masks in masks_per_image for mask in masks)
        # Element 0 is a zero. It is the 1 x 1 crop of all padding objects.
        pixels = np.zeros(1 + total_area, dtype=bool)
        windows = np.tile(np.array([0, 0, 1, 1, 0]), (len(masks_per_image), max_objects, 1))
        offset = 1
        for image_windows, masks in zip(windows, masks_per_image, strict=True):
            for window, mask in zip(image_windows, masks, strict=False):
                width = mask.width + 2
                height = mask.height + 2
                window[:] = (mask.x - 1, mask.y - 1, width, height, offset)
                crop = pixels[offset : offset + width * height].reshape(height, width)
                crop[1:-1, 1:-1] = mask.pixels
                offset += width * height
        return cls(torch.from_numpy(pixels), torch.from_numpy(windows))

    def gather_pixels(self, batch_indices: Tensor, gt_indices: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """Read masks on grids of integer image coordinates. The leading dimensions are broadcast.

        Args:
            batch_indices: (...) image of each mask.
            gt_indices: (...) index of each mask within its image.
            y: (..., height) rows to read.
            x: (..., width) columns to read.

        Returns:
            (..., height, width) bool.
        """
        left, top, width, height, offset = self.windows[batch_indices, gt_indices].split(1, dim=-1)
        rows = (y - top).clamp(min=0).minimum(height - 1)
        columns = (x - left).clamp(min=0).minimum(width - 1)
        row_offsets = offset + rows * width
        return self.pixels[row_offsets[..., None] + columns[..., None, :]]

    def crop_and_resize(
        self, batch_indices: Tensor, gt_indices: Tensor, boxes: Tensor, output_size: Sequence[int]
    ) -> Tensor:
        """Crop masks to boxes, and resize the crops by bilinear interpolation.

        Args:
            batch_indices: (M,) image of each mask.
            gt_indices: (M,) index of each mask within its image.
            boxes: (M, 4) as (x1, y1, x2, y2) in image pixels.
            output_size: (height, width) of the result.

        Returns:
            (M, height, width) float values in [0, 1].
        """
        x1, y1, x2, y2 = boxes.split(1, dim=1)
        y, bottom_weights = _compute_interpolation_taps(y1, y2, output_size[0])
        x, right_weights = _compute_interpolation_taps(x1, x2, output_size[1])
        taps = self.gather_pixels(batch_indices, gt_indices, y, x).float()
        top, bottom = taps.chunk(2, dim=1)
        left, right = top.lerp(bottom, bottom_weights[:, :, None]).chunk(2, dim=2)
        return left.lerp(right, right_weights[:, None])
