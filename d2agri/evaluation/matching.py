"""Matching of detections to ground-truth objects, and selection of the score threshold.

Shapes:
    N: number of detections in one image
    T: number of score thresholds
"""

from collections.abc import Sequence

import numpy as np

from d2agri.data.records import LabeledImage
from d2agri.inference.postprocessing import suppress_duplicates
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_box_areas, compute_sparse_iou, find_intersections

UNMATCHED = -1
MIN_MATCH_IOU = 0.5
# A detection lies in a crowd region if at least this fraction of its box does.
MIN_CROWD_OVERLAP = 0.5

DEFAULT_SCORE_THRESHOLD = 0.5
SCORE_THRESHOLDS = np.arange(10, 91) / 100
# Thresholds are equally good within this difference in F1, and within this ratio of count errors.
F1_TOLERANCE = 0.005
COUNT_ERROR_TOLERANCE = 1.1


def match_detections(detections: Detections, labels: Detections, same_class: bool = True) -> np.ndarray:
    """Match greedily by descending score. Each detection takes the unmatched label with the highest box IoU.

    Args:
        detections: N detections.
        labels: the ground truth of the same image.
        same_class: whether a match requires equal classes.

    Returns:
        (N,) the index of each detection's label, or `UNMATCHED`.
    """
    indices, gt_indices, ious = compute_sparse_iou(detections.boxes, labels.boxes)
    is_eligible = ious >= MIN_MATCH_IOU
    if same_class:
        is_eligible &= detections.classes[indices] == labels.classes[gt_indices]
    indices = indices[is_eligible]
    gt_indices = gt_indices[is_eligible]
    # The last key is the primary one.
    order = np.lexsort((-ious[is_eligible], indices, -detections.scores[indices]))

    matches = np.full(len(detections), UNMATCHED)
    matched_gt_indices = set()
    for index, gt_index in zip(indices[order], gt_indices[order], strict=True):
        if matches[index] == UNMATCHED and gt_index not in matched_gt_indices:
            matches[index] = gt_index
            matched_gt_indices.add(gt_index)
    return matches


def match_across_classes(detections: Detections, labels: Detections) -> np.ndarray:
    """Match as `match_detections` does, and then match the remaining detections and labels regardless of class."""
    matches = match_detections(detections, labels)
    remaining_indices = np.flatnonzero(matches == UNMATCHED)
    remaining_gt_indices = np.setdiff1d(np.arange(len(labels)), matches)
    remaining_matches = match_detections(detections[remaining_indices], labels[remaining_gt_indices], same_class=False)
    is_matched = remaining_matches != UNMATCHED
    matches[remaining_indices[is_matched]] = remaining_gt_indices[remaining_matches[is_matched]]
    return matches


def remove_crowd_detections(detections: Detections, sample: LabeledImage) -> Detections:
    """Remove the unmatched detections in the crowd regions of `sample`, whose objects are not labeled individually."""
    indices, _, intersection_areas = find_intersections(detections.boxes, sample.crowds.boxes)
    is_overlapping = intersection_areas >= MIN_CROWD_OVERLAP * compute_box_areas(detections.boxes)[indices]
    is_in_crowd = np.isin(np.arange(len(detections)), indices[is_overlapping])
    if not is_in_crowd.any():
        return detections
    is_matched = match_detections(detections, sample.labels) != UNMATCHED
    return detections[is_matched | ~is_in_crowd]


def select_counted_detections(candidates: Detections, sample: LabeledImage, min_score: float) -> Detections:
    """Return the detections that are counted at `min_score`: without duplicates, and without those in crowd regions."""
    return remove_crowd_detections(suppress_duplicates(candidates, min_score), sample)


def select_score_threshold(samples: Sequence[LabeledImage], predictions: Sequence[Detections]) -> float:
    """Select the threshold with the lowest count error, among those whose F1 is within `F1_TOLERANCE` of the best.

    Args:
        samples: the ground truth of each image.
        predictions: the rescored candidates of each image, including those with low scores.

    Returns:
        The median of the equally good thresholds, or `DEFAULT_SCORE_THRESHOLD` if no detection is correct.
    """
    true_positive_counts = np.zeros(len(SCORE_THRESHOLDS), int)
    prediction_counts = np.zeros(len(SCORE_THRESHOLDS), int)
    count_errors = np.zeros(len(SCORE_THRESHOLDS), int)
    has_true_positive = False
    for sample, candidates in zip(samples, predictions, strict=True):
        detections = select_counted_detections(candidates, sample, min_score=0)
        is_true_positive = match_detections(detections, sample.labels) != UNMATCHED  # (N,)
        is_counted = detections.object_scores >= SCORE_THRESHOLDS[:, None]  # (T, N)
        true_positive_counts += (is_counted & is_true_positive).sum(axis=1)
        prediction_counts += is_counted.sum(axis=1)
        count_errors += np.abs(is_counted.sum(axis=1) - len(sample.labels))
        has_true_positive |= bool(is_true_positive.any())
    if not has_true_positive:
        return DEFAULT_SCORE_THRESHOLD

    gt_count = sum(len(sample.labels) for sample in samples)
    f1_scores = 2 * true_positive_counts / (prediction_counts + gt_count)
    has_best_f1 = f1_scores >= f1_scores.max() - F1_TOLERANCE
    has_lowest_error = count_errors <= COUNT_ERROR_TOLERANCE * count_errors[has_best_f1].min()
    best_thresholds = SCORE_THRESHOLDS[has_best_f1 & has_lowest_error]
    return float(best_thresholds[len(best_thresholds) // 2])
