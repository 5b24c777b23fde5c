"""AP, the metrics at a score threshold, and the selection of that threshold."""

from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from d2agri import Detections, Mask
from d2agri.calibration.scale import FixedScale
from d2agri.data.formats.coco import to_coco, to_coco_annotations
from d2agri.data.records import LabeledImage
from d2agri.evaluation.matching import select_score_threshold
from d2agri.evaluation.metrics import compute_metrics

CLASS_NAMES = ("a", "b")


def make_detections(boxes, classes=None, scores=None):
    """Return detections whose masks are the ellipses in their boxes, without polygons."""
    classes = [0] * len(boxes) if classes is None else classes
    detections = Detections.from_arrays(boxes, classes, CLASS_NAMES, 700, 700, scores)
    masks = [Mask(mask.pixels, mask.x, mask.y) for mask in detections.get_masks_or_ellipses()]
    return replace(detections, masks=masks)


def make_sample(labels, crowd_boxes=()):
    return LabeledImage("image", None, labels, make_detections(crowd_boxes))


def generate_noisy_predictions():
    """Return samples, and predictions that miss two objects of each and add five."""
    rng = np.random.default_rng(0)
    samples = []
    predictions = []
    for gt_count, crowd_boxes in [(30, []), (0, []), (12, [[0, 0, 300, 300]]), (20, [])]:
        top_left_corners = rng.uniform(20, 500, (gt_count + 5, 2))
        sizes = rng.uniform(10, 150, (gt_count + 5, 2))
        boxes = np.hstack([top_left_corners, top_left_corners + sizes])
        classes = rng.integers(2, size=gt_count + 5)
        samples.append(make_sample(make_detections(boxes[:gt_count], classes[:gt_count]), crowd_boxes))
        predicted_boxes = boxes[2:] + rng.normal(0, 2, (gt_count + 3, 4))
        predictions.append(make_detections(predicted_boxes, classes[2:], rng.random(gt_count + 3)))
    return samples, predictions


def run_pycocotools(samples, predictions, iou_type):
    """Return `COCOeval.stats` in percent."""
    coco_gt = COCO()
    coco_gt.dataset = to_coco(samples, CLASS_NAMES)
    coco_gt.createIndex()
    # pycocotools derives a detection's area from whichever of these keys is present.
    unused_key = "segmentation" if iou_type == "bbox" else "bbox"
    results = []
    for image_id, detections in enumerate(predictions, start=1):
        for annotation in to_coco_annotations(detections, image_id, include_scores=True):
            del annotation[unused_key]
            results.append(annotation)
    coco_eval = COCOeval(coco_gt, coco_gt.loadRes(results), iou_type)
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    return 100 * coco_eval.stats


@pytest.mark.parametrize(("task", "iou_type"), [("box", "bbox"), ("mask", "segm")])
def test_compute_metrics_matches_pycocotools(task, iou_type):
    samples, predictions = generate_noisy_predictions()
    expected = run_pycocotools(samples, predictions, iou_type)

    actual = compute_metrics(samples, predictions, 0.5, masks=True)[task]

    by_size = actual["by_size"].values()
    assert [actual["ap"], actual["ap50"], actual["ap75"]] == pytest.approx(expected[0:3])
    assert [metrics["ap"] for metrics in by_size] == pytest.approx(expected[3:6])
    assert actual["recall"] == pytest.approx(expected[8])
    assert [metrics["recall"] for metrics in by_size] == pytest.approx(expected[9:12])
    assert 20 < actual["ap"] < 90


def test_compute_metrics_scores_400_perfect_detections_as_100():
    labels = make_detections([[x, y, x + 20, y + 15] for x in range(10, 610, 30) for y in range(10, 610, 30)])
    actual = compute_metrics([make_sample(labels)], [labels], 0.5, masks=True)
    assert actual["box"]["ap"] == 100
    assert actual["mask"]["ap"] == 100
    assert actual["count_error"] == 0


def test_compute_metrics_scores_no_detections_as_0():
    sample = make_sample(make_detections([[5, 5, 30, 30]]))
    actual = compute_metrics([sample], [make_detections([])], 0.5, masks=True)
    assert actual["box"]["ap"] == 0
    assert actual["mask"]["ap"] == 0
    assert actual["f1"] == 0
    assert actual["count_error"] == 100


def test_compute_metrics_counts_and_measures_errors_at_the_threshold():
    labels = make_detections([[10, 10, 110, 60], [200, 10, 300, 60], [400, 10, 500, 60]])
    boxes = [[10, 10, 120, 60], [200, 10, 300, 60], [10, 300, 60, 350], [300, 300, 350, 350], [400, 10, 500, 60]]
    detections = make_detections(boxes, classes=[0, 1, 0, 0, 0], scores=[0.9, 0.8, 0.7, 0.6, 0.3])

    actual = compute_metrics([make_sample(labels)], [detections], 0.5, masks=True, scale=FixedScale(0.5))

    assert [actual["precision"], actual["recall"], actual["count_error"]] == pytest.approx([25, 100 / 3, 100 / 3])
    assert actual["confusion"]["counts"] == [[1, 1, 1], [0, 0, 0], [2, 0, 0]]
    assert [actual["missed"], actual["false"], actual["wrong_class"]] == [1, 2, 1]
    assert actual["centre_offset_px"]["mean"] == 5
    assert actual["length_error_percent"]["bias"] == pytest.approx(10, abs=0.3)
    assert actual["length_error_mm"]["median"] == pytest.approx(5, abs=0.2)


def test_compute_metrics_uses_the_same_matches_for_recall_and_confusion():
    labels = make_detections([[10, 10, 110, 60], [10, 15, 110, 65]], classes=[0, 1])
    # Each box has a higher IoU with the label of the other class. Disjoint masks prevent duplicate suppression.
    masks = [Mask(np.ones((5, 5)), 20, 20), Mask(np.ones((5, 5)), 20, 40)]
    detections = replace(labels, classes=np.array([1, 0]), masks=masks)

    actual = compute_metrics([make_sample(labels)], [detections], 0.5, masks=False)

    assert actual["recall"] == 100
    assert actual["confusion"]["counts"] == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_select_score_threshold_lies_midway_between_true_and_false_positives():
    detections = make_detections([[10, 10, 50, 50], [100, 100, 150, 150]], scores=[0.4, 0.2])
    sample = make_sample(detections[:1])
    assert select_score_threshold([sample], [detections]) == pytest.approx(0.3, abs=0.011)
