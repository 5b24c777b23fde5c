"""Soft-NMS, with optional fusion of each selected box with the boxes that overlap it.

Shapes: N boxes per image, of which K are kept; "..." is any number of batch dimensions.
"""

from typing import Any

import torch
from torch import Tensor

from d2agri.ops import _extension
from d2agri.ops._boxes import allocate_keep, build_box_batch, get_compute_dtype, validate_unbatched
from d2agri.ops._extension import validate_choice, validate_fraction

DECAYS = ("gaussian", "linear")
PaddedOutput = tuple[Tensor, Tensor, Tensor, Tensor]  # indices, scores, boxes and counts


def _allocate_scores_and_boxes(keep: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.empty_like(keep, dtype=dtype), keep.new_empty((*keep.shape, 4), dtype=dtype)


def _run_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    decay: str,
    sigma: float,
    threshold: float,
    fuse_threshold: float,
    score_floor: float,
    max_out: int,
) -> PaddedOutput:
    validate_choice("decay", decay, DECAYS)
    validate_fraction("threshold", threshold)
    validate_fraction("fuse_threshold", fuse_threshold)
    # The comparisons are negated so that they reject NaN.
    if not sigma > 0:
        raise ValueError(f"sigma must be positive, got {sigma}.")
    if not score_floor >= 0:
        raise ValueError(f"score_floor must be non-negative, got {score_floor}.")
    params = build_box_batch(boxes, scores, groups, max_out)
    out_scores, out_boxes = _allocate_scores_and_boxes(params["keep"], params["scores"].dtype)
    params.update(
        gaussian=decay == "gaussian",
        sigma=sigma,
        threshold=threshold,
        fuse_threshold=fuse_threshold,
        score_floor=score_floor,
        out_scores=out_scores,
        out_boxes=out_boxes,
    )

    if _extension.uses_cuda_kernels(boxes):
        params["workspace"] = out_scores.new_empty(5 * scores.numel())  # four coordinates and a score per box
        _extension.launch_kernel("soft_nms_cuda", boxes.device, **params)
    else:
        _extension.kernels.soft_nms_cpu(**params)
    return params["keep"], out_scores, out_boxes, params["keep_counts"]


def _fake_soft_nms(boxes: Tensor, scores: Tensor, *options: Any) -> PaddedOutput:
    keep, keep_counts = allocate_keep(scores, max_out=options[-1])
    out_scores, out_boxes = _allocate_scores_and_boxes(keep, get_compute_dtype(boxes, scores))
    return keep, out_scores, out_boxes, keep_counts


_soft_nms_op = _extension.register_operator(
    "soft_nms(Tensor boxes, Tensor scores, Tensor? groups, str decay, float sigma, float threshold,"
    " float fuse_threshold, float score_floor, SymInt max_out) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_soft_nms,
    _fake_soft_nms,
)


def soft_nms_padded(
    boxes: Tensor,
    scores: Tensor,
    decay: str = "gaussian",
    sigma: float = 0.5,
    threshold: float = 0.5,
    fuse_threshold: float | None = None,
    score_floor: float = 0.001,
    *,
    max_out: int,
    groups: Tensor | None = None,
) -> PaddedOutput:
    """Run `soft_nms` on a batch, with outputs of static shape and no host synchronization.

    Args:
        boxes: (..., N, 4). Pad an image's boxes with empty boxes, or its scores with -inf.
        scores: (..., N).
        decay: as in `soft_nms`.
        sigma: as in `soft_nms`.
        threshold: as in `soft_nms`.
        fuse_threshold: as in `soft_nms`.
        score_floor: as in `soft_nms`.
        max_out: the maximum number of boxes to select per image.
        groups: (..., N) integers, as in `nms`.

    Returns:
        The indices (..., max_out), padded with -1; the scores (..., max_out) and boxes (..., max_out, 4), padded with
        0; and the number of selected boxes per image (...).
    """
    if fuse_threshold is None:
        fuse_threshold = 1.0  # no IoU exceeds 1
    return _soft_nms_op(
        boxes.detach(), scores.detach(), groups, decay, sigma, threshold, fuse_threshold, score_floor, max_out
    )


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
    """Repeatedly select the highest-scoring box, and decay the scores of the boxes that overlap it.

    The outputs are not differentiable.

    Args:
        boxes: (N, 4), as in `nms`.
        scores: (N).
        decay: "gaussian" multiplies a score by exp(-IoU^2 / sigma). "linear" multiplies it by 1 - IoU.
        sigma: the parameter of the Gaussian decay.
        threshold: the linear decay applies only to an IoU above this value.
        fuse_threshold: if given, each output box is the score-weighted mean of the selected box and the remaining
            boxes whose IoU with it is above this value.
        score_floor: a box is dropped once its score is below this value.
        max_out: the maximum number of boxes to select. None is unlimited.
        groups: (N) integers, as in `nms`.

    Returns:
        The indices (K), scores (K) and boxes (K, 4), in the order of selection.
    """
    validate_unbatched(boxes, scores)
    box_count = scores.shape[0]
    max_out = box_count if max_out is None else min(max_out, box_count)
    keep, out_scores, out_boxes, keep_counts = soft_nms_padded(
        boxes, scores, decay, sigma, threshold, fuse_threshold, score_floor, max_out=max_out, groups=groups
    )
    keep_count: Any = keep_counts.item()  # a SymInt under torch.compile
    return keep[:keep_count], out_scores[:keep_count], out_boxes[:keep_count]
