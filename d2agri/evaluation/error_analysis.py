"""A model's errors at its score threshold. Each is a false negative, a false positive, or a wrong class."""

from typing import Any, NamedTuple

import numpy as np

from d2agri.data.records import LabeledImage
from d2agri.evaluation.matching import UNMATCHED, match_across_classes, remove_crowd_detections
from d2agri.structures import Detections


class DetectionError(NamedTuple):
    """One error.

    Attributes:
        label: one ground-truth object, or None for a false positive.
        prediction: one detection, or None for a false negative.
    """

    label: Detections | None
    prediction: Detections | None

    @property
    def kind(self) -> str:
        """The name under which reports list the error: "false", "missed" or "wrong class"."""
        if self.label is None:
            return "false"
        if self.prediction is None:
            return "missed"
        return "wrong class"


class ErrorCounts(NamedTuple):
    """The counts of one class, or of all classes.

    Attributes:
        true_positives: ground-truth objects that were detected with their class.
        wrong_class: ground-truth objects that were detected with another class.
        false_negatives: ground-truth objects that were not detected.
        false_positives: detections that match no ground-truth object of any class.
        prediction_count: all detections.
    """

    true_positives: int
    wrong_class: int
    false_negatives: int
    false_positives: int
    prediction_count: int

    @property
    def gt_count(self) -> int:
        """The number of ground-truth objects."""
        return self.true_positives + self.wrong_class + self.false_negatives


class ConfusionMatrix:
    """The confusion matrix in the result of `compute_metrics`, from which all error counts are derived.

    Attributes:
        class_names: the K class names.
        counts: (K + 1, K + 1), with a row for each true class and a column for each predicted class. The last row and
            the last column are the background.
    """

    def __init__(self, metrics: dict[str, Any]) -> None:
        self.class_names: list[str] = metrics["confusion"]["classes"]
        self.counts = np.array(metrics["confusion"]["counts"])

    @property
    def total(self) -> ErrorCounts:
        """The counts of all classes together."""
        return self._count_errors(list(range(len(self.class_names))))

    @property
    def by_class(self) -> dict[str, ErrorCounts]:
        """The counts of each class, by its name."""
        return {name: self._count_errors([index]) for index, name in enumerate(self.class_names)}

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """The true class, the predicted class and the count of each confusion, by descending count."""
        confusions = [
            (
                self.class_names[true_class],
                self.class_names[predicted_class],
                int(self.counts[true_class, predicted_class]),
            )
            for true_class, predicted_class in np.argwhere(self.counts[:-1, :-1])
            if true_class != predicted_class
        ]
        return sorted(confusions, key=lambda confusion: confusion[2], reverse=True)

    def _count_errors(self, class_indices: list[int]) -> ErrorCounts:
        true_positives = int(self.counts[class_indices, class_indices].sum())
        return ErrorCounts(
            true_positives=true_positives,
            wrong_class=int(self.counts[class_indices, :-1].sum()) - true_positives,
            false_negatives=int(self.counts[class_indices, -1].sum()),
            false_positives=int(self.counts[-1, class_indices].sum()),
            prediction_count=int(self.counts[:, class_indices].sum()),
        )


def find_detection_errors(sample: LabeledImage, detections: Detections) -> list[DetectionError]:
    """List the errors in one image.

    Args:
        sample: the ground truth.
        detections: the final detections, after thresholding and duplicate suppression.

    Returns:
        The false negatives, followed by the false positives and wrong classes in the order of `detections`.
    """
    labels = sample.labels
    detections = remove_crowd_detections(detections, sample)
    matches = match_across_classes(detections, labels)
    missed_indices = np.setdiff1d(np.arange(len(labels)), matches)
    errors = [DetectionError(labels[gt_index], None) for gt_index in missed_indices]
    for index, gt_index in enumerate(matches):
        if gt_index == UNMATCHED:
            errors.append(DetectionError(None, detections[index]))
        elif labels.classes[gt_index] != detections.classes[index]:
            errors.append(DetectionError(labels[gt_index], detections[index]))
    return errors
