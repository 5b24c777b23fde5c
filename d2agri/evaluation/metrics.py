"""The metrics of `d2agri eval`.

A metric is a percentage unless it is a count or its key names a unit. None means that there was nothing to measure.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from d2agri.calibration.scale import PIXEL_SCALE, Scale
from d2agri.data.records import LabeledImage
from d2agri.evaluation.average_precision import compute_average_precision
from d2agri.evaluation.matching import UNMATCHED, match_across_classes, match_detections, select_counted_detections
from d2agri.measurement.morphometry import measure_objects
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_box_centers, compute_box_sizes

MEASURED_DIMENSIONS = ("length", "width")


def compute_metrics(
    samples: Sequence[LabeledImage],
    predictions: Sequence[Detections],
    min_score: float,
    masks: bool,
    scale: Scale = PIXEL_SCALE,
) -> dict[str, Any]:
    """Compute AP over all scores, and the count and size errors at a score threshold.

    Args:
        samples: the ground truth of each image.
        predictions: the rescored candidates of each image, including those with low scores.
        min_score: the score threshold of all metrics except AP.
        masks: whether the model predicts masks. Mask AP also requires labels with masks.
        scale: determines the unit of the size errors.

    Returns:
        The metrics under the keys that `d2agri eval --json` prints.
    """
    image_pairs = list(zip(samples, predictions, strict=True))
    counted_detections = [
        select_counted_detections(candidates, sample, min_score) for sample, candidates in image_pairs
    ]
    return {
        "photos": len(samples),
        "objects": sum(len(sample.labels) for sample in samples),
        **compute_box_and_mask_ap(samples, predictions, masks),
        "min_score": min_score,
        "reached_limit": [sample.name for sample, candidates in image_pairs if candidates.reached_limit],
        **_compute_threshold_metrics(samples, counted_detections, scale),
    }


def compute_box_and_mask_ap(
    samples: Sequence[LabeledImage], predictions: Sequence[Detections], masks: bool
) -> dict[str, dict[str, Any] | None]:
    """Return the result of `compute_average_precision` under "box" and "mask". The arguments are `compute_metrics`'.

    "mask" is None unless both the model and the labels have masks.
    """
    box_metrics = compute_average_precision(samples, predictions, masks=False)
    mask_metrics = None
    if masks and has_mask_labels(samples):
        mask_metrics = compute_average_precision(samples, predictions, masks=True)
    return {"box": box_metrics, "mask": mask_metrics}


def has_mask_labels(samples: Sequence[LabeledImage]) -> bool:
    """Return whether any ground-truth object has a mask."""
    return any(mask is not None for sample in samples for mask in sample.labels.masks)


def get_primary_metric(metrics: dict[str, Any]) -> tuple[str, float]:
    """Return the metric by which models are compared: "mask" and the mask AP, or else "box" and the box AP."""
    task = "mask" if metrics["mask"] else "box"
    return task, metrics[task]["ap"] or 0.0


def compute_percentage(numerator: float, denominator: float) -> float:
    """Return `numerator / denominator` in percent, or 0 if `denominator` is 0."""
    if not denominator:
        return 0.0
    return float(100 * numerator / denominator)


def _compute_threshold_metrics(
    samples: Sequence[LabeledImage], counted_detections: Sequence[Detections], scale: Scale
) -> dict[str, Any]:
    class_names = samples[0].labels.class_names
    confusion_counts = np.zeros((len(class_names) + 1, len(class_names) + 1), int)
    size_error_keys = [f"{name}_error_{unit}" for name in MEASURED_DIMENSIONS for unit in ("percent", scale.unit)]
    errors: dict[str, list[float]] = {
        key: [] for key in [*size_error_keys, "centre_offset_px", "centre_offset_percent"]
    }
    image_counts: list[dict[str, Any]] = []
    for sample, detections in zip(samples, counted_detections, strict=True):
        labels = sample.labels
        matches = match_detections(detections, labels)
        size_errors = _compute_size_errors(detections, labels, matches, scale)
        center_offsets = _compute_center_offsets(detections, labels, matches)
        for key, values in (size_errors | center_offsets).items():
            errors[key] += values
        confusion_counts += _count_confusions(detections, labels, len(class_names))
        match_count = int(np.count_nonzero(matches != UNMATCHED))
        image_counts.append(
            {"photo": sample.name, "labelled": len(labels), "found": len(detections), "correct": match_count}
        )

    gt_count = sum(counts["labelled"] for counts in image_counts)
    prediction_count = sum(counts["found"] for counts in image_counts)
    true_positive_count = sum(counts["correct"] for counts in image_counts)
    count_error = sum(abs(counts["found"] - counts["labelled"]) for counts in image_counts)
    return {
        "precision": compute_percentage(true_positive_count, prediction_count),
        "recall": compute_percentage(true_positive_count, gt_count),
        "f1": compute_percentage(2 * true_positive_count, prediction_count + gt_count),
        "missed": int(confusion_counts[:, -1].sum()),
        "false": int(confusion_counts[-1].sum()),
        "wrong_class": int(confusion_counts[:-1, :-1].sum() - confusion_counts.trace()),
        "count_error": compute_percentage(count_error, gt_count) if gt_count else None,
        **{key: _summarize_errors(values) for key, values in errors.items()},
        "confusion": {"classes": list(class_names), "counts": confusion_counts.tolist()},
        "by_photo": image_counts,
    }


def _count_confusions(detections: Detections, labels: Detections, class_count: int) -> np.ndarray:
    """Return (K + 1, K + 1) counts by true class and predicted class, where index K is the background."""
    background_index = class_count
    counts = np.zeros((class_count + 1, class_count + 1), int)
    matches = match_across_classes(detections, labels)
    is_matched = matches != UNMATCHED
    true_classes = np.full(len(detections), background_index)
    true_classes[is_matched] = labels.classes[matches[is_matched]]
    np.add.at(counts, (true_classes, detections.classes), 1)
    missed_classes = np.delete(labels.classes, matches[is_matched])
    np.add.at(counts[:, background_index], missed_classes, 1)
    return counts


def _compute_size_errors(
    detections: Detections, labels: Detections, matches: np.ndarray, scale: Scale
) -> dict[str, list[float]]:
    """Return the signed errors of the matched, untruncated objects.

    The detections and the labels are each calibrated by their own reference object, as in a real measurement.
    """
    predicted_instances = measure_objects(detections, scale).objects
    gt_instances = measure_objects(labels, scale, keep_small_components=True).objects
    errors: dict[str, list[float]] = defaultdict(list)
    for index in np.flatnonzero(matches != UNMATCHED):
        predicted_instance = predicted_instances[index]
        gt_instance = gt_instances[matches[index]]
        if gt_instance.name == scale.reference or gt_instance.is_truncated:
            continue
        if predicted_instance.sizes is None or gt_instance.sizes is None:
            continue
        for dimension in MEASURED_DIMENSIONS:
            gt_size = getattr(gt_instance.sizes, dimension)
            error = getattr(predicted_instance.sizes, dimension) - gt_size
            errors[f"{dimension}_error_percent"].append(compute_percentage(error, gt_size))
            errors[f"{dimension}_error_{scale.unit}"].append(error)
    return errors


def _compute_center_offsets(detections: Detections, labels: Detections, matches: np.ndarray) -> dict[str, list[float]]:
    """Return the distances between the centers of matched boxes, in pixels and relative to the true box's mean side."""
    is_matched = matches != UNMATCHED
    gt_boxes = labels.boxes[matches[is_matched]]
    displacements = compute_box_centers(detections.boxes[is_matched]) - compute_box_centers(gt_boxes)
    distances = np.hypot(displacements[:, 0], displacements[:, 1])
    gt_sizes = compute_box_sizes(gt_boxes).mean(axis=1)
    return {"centre_offset_px": distances.tolist(), "centre_offset_percent": (100 * distances / gt_sizes).tolist()}


def _summarize_errors(errors: Sequence[float]) -> dict[str, float | None]:
    """Return the median and the mean of the absolute errors, and the median of the signed errors as "bias"."""
    if not errors:
        return {"median": None, "mean": None, "bias": None}
    absolute_errors = np.abs(errors)
    return {
        "median": float(np.median(absolute_errors)),
        "mean": float(absolute_errors.mean()),
        "bias": float(np.median(errors)),
    }
