"""Arithmetic on axis-aligned boxes.

Shape legend:
    N, M: number of boxes. A box is (x1, y1, x2, y2), in pixels.
    K: number of points.
    P: number of pairs of boxes.
"""

from typing import Literal

import numpy as np


def compute_bounding_box(points: np.ndarray) -> list[float]:
    """Return the box (x1, y1, x2, y2) that encloses `points`, of shape (K, 2)."""
    return [*points.min(axis=0), *points.max(axis=0)]


def compute_box_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 2) widths and heights of (N, 4) `boxes`."""
    return boxes[:, 2:] - boxes[:, :2]


def compute_box_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 2) centers (x, y) of (N, 4) `boxes`."""
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (N,) areas of (N, 4) `boxes`."""
    return compute_box_sizes(boxes).prod(axis=1)


def _find_left_edges_within(
    query_boxes: np.ndarray, boxes: np.ndarray, side: Literal["left", "right"]
) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs in which the x1 of one of `boxes` lies between the x1 and x2 of one of `query_boxes`.

    Args:
        query_boxes: (N, 4).
        boxes: (M, 4).
        side: as in `np.searchsorted`. "left" includes the pairs with equal x1, and "right" excludes them.

    Returns:
        (P,) indices into `query_boxes`, and (P,) indices into `boxes`.
    """
    order = boxes[:, 0].argsort()
    sorted_x1 = boxes[order, 0]
    # The matches of each query box are one contiguous range of `sorted_x1`.
    range_starts = sorted_x1.searchsorted(query_boxes[:, 0], side)
    range_ends = sorted_x1.searchsorted(query_boxes[:, 2])
    match_counts = (range_ends - range_starts).clip(min=0)

    query_indices = np.arange(len(query_boxes)).repeat(match_counts)
    first_pair_indices = match_counts.cumsum() - match_counts
    sorted_indices = np.arange(len(query_indices)) + (range_starts - first_pair_indices)[query_indices]
    return query_indices, order[sorted_indices]


def find_intersections(boxes1: np.ndarray, boxes2: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the pairs of boxes with a positive intersection area, without building the (N, M) matrix.

    Args:
        boxes1: (N, 4).
        boxes2: (M, 4).

    Returns:
        (P,) indices into `boxes1`, (P,) indices into `boxes2`, and the (P,) intersection areas.
    """
    # Two boxes overlap in x if and only if the left edge of one lies within the other.
    outer_indices1, inner_indices2 = _find_left_edges_within(boxes1, boxes2, "left")
    outer_indices2, inner_indices1 = _find_left_edges_within(boxes2, boxes1, "right")
    indices1 = np.concatenate([outer_indices1, inner_indices1])
    indices2 = np.concatenate([inner_indices2, outer_indices2])

    overlaps_in_y = (boxes1[indices1, 1] < boxes2[indices2, 3]) & (boxes2[indices2, 1] < boxes1[indices1, 3])
    indices1 = indices1[overlaps_in_y]
    indices2 = indices2[overlaps_in_y]

    top_left = np.maximum(boxes1[indices1, :2], boxes2[indices2, :2])
    bottom_right = np.minimum(boxes1[indices1, 2:], boxes2[indices2, 2:])
    intersection_areas = (bottom_right - top_left).prod(axis=1)
    is_positive = intersection_areas > 0
    return indices1[is_positive], indices2[is_positive], intersection_areas[is_positive]


def compute_sparse_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the nonzero entries of the (N, M) IoU matrix.

    Args:
        boxes1: (N, 4).
        boxes2: (M, 4).

    Returns:
        (P,) indices into `boxes1`, (P,) indices into `boxes2`, and the (P,) IoUs.
    """
    indices1, indices2, intersection_areas = find_intersections(boxes1, boxes2)
    union_areas = compute_box_areas(boxes1)[indices1] + compute_box_areas(boxes2)[indices2] - intersection_areas
    return indices1, indices2, intersection_areas / union_areas
