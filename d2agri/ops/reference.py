"""Reference implementations of the operators in plain PyTorch, which the kernels are tested against.

Each function takes the arguments of its counterpart in `d2agri.ops`.

Shapes:
    N: boxes or masks
    B, C, O: batch size, input channels and output channels
    (H, W), (h, w): the sizes of a convolution's input and output
    (kh, kw): the kernel size, with T = kh * kw taps
    F: offset groups
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def box_overlap(a: Tensor, b: Tensor, overlap: str = "iou") -> Tensor:
    """Compute the elementwise overlap of two sets of boxes.

    Args:
        a: (..., 4) as (x1, y1, x2, y2).
        b: (..., 4), broadcastable with `a`.
        overlap: the metric: "iou", "diou" or "ciou". CIoU's weight alpha is a constant for autograd.

    Returns:
        The overlaps (...).
    """
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    intersection_width = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0)
    intersection_height = (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    intersection_area = intersection_width * intersection_height
    union_area = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection_area
    iou = intersection_area / union_area
    if overlap == "iou":
        return iou

    # The sums are twice the centers' coordinates, hence the factor of 4.
    squared_distance = ((ax1 + ax2) - (bx1 + bx2)) ** 2 + ((ay1 + ay2) - (by1 + by2)) ** 2
    squared_diagonal = (ax2.maximum(bx2) - ax1.minimum(bx1)) ** 2 + (ay2.maximum(by2) - ay1.minimum(by1)) ** 2
    diou = iou - squared_distance / (4 * squared_diagonal)
    if overlap == "diou":
        return diou

    angle_difference = ((ax2 - ax1) / (ay2 - ay1)).atan() - ((bx2 - bx1) / (by2 - by1)).atan()
    v = 4 / math.pi**2 * angle_difference**2
    alpha = torch.where(v > 0, v / (1 - iou + v), 0).detach()
    return diou - alpha * v


def _get_valid_mask(boxes: Tensor, scores: Tensor) -> Tensor:
    sizes = boxes[:, 2:] - boxes[:, :2]
    return ((sizes > 0) & sizes.isfinite()).all(1) & scores.isfinite()


def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    method: str = "greedy",
    overlap: str = "iou",
    groups: Tensor | None = None,
) -> Tensor:
    """Compute `d2agri.ops.nms` from the (N, N) matrix of overlaps."""
    order = scores.argsort(descending=True, stable=True)
    order = order[_get_valid_mask(boxes, scores)[order]]
    sorted_boxes = boxes[order]
    # Element (i, j) is True if box i can suppress box j.
    suppression_matrix = (box_overlap(sorted_boxes[:, None], sorted_boxes[None], overlap) > threshold).triu(1)
    if groups is not None:
        suppression_matrix &= groups[order, None] == groups[order]

    keep_mask = ~suppression_matrix.any(0)
    if method == "greedy":
        # Greedy NMS is the fixed point of Fast NMS in which only kept boxes suppress.
        while True:
            next_keep_mask = ~suppression_matrix[keep_mask].any(0)
            if torch.equal(next_keep_mask, keep_mask):
                break
            keep_mask = next_keep_mask
    return order[keep_mask]


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    decay: str = "gaussian",
    sigma: float = 0.5,
    threshold: float = 0.5,
    fuse_threshold: float | None = None,
    score_floor: float = 0.001,
    max_out: int | None = None,
    groups: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `d2agri.ops.soft_nms` with one loop iteration per selected box."""
    candidate_indices = (_get_valid_mask(boxes, scores) & (scores >= score_floor)).nonzero()[:, 0]
    candidate_scores = scores[candidate_indices]
    # Each list starts with an empty tensor, so that `torch.cat` works if nothing is selected.
    out_indices = [candidate_indices[:0]]
    out_scores = [scores[:0]]
    out_boxes = [boxes[:0]]
    keep_count = 0
    while len(candidate_indices) and keep_count != max_out:
        top = candidate_scores.argmax(0, keepdim=True)
        candidate_boxes = boxes[candidate_indices]
        selected_box = candidate_boxes[top]
        iou = box_overlap(selected_box, candidate_boxes)
        if groups is not None:
            iou = iou * (groups[candidate_indices] == groups[candidate_indices[top]])
        if fuse_threshold is not None:
            weights = candidate_scores * (iou > fuse_threshold).index_fill_(0, top, True)
            mean_offset = weights @ (candidate_boxes - selected_box) / weights.sum().clamp(min=1e-30)
            selected_box = selected_box + mean_offset
        out_indices.append(candidate_indices[top])
        out_scores.append(candidate_scores[top])
        out_boxes.append(selected_box)
        keep_count += 1

        decay_factors = (-(iou**2) / sigma).exp() if decay == "gaussian" else 1 - iou * (iou > threshold)
        candidate_scores = candidate_scores * decay_factors
        remaining_mask = (candidate_scores >= score_floor).index_fill_(0, top, False)
        candidate_indices = candidate_indices[remaining_mask]
        candidate_scores = candidate_scores[remaining_mask]
    return torch.cat(out_indices), torch.cat(out_scores), torch.cat(out_boxes)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Compute `d2agri.ops.deform_conv2d` as `grid_sample` followed by a 1 x 1 convolution."""
    batch_size, channels, *input_size = input.shape
    kernel_size = weight.shape[2:]
    output_size = offset.shape[2:]
    tap_count = kernel_size.numel()
    offset = offset.unflatten(1, (-1, *kernel_size, 2))  # (B, F, kh, kw, 2, h, w)
    offset_groups = offset.shape[1]

    def get_regular_positions(axis: int) -> Tensor:
        """Return the undeformed sampling positions along `axis`, (kh, h) or (kw, w)."""
        window_starts = torch.arange(output_size[axis]).to(input) * stride[axis] - padding[axis]
        return torch.arange(kernel_size[axis]).to(input)[:, None] * dilation[axis] + window_starts

    y = offset[:, :, :, :, 0] + get_regular_positions(0)[:, None, :, None]  # (B, F, kh, kw, h, w)
    x = offset[:, :, :, :, 1] + get_regular_positions(1)[:, None]
    normalized_y = (2 * y + 1) / input_size[0] - 1
    normalized_x = (2 * x + 1) / input_size[1] - 1

    maps = input.unflatten(1, (offset_groups, -1)).flatten(0, 1)  # (B * F, C / F, H, W)
    grid = torch.stack([normalized_x, normalized_y], -1).reshape(len(maps), tap_count, output_size.numel(), 2)
    columns = F.grid_sample(maps, grid, align_corners=False)  # (B * F, C / F, T, h * w)
    if mask is not None:
        columns = columns * mask.reshape(len(maps), 1, tap_count, output_size.numel())
    columns = columns.reshape(batch_size, channels * tap_count, *output_size)
    return F.conv2d(columns, weight.flatten(1)[:, :, None, None], bias, groups=channels // weight.shape[1])


def compute_mask_values(maps: Tensor, frames: Tensor, windows: Tensor, coefficients: Tensor | None = None) -> Tensor:
    """Compute the flat tensor of interpolated values that `d2agri.ops.assemble_masks` compares with its threshold."""
    padding_mode = "zeros"
    if coefficients is not None:
        padding_mode = "border"
        maps = torch.einsum("nk,khw->nhw", coefficients, maps)

    window_values = [maps.new_empty(0)]
    for mask_map, frame, (x1, y1, x2, y2) in zip(maps, frames, windows.tolist(), strict=True):
        if x2 <= x1 or y2 <= y1:
            continue
        pixel_centers = torch.cartesian_prod(torch.arange(y1, y2), torch.arange(x1, x2)).flip(1).to(maps) + 0.5
        grid = (pixel_centers - frame[:2]) / (frame[2:] - frame[:2]) * 2 - 1
        values = F.grid_sample(mask_map[None, None], grid[None, None], padding_mode=padding_mode, align_corners=False)
        window_values.append(values.flatten())
    return torch.cat(window_values)
