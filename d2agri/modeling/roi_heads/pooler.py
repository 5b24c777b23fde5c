"""RoIAlign over all levels of a feature pyramid in a single operation.

Shape legend:
    B: number of images in the batch
    Hi, Wi: height and width of the i-th pyramid level
    M: number of boxes in the whole batch
    S: height and width of the output
    T: number of cells that one output bin reads along one axis, 2 * sampling_ratio
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The box size, in pixels, that is pooled from the canonical level.
CANONICAL_BOX_SIZE = 224


class PyramidPooler(nn.Module):
    """Equivalent to Detectron2's `ROIPooler` with ROIAlignV2 and a fixed sampling ratio.

    Each output bin is a weighted sum of T * T cells, which `embedding_bag` computes for all levels at once. Boxes are
    therefore not grouped by level, which would synchronize with the host. On a CPU, `embedding_bag` is also
    multithreaded and vectorized, unlike torchvision's `roi_align`.
    """

    strides: Tensor  # (number of levels,)

    def __init__(self, output_size: int, strides: Sequence[int], sampling_ratio: int, canonical_level: int = 4) -> None:
        """
        Args:
            output_size: S.
            strides: The stride of each level: consecutive powers of 2 in ascending order.
            sampling_ratio: Number of sample points along each axis of an output bin. Must be positive.
            canonical_level: Boxes of `CANONICAL_BOX_SIZE` are pooled from the level with stride 2^canonical_level.
        """
        super().__init__()
        self.output_size = output_size
        self.sampling_ratio = sampling_ratio
        min_level = strides[0].bit_length() - 1
        self.canonical_index = canonical_level - min_level
        self.register_buffer("strides", torch.tensor(strides), persistent=False)

    def _assign_boxes_to_levels(self, boxes: Tensor, num_levels: int) -> Tensor:
        """Return the index (M,) of the level that each box (M, 4) is pooled from, by equation 1 of the FPN paper."""
        box_sizes = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1).sqrt()
        level_indices = self.canonical_index + (box_sizes / CANONICAL_BOX_SIZE + 1e-8).log2()
        return level_indices.nan_to_num().floor().clamp(0, num_levels - 1).long()

    def _compute_taps(self, start: Tensor, end: Tensor, num_cells: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the linear interpolation of each output bin along one axis.

        Args:
            start: (M, 1) start of each box, in cells of its level.
            end: (M, 1) end of each box, in cells of its level.
            num_cells: (M, 1) size of each box's level along this axis.

        Returns:
            indices: (M, S, T) the cells that each bin reads.
            weights: (M, S, T) their weights. Sample points outside of the feature map have weight 0.
        """
        num_points = self.output_size * self.sampling_ratio
        fractions = (torch.arange(num_points, device=start.device) + 0.5) / num_points
        positions = start + (end - start) * fractions - 0.5
        is_inside = (positions >= -1) & (positions <= num_cells)
        positions = positions.nan_to_num().clamp(min=0).minimum(num_cells - 1)

        lower = positions.long()
        upper = (lower + 1).minimum(num_cells - 1)
        indices = torch.stack([lower, upper], dim=2)
        weights = torch.stack([lower + 1 - positions, positions - lower], dim=2)
        weights = weights * is_inside[..., None] / self.sampling_ratio
        output_shape = (start.shape[0], self.output_size, 2 * self.sampling_ratio)
        return indices.view(output_shape), weights.view(output_shape)

    def forward(self, features: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor) -> Tensor:
        """
        Args:
            features: One feature map (B, channels, Hi, Wi) for each of `strides`.
            boxes: (M, 4) as (x1, y1, x2, y2) in input pixels.
            batch_indices: (M,) the image of each box.

        Returns:
            (M, channels, S, S) in channels-last memory format.
        """
        # The embedding table has one row per cell, ordered by image, level, row and column.
        cell_features = torch.cat([feature.flatten(2).mT for feature in features], dim=1)
        cells_per_image, num_channels = cell_features.shape[1:]
        table = cell_features.flatten(0, 1)

        # Unlike `torch.tensor`, `new_full` keeps sizes symbolic during export.
        heights = torch.stack([batch_indices.new_full((), feature.shape[2]) for feature in features])
        widths = torch.stack([batch_indices.new_full((), feature.shape[3]) for feature in features])
        cells_per_level = heights * widths
        level_offsets = cells_per_level.cumsum(dim=0) - cells_per_level

        level_indices = self._assign_boxes_to_levels(boxes, len(features))
        map_offsets = batch_indices * cells_per_image + level_offsets[level_indices]
        x1, y1, x2, y2 = (boxes / self.strides[level_indices, None]).split(1, dim=1)
        rows, row_weights = self._compute_taps(y1, y2, heights[level_indices, None])
        columns, column_weights = self._compute_taps(x1, x2, widths[level_indices, None])

        # The outer product of both axes is (M, S, S, T, T), which is flattened to one bag of T * T cells per bin.
        row_offsets = rows * widths[level_indices, None, None] + map_offsets[:, None, None]
        indices = (row_offsets[:, :, None, :, None] + columns[:, None, :, None, :]).flatten(3).flatten(0, 2)
        weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]).reshape(indices.shape)
        if torch.compiler.is_exporting():
            # ONNX has no counterpart of embedding_bag.
            pooled = weights[:, None] @ F.embedding(indices, table)
        else:
            pooled = F.embedding_bag(indices, table.float(), mode="sum", per_sample_weights=weights)
        return pooled.view(boxes.shape[0], self.output_size, self.output_size, num_channels).permute(0, 3, 1, 2)
