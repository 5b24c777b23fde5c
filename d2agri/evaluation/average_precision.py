"""COCO's AP and recall, without a limit on the detections of an image.

Shapes:
    T: 10 IoU thresholds, from 0.5 to 0.95
    R: 101 recall thresholds, from 0 to 1
    K: number of classes
    A: 4 area ranges: all, and then `AREA_RANGE_NAMES`
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import hotcoco
import numpy as np

from d2agri.data.formats.coco import to_coco, to_coco_annotations
from d2agri.data.records import LabeledImage
from d2agri.structures import Detections

AREA_RANGE_NAMES = ("small", "medium", "large")  # up to 32, up to 96, and over 96 pixels square
ALL_AREAS_INDEX = 0
IOU_50_INDEX = 0
IOU_75_INDEX = 5


def compute_average_precision(
    samples: Sequence[LabeledImage], predictions: Sequence[Detections], masks: bool
) -> dict[str, Any]:
    """Compute COCO's metrics for boxes or for masks.

    Args:
        samples: the ground truth of each image.
        predictions: the detections of each image, including those with low scores.
        masks: match by mask IoU and rank by `mask_scores`, instead of by box IoU and `scores`.

    Returns:
        "ap", "ap50", "ap75" and "recall" in percent, or None where there is no ground truth. "by_class" and "by_size"
        hold the same keys for each class and area range. "precision_by_recall" holds (R,) precisions at IoU 0.5 for
        each class.
    """
    precision, recall = _run_coco_eval(samples, predictions, masks)

    by_class = {}
    precision_by_recall = {}
    for class_index, class_name in enumerate(samples[0].labels.class_names):
        class_precision = precision[:, :, class_index, ALL_AREAS_INDEX]
        class_recall = recall[:, class_index, ALL_AREAS_INDEX]
        has_ground_truth = class_recall[IOU_50_INDEX] >= 0
        if has_ground_truth:
            by_class[class_name] = _summarize(class_precision, class_recall)
            precision_by_recall[class_name] = class_precision[IOU_50_INDEX].round(4).tolist()
    by_size = {
        range_name: _summarize(precision[..., range_index], recall[..., range_index])
        for range_index, range_name in enumerate(AREA_RANGE_NAMES, start=1)
    }
    return {
        **_summarize(precision[..., ALL_AREAS_INDEX], recall[..., ALL_AREAS_INDEX]),
        "by_class": by_class,
        "by_size": by_size,
        "precision_by_recall": precision_by_recall,
    }


def _run_coco_eval(
    samples: Sequence[LabeledImage], predictions: Sequence[Detections], masks: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return precision (T, R, K, A) and recall (T, K, A). Entries without ground truth are -1."""
    class_names = samples[0].labels.class_names
    if masks:
        samples = [sample.with_masks() for sample in samples]
        predictions = [replace(detections, scores=detections.mask_scores) for detections in predictions]
    else:
        predictions = [replace(detections, masks=[None] * len(detections)) for detections in predictions]

    annotations: list[dict[str, Any]] = []
    for image_id, detections in enumerate(predictions, start=1):
        for annotation in to_coco_annotations(detections, image_id, include_scores=True):
            annotations.append({"id": len(annotations) + 1, **annotation})
    gt_dataset = to_coco(samples, class_names)
    predicted_dataset = gt_dataset | {"annotations": annotations}

    iou_type: Any = "segm" if masks else "bbox"
    coco_eval = hotcoco.COCOeval(hotcoco.COCO(gt_dataset), hotcoco.COCO(predicted_dataset), iou_type)
    coco_eval.params.max_dets = [max(1, *map(len, predictions))]
    coco_eval.evaluate()
    coco_eval.accumulate()
    results: Any = coco_eval.eval
    # The last axis is that of `max_dets`.
    return np.asarray(results["precision"])[..., 0], np.asarray(results["recall"])[..., 0]


def _summarize(precision: np.ndarray, recall: np.ndarray) -> dict[str, float | None]:
    """Average precision (T, ...) and recall (T, ...) over all axes."""
    return {
        "ap": _compute_mean_percentage(precision),
        "ap50": _compute_mean_percentage(precision[IOU_50_INDEX]),
        "ap75": _compute_mean_percentage(precision[IOU_75_INDEX]),
        "recall": _compute_mean_percentage(recall),
    }


def _compute_mean_percentage(values: np.ndarray) -> float | None:
    valid_values = values[values >= 0]
    if valid_values.size == 0:
        return None
    return float(100 * valid_values.mean())
