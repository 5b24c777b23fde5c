import numpy as np
import pytest
from pycocotools import mask as coco_mask

from d2agri.structures.boxes import compute_sparse_iou


def xywh_to_xyxy(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


@pytest.mark.parametrize("seed", range(5))
def test_compute_sparse_iou_matches_dense_coco_iou(seed):
    # Small integer coordinates produce shared edges and empty boxes.
    rng = np.random.default_rng(seed)
    boxes1 = rng.integers(0, 12, (40, 4)).astype(float)
    boxes2 = rng.integers(0, 12, (25, 4)).astype(float)
    expected = coco_mask.iou(boxes1, boxes2, [0] * 25)

    indices1, indices2, ious = compute_sparse_iou(xywh_to_xyxy(boxes1), xywh_to_xyxy(boxes2))

    actual = np.zeros((40, 25))
    np.add.at(actual, (indices1, indices2), ious)  # accumulates, so that a duplicate pair fails the test
    assert actual == pytest.approx(expected)
