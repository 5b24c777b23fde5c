"""How often a job assigns a detection the same grade as its ground-truth object."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from d2agri.evaluation.matching import UNMATCHED, match_detections
from d2agri.evaluation.metrics import compute_percentage
from d2agri.structures import Detections


class GradedDetections(NamedTuple):
    """The objects of one image, and the grade of each."""

    detections: Detections
    grades: list[str]


def compute_grade_agreement(
    predictions: Sequence[GradedDetections], ground_truths: Sequence[GradedDetections]
) -> dict[str, dict[str, Any]]:
    """Compute the precision and recall of each grade. Objects are matched regardless of their classes.

    Args:
        predictions: the graded detections of each image.
        ground_truths: the graded labels of each image.

    Returns:
        For each grade, the counts "labelled" and "found", and "precision" and "recall" in percent.
    """
    prediction_counts: Counter[str] = Counter()
    gt_counts: Counter[str] = Counter()
    true_positive_counts: Counter[str] = Counter()
    for prediction, ground_truth in zip(predictions, ground_truths, strict=True):
        prediction_counts.update(prediction.grades)
        gt_counts.update(ground_truth.grades)
        matches = match_detections(prediction.detections, ground_truth.detections, same_class=False)
        for grade, gt_index in zip(prediction.grades, matches, strict=True):
            if gt_index != UNMATCHED and grade == ground_truth.grades[gt_index]:
                true_positive_counts[grade] += 1
    return {
        grade: {
            "labelled": gt_counts[grade],
            "found": prediction_counts[grade],
            "precision": compute_percentage(true_positive_counts[grade], prediction_counts[grade]),
            "recall": compute_percentage(true_positive_counts[grade], gt_counts[grade]),
        }
        for grade in sorted(prediction_counts | gt_counts)
    }
