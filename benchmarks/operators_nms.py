"""The tables of operators.py that time the NMS operators, against torchvision and PyTorch implementations.

Shape legend:
    N: number of boxes
    K: number of kept boxes

Boxes are (x1, y1, x2, y2).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from timing import TableRow, format_replay_column, format_speedup_columns, measure_median_ms
from torch import Tensor
from torch.testing import assert_close

from d2agri import ops
from d2agri.ops import reference

# (box count, group count)
NMS_SIZES = [(200, 1), (1000, 1), (1000, 80), (5000, 8), (20_000, 1), (20_000, 80), (50_000, 1)]
# (box count, max_out)
SOFT_NMS_SIZES = [(200, 200), (1000, 300), (2500, 512), (20_000, 1000), (50_000, 300)]
BATCH_SIZE = 8
BATCH_BOX_COUNT = 2000
BATCH_MAX_OUT = 100

BOXES_PER_OBJECT = 10
OVERLAP_THRESHOLD = 0.5
FUSE_THRESHOLD = 0.7
# The defaults of `ops.soft_nms`.
SOFT_NMS_SIGMA = 0.5
SOFT_NMS_MIN_SCORE = 0.001
# Up to this box count, the Soft-NMS baseline is faster with a precomputed (N, N) overlap matrix.
MAX_PRECOMPUTED_BOXES = 1000


def generate_clustered_boxes(box_count: int, group_count: int = 1) -> tuple[Tensor, Tensor, Tensor | None]:
    """Generate a detector's raw output: about ten boxes per object, at a density that is independent of `box_count`.

    Returns:
        boxes: (N, 4)
        scores: (N,) distinct values in (0, 1].
        groups: (N,) random integers below `group_count`, or None for a single group.
    """
    object_count = box_count // BOXES_PER_OBJECT
    object_indices = torch.randint(object_count, (box_count,))
    object_centers = torch.rand(object_count, 2) * 30 * box_count**0.5
    centers = object_centers[object_indices] + torch.randn(box_count, 2) * 5
    object_sizes = 30 + torch.rand(object_count, 2) * 50
    sizes = object_sizes[object_indices] * (1 + torch.randn(box_count, 2) * 0.1)
    boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], 1)
    scores = (torch.randperm(box_count) + 1) / box_count
    groups = torch.randint(group_count, (box_count,)) if group_count > 1 else None
    return boxes, scores, groups


def run_fast_nms_baseline(boxes: Tensor, scores: Tensor, groups: Tensor | None = None) -> Tensor:
    """Fast NMS with DIoU, in PyTorch.

    It computes the reference implementation's overlap matrix in chunks of rows, which for thousands of boxes is faster
    and needs less memory.

    Args:
        boxes: (N, 4)
        scores: (N,)
        groups: (N,) only boxes of the same group suppress each other. If None, all boxes form one group.

    Returns:
        (K,) the indices of the kept boxes, by descending score.
    """
    order = scores.argsort(descending=True)
    sorted_boxes = boxes[order]
    is_suppressed = torch.zeros_like(order, dtype=torch.bool)
    elements_per_chunk = 2**26 if boxes.is_cuda else 2**17
    rows_per_chunk = max(elements_per_chunk // len(order), 1)
    for start in range(0, len(order), rows_per_chunk):
        stop = start + rows_per_chunk
        overlaps = reference.box_overlap(sorted_boxes[start:stop, None], sorted_boxes[start:], "diou")
        suppresses = overlaps > OVERLAP_THRESHOLD
        if groups is not None:
            suppresses &= groups[order[start:stop], None] == groups[order[start:]]
        is_suppressed[start:] |= suppresses.triu_(1).any(0)
    return order[~is_suppressed]


def run_soft_nms_baseline(
    boxes: Tensor, scores: Tensor, fuse_threshold: float, max_out: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Gaussian Soft-NMS with box fusion, as a loop with few PyTorch calls per iteration.

    Args:
        boxes: (N, 4)
        scores: (N,)
        fuse_threshold: boxes above this IoU with a selected box are averaged into it, weighted by score.
        max_out: the maximum of K.

    Returns:
        indices: (K,) of the selected boxes, in the order of selection.
        scores: (K,) their decayed scores.
        boxes: (K, 4) the fused boxes.
    """
    min_corners = boxes[:, :2].T.contiguous()
    max_corners = boxes[:, 2:].T.contiguous()
    areas = (max_corners - min_corners).prod(0)

    def compute_fusion_and_decay(rows: slice) -> tuple[Tensor, Tensor]:
        """Return, for the boxes in `rows` against all N boxes, the fusion mask as floats and the score decay factor."""
        intersection_max = max_corners[:, rows, None].minimum(max_corners[:, None])
        intersection_min = min_corners[:, rows, None].maximum(min_corners[:, None])
        widths, heights = (intersection_max - intersection_min).clamp_(min=0)
        intersection_areas = widths.mul_(heights)
        ious = intersection_areas.div_(areas[rows, None] + areas - intersection_areas)
        fusion_masks = (ious > fuse_threshold).float()
        return fusion_masks, ious.square_().mul_(-1 / SOFT_NMS_SIGMA).exp_()

    is_precomputed = len(boxes) <= MAX_PRECOMPUTED_BOXES
    if is_precomputed:
        fusion_masks, decay_factors = compute_fusion_and_decay(slice(None))
    # (5, N). With the row of ones, one product gives the weighted coordinate sums and the sum of the weights.
    homogeneous_boxes = F.pad(boxes, (0, 1), value=1).T.contiguous()
    scores = scores.clone()

    selected_indices = []
    selected_scores = []
    weighted_sums = []
    for _ in range(max_out):
        max_score, max_index = scores.max(0)
        box_index = int(max_index)
        if float(max_score) < SOFT_NMS_MIN_SCORE:
            break
        if is_precomputed:
            row_index = box_index
        else:
            fusion_masks, decay_factors = compute_fusion_and_decay(slice(box_index, box_index + 1))
            row_index = 0
        selected_indices.append(max_index)
        selected_scores.append(max_score)
        weighted_sums.append(homogeneous_boxes @ (fusion_masks[row_index] * scores))
        scores.mul_(decay_factors[row_index])
        scores[box_index] = 0
        F.threshold_(scores, SOFT_NMS_MIN_SCORE, 0)

    sums = torch.stack(weighted_sums)
    return torch.stack(selected_indices), torch.stack(selected_scores), sums[:, :4] / sums[:, 4:]


def compare_with_baseline(
    run_ours: Callable[[], object], run_baseline: Callable[[], object], run_padded: Callable[[], object], scores: Tensor
) -> TableRow:
    """Check that `run_ours` and `run_baseline` agree, and return the columns with their times.

    Args:
        run_ours: calls the d2agri operator.
        run_baseline: computes the same result without d2agri's kernels.
        run_padded: calls the operator's fixed-size variant, which a CUDA graph can capture.
        scores: the input scores. The time to sort them is reported for comparison.
    """
    assert_close(run_ours(), run_baseline(), rtol=1e-4, atol=1e-3)
    our_ms, baseline_ms, sort_ms = measure_median_ms(run_ours, run_baseline, scores.sort, seconds=0.2)
    row = format_speedup_columns(our_ms, baseline_ms)
    row["times torch's sort"] = our_ms / sort_ms
    return row | format_replay_column(run_padded)


def time_greedy_nms(sizes: Sequence[tuple[int, int]]) -> Iterator[TableRow]:
    """Yield one row for each (box count, group count) in `sizes`."""
    for box_count, group_count in sizes:
        boxes, scores, groups = generate_clustered_boxes(box_count, group_count)
        if groups is None:
            run_baseline = partial(torchvision.ops.nms, boxes, scores, OVERLAP_THRESHOLD)
        else:
            run_baseline = partial(torchvision.ops.batched_nms, boxes, scores, groups, OVERLAP_THRESHOLD)
        run_ours = partial(ops.nms, boxes, scores, OVERLAP_THRESHOLD, groups=groups)
        run_padded = partial(ops.nms_padded, boxes, scores, OVERLAP_THRESHOLD, groups=groups, max_out=box_count)
        row: TableRow = {"boxes": box_count, "groups": group_count}
        yield row | compare_with_baseline(run_ours, run_baseline, run_padded, scores)


def time_fast_nms(sizes: Sequence[tuple[int, int]]) -> Iterator[TableRow]:
    """Yield one row for each (box count, group count) in `sizes`."""
    for box_count, group_count in sizes:
        boxes, scores, groups = generate_clustered_boxes(box_count, group_count)
        arguments = (boxes, scores, OVERLAP_THRESHOLD, "fast", "diou", groups)
        run_ours = partial(ops.nms, *arguments)
        run_baseline = partial(run_fast_nms_baseline, boxes, scores, groups)
        run_padded = partial(ops.nms_padded, *arguments, max_out=box_count)
        row: TableRow = {"boxes": box_count, "groups": group_count}
        yield row | compare_with_baseline(run_ours, run_baseline, run_padded, scores)


def time_soft_nms() -> Iterator[TableRow]:
    """Yield one row for each of `SOFT_NMS_SIZES`."""
    for box_count, max_out in SOFT_NMS_SIZES:
        boxes, scores, _ = generate_clustered_boxes(box_count)
        run_ours = partial(ops.soft_nms, boxes, scores, fuse_threshold=FUSE_THRESHOLD, max_out=max_out)
        run_baseline = partial(run_soft_nms_baseline, boxes, scores, FUSE_THRESHOLD, max_out)
        run_padded = partial(ops.soft_nms_padded, boxes, scores, fuse_threshold=FUSE_THRESHOLD, max_out=max_out)
        row: TableRow = {"boxes": box_count, "max_out": max_out}
        yield row | compare_with_baseline(run_ours, run_baseline, run_padded, scores)


def time_batched_nms() -> Iterator[TableRow]:
    """Yield one row for each NMS method: one call for the batch, against a loop over its images."""
    images = [generate_clustered_boxes(BATCH_BOX_COUNT) for _ in range(BATCH_SIZE)]
    boxes = torch.stack([image_boxes for image_boxes, _, _ in images])
    scores = torch.stack([image_scores for _, image_scores, _ in images])

    def compare_method(run_padded: Callable[[], Any], select_indices: Callable[[Tensor, Tensor], Tensor]) -> TableRow:
        def run_ours() -> Tensor:
            return run_padded()[0]

        def run_baseline() -> Tensor:
            keep_indices = [
                select_indices(image_boxes, image_scores)[:BATCH_MAX_OUT]
                for image_boxes, image_scores in zip(boxes, scores, strict=True)
            ]
            return torch.stack(keep_indices)

        return compare_with_baseline(run_ours, run_baseline, run_padded, scores)

    def select_soft_nms_indices(image_boxes: Tensor, image_scores: Tensor) -> Tensor:
        return run_soft_nms_baseline(image_boxes, image_scores, FUSE_THRESHOLD, BATCH_MAX_OUT)[0]

    run_greedy = partial(ops.nms_padded, boxes, scores, OVERLAP_THRESHOLD, max_out=BATCH_MAX_OUT)
    run_fast = partial(ops.nms_padded, boxes, scores, OVERLAP_THRESHOLD, "fast", "diou", max_out=BATCH_MAX_OUT)
    run_soft = partial(ops.soft_nms_padded, boxes, scores, fuse_threshold=FUSE_THRESHOLD, max_out=BATCH_MAX_OUT)
    select_greedy_nms_indices = partial(torchvision.ops.nms, iou_threshold=OVERLAP_THRESHOLD)
    yield {"method": "greedy", **compare_method(run_greedy, select_greedy_nms_indices)}
    yield {"method": "Fast, DIoU", **compare_method(run_fast, run_fast_nms_baseline)}
    yield {"method": "Soft, fusion", **compare_method(run_soft, select_soft_nms_indices)}
