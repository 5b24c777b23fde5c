"""Matching of anchors to ground-truth boxes, for a whole batch at once.

Shape legend:
    B: number of images in the batch
    G: number of ground-truth objects per image, including padding
    Hi, Wi: height and width of the i-th pyramid level
    A: number of anchors per location
    N: total number of anchors, sum(Hi * Wi * A)
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class AnchorLabels(NamedTuple):
    """The training label of each anchor. An anchor that is neither positive nor negative is ignored."""

    matched_idxs: Tensor  # (B, N) index of the matched ground-truth object; meaningful only for positive anchors
    positive_mask: Tensor  # (B, N) bool
    negative_mask: Tensor  # (B, N) bool


def match_low_quality_anchors(iou: Tensor, valid_mask: Tensor) -> Tensor:
    """Assign a distinct anchor to each ground-truth object, greedily in descending order of IoU.

    The sequential greedy algorithm selects every pair that is the best for both its object and its anchor. Each
    iteration therefore assigns all such pairs at once.

    Args:
        iou: (B, G, N) pairwise IoU. It is overwritten.
        valid_mask: (B, G) False for padding objects.

    Returns:
        (B, G) the anchor index of each object, or -1 for padding.
    """
    num_objects = valid_mask.shape[1]
    all_gt_indices = torch.arange(num_objects, device=valid_mask.device)
    assigned_anchors = torch.full_like(valid_mask, -1, dtype=torch.int64)
    # An IoU of -1 excludes a pair.
    iou.masked_fill_(~valid_mask[..., None], -1)
    while True:
        best_iou, best_anchors = iou.max(dim=2)
        is_pending = best_iou >= 0
        # Element [b, i, j] is the IoU of object i with the best anchor of object j.
        competing_iou = iou.gather(2, best_anchors[:, None].expand(-1, num_objects, -1))
        is_mutual_best = (competing_iou.argmax(dim=1) == all_gt_indices) & is_pending
        assigned_anchors = torch.where(is_mutual_best, best_anchors, assigned_anchors)
        if torch.equal(is_mutual_best, is_pending):
            return assigned_anchors
        batch_indices, gt_indices = is_mutual_best.nonzero(as_tuple=True)
        iou[batch_indices, gt_indices] = -1
        iou[batch_indices, :, best_anchors[batch_indices, gt_indices]] = -1


def flatten_anchor_maps(maps: Tensor) -> Tensor:
    """Reshape (B, A * k, Hi, Wi) to (B, Hi * Wi * A * k), which is the order of the anchors."""
    return maps.permute(0, 2, 3, 1).flatten(1)


def _compute_grid_iou(gt_boxes: Tensor, anchor_grid: Tensor) -> Tensor:
    """Compute the pairwise IoU of boxes with the anchors of one level.

    The intersection is separable: its width depends only on an anchor's column, and its height only on its row.

    Args:
        gt_boxes: (B, G, 4)
        anchor_grid: (Hi, Wi, A, 4)

    Returns:
        (B, G, A, Hi, Wi) IoU.
    """
    gt_x1, gt_y1, gt_x2, gt_y2 = gt_boxes[..., None, None].unbind(dim=2)  # each (B, G, 1, 1)
    anchor_x1, _, anchor_x2, _ = anchor_grid[0].permute(2, 1, 0)  # each (A, Wi)
    _, anchor_y1, _, anchor_y2 = anchor_grid[:, 0].permute(2, 1, 0)  # each (A, Hi)
    widths = (gt_x2.minimum(anchor_x2) - gt_x1.maximum(anchor_x1)).clamp(min=0).contiguous()
    heights = (gt_y2.minimum(anchor_y2) - gt_y1.maximum(anchor_y1)).clamp(min=0).contiguous()
    intersection_areas = heights[..., None] * widths[..., None, :]

    cell_anchors = anchor_grid[0, 0]
    anchor_areas = (cell_anchors[:, 2:] - cell_anchors[:, :2]).prod(dim=1, keepdim=True)  # (A, 1)
    area_sums = (gt_x2 - gt_x1) * (gt_y2 - gt_y1) + anchor_areas
    return intersection_areas.div_(area_sums[..., None] - intersection_areas)


def match_grid_anchors(gt_boxes: Tensor, anchor_grids: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Match anchors on regular grids, as Detectron2's `Matcher` does with `allow_low_quality_matches=True`.

    Args:
        gt_boxes: (B, G, 4) padded with empty boxes.
        anchor_grids: One tensor (Hi, Wi, A, 4) per level.

    Returns:
        matched_iou: (B, N) the highest IoU of each anchor.
        matched_idxs: (B, N) the object with that IoU.
        best_anchor_mask: (B, N) whether the anchor has the highest IoU of some object, including ties.
    """
    iou_per_level = [_compute_grid_iou(gt_boxes, anchor_grid) for anchor_grid in anchor_grids]
    max_iou_per_gt = torch.stack([iou.amax(dim=(2, 3, 4)) for iou in iou_per_level]).amax(dim=0)
    # The lower bound keeps padding, whose IoU is 0 everywhere, from matching every anchor.
    max_iou_per_gt = max_iou_per_gt.clamp(min=1e-9)[..., None, None, None]

    matched_iou = []
    matched_idxs = []
    best_anchor_mask = []
    for iou in iou_per_level:
        level_iou, level_idxs = iou.max(dim=1)
        matched_iou.append(flatten_anchor_maps(level_iou))
        matched_idxs.append(flatten_anchor_maps(level_idxs))
        best_anchor_mask.append(flatten_anchor_maps((iou >= max_iou_per_gt).any(dim=1)))
    return torch.cat(matched_iou, dim=1), torch.cat(matched_idxs, dim=1), torch.cat(best_anchor_mask, dim=1)
