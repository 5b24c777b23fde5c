"""The inputs and outputs that all NMS variants share.

Shapes: N boxes per image; "..." is any number of batch dimensions.
"""

from typing import Any

import torch
from torch import Tensor

from d2agri.ops._extension import DTYPE_CODES, validate_tensor

MAX_BOXES = 2**30


def get_compute_dtype(boxes: Tensor, scores: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (boxes.dtype, scores.dtype) else torch.float32


def validate_unbatched(boxes: Tensor, scores: Tensor) -> None:
    """Require the tensors of a single image."""
    if not isinstance(scores, Tensor) or not isinstance(boxes, Tensor):
        raise TypeError(f"boxes and scores must be tensors, got {type(boxes).__name__} and {type(scores).__name__}.")
    if scores.ndim != 1:
        raise ValueError(f"scores must have shape (N), got {tuple(scores.shape)}.")


def allocate_keep(scores: Tensor, max_out: int) -> tuple[Tensor, Tensor]:
    """Return uninitialized kept indices (..., max_out) and keep counts (...), for `scores` (..., N)."""
    batch_shape = scores.shape[:-1]
    device = scores.device
    keep = torch.empty((*batch_shape, max_out), dtype=torch.int64, device=device)
    keep_counts = torch.empty(batch_shape, dtype=torch.int64, device=device)
    return keep, keep_counts


def _to_contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # The comparison is faster than a call of `to` that does nothing.
    if tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    return tensor.contiguous()


def build_box_batch(boxes: Tensor, scores: Tensor, groups: Tensor | None, max_out: int) -> dict[str, Any]:
    """Validate and convert the inputs, and allocate the outputs.

    Args:
        boxes: (..., N, 4).
        scores: (..., N).
        groups: (..., N) integers, or None.
        max_out: the length of each image's output.

    Returns:
        The keyword arguments for `BoxBatch` of csrc/common/boxes.h.
    """
    shape = scores.shape
    if not shape:
        raise ValueError("scores must have shape (..., N), got ().")
    validate_tensor("scores", scores, shape, scores)
    validate_tensor("boxes", boxes, (*shape, 4), scores)
    if groups is not None:
        validate_tensor("groups", groups, shape, scores, integer=True)
        groups = _to_contiguous(groups, torch.int64)
    box_count = shape[-1]
    if not 0 <= max_out <= MAX_BOXES or box_count > MAX_BOXES:
        raise ValueError(f"max_out and the number of boxes must be in [0, {MAX_BOXES}], got {max_out} and {box_count}.")

    dtype = get_compute_dtype(boxes, scores)
    keep, keep_counts = allocate_keep(scores, max_out)
    return {
        "dtype": DTYPE_CODES[dtype],
        "boxes": _to_contiguous(boxes, dtype),
        "scores": _to_contiguous(scores, dtype),
        "groups": groups,
        "keep": keep,
        "keep_counts": keep_counts,
        "batch_size": keep_counts.numel(),
        "box_count": box_count,
        "max_out": max_out,
    }
