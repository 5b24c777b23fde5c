"""Greedy and Fast non-maximum suppression.

Shapes: N boxes per image, of which K are kept; "..." is any number of batch dimensions.
"""

from typing import Any

from torch import Tensor

from d2agri.ops import _extension
from d2agri.ops._boxes import allocate_keep, build_box_batch, validate_unbatched
from d2agri.ops._extension import validate_choice, validate_fraction

METHODS = ("greedy", "fast")
OVERLAP_METRICS = ("iou", "diou", "ciou")  # in the order of `OverlapMetric` in csrc/common/boxes.h


def _run_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float, method: str, overlap: str, max_out: int
) -> tuple[Tensor, Tensor]:
    validate_fraction("threshold", threshold)
    validate_choice("method", method, METHODS)
    validate_choice("overlap", overlap, OVERLAP_METRICS)
    params = build_box_batch(boxes, scores, groups, max_out)
    params["threshold"] = threshold
    params["greedy"] = method == "greedy"
    params["metric"] = OVERLAP_METRICS.index(overlap)

    if _extension.uses_cuda_kernels(boxes):
        # In int64 elements: 48 bytes per box, plus 8 per image, plus 8.
        workspace_size = params["batch_size"] * (6 * params["box_count"] + 1) + 1
        params["workspace"] = params["keep"].new_empty(workspace_size)
        _extension.launch_kernel("nms_cuda", boxes.device, **params)
    else:
        _extension.kernels.nms_cpu(**params)
    return params["keep"], params["keep_counts"]


def _fake_nms(boxes: Tensor, scores: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return allocate_keep(scores, max_out=options[-1])


_nms_op = _extension.register_operator(
    "nms(Tensor boxes, Tensor scores, Tensor? groups, float threshold, str method, str overlap, SymInt max_out)"
    " -> (Tensor, Tensor)",
    _run_nms,
    _fake_nms,
)


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    method: str = "greedy",
    overlap: str = "iou",
    groups: Tensor | None = None,
    *,
    max_out: int,
) -> tuple[Tensor, Tensor]:
    """Run `nms` on a batch, with outputs of static shape and no host synchronization.

    Args:
        boxes: (..., N, 4). Pad an image's boxes with empty boxes, or its scores with -inf.
        scores: (..., N).
        threshold: as in `nms`.
        method: as in `nms`.
        overlap: as in `nms`.
        groups: (..., N) integers, as in `nms`.
        max_out: the maximum number of boxes to keep per image.

    Returns:
        The kept indices (..., max_out), by descending score and padded with -1, and their count per image (...).
    """
    return _nms_op(boxes, scores, groups, threshold, method, overlap, max_out)


def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    method: str = "greedy",
    overlap: str = "iou",
    groups: Tensor | None = None,
) -> Tensor:
    """Run non-maximum suppression on the boxes of one image.

    Args:
        boxes: (N, 4) as (x1, y1, x2, y2). Empty boxes, and those with a non-finite coordinate or score, are dropped.
        scores: (N).
        threshold: an overlap strictly above this value, in [0, 1], suppresses the lower-ranked box.
        method: with "greedy", only kept boxes suppress. With "fast", every higher-ranked box does.
        overlap: the overlap metric: "iou", "diou" or "ciou".
        groups: (N) integers, such as class indices. Boxes of different groups never suppress each other.

    Returns:
        The kept indices (K), sorted by descending score and then by index.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]])
        >>> nms(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5)
        tensor([0, 2])
    """
    validate_unbatched(boxes, scores)
    keep, keep_count = _nms_op(boxes, scores, groups, threshold, method, overlap, scores.shape[0])
    return keep[: keep_count.item()]
