"""Tests of anchor generation, matching, sampling and mask targets."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, pairwise_iou
from torch.testing import assert_close

from d2agri.modeling.anchor_generator import YolactAnchorGenerator
from d2agri.modeling.dense_heads.yolact_losses import YolactCriterion
from d2agri.modeling.mask_targets import MaskTargets
from d2agri.modeling.matcher import match_low_quality_anchors
from d2agri.modeling.sampling import subsample_candidates
from d2agri.modeling.targets import Targets
from d2agri.structures import Mask
from tests.modeling.helpers import build_test_model


def test_yolact_anchor_generator_spaces_anchors_evenly_over_the_input():
    anchor_generator = YolactAnchorGenerator(sizes=[[24]], aspect_ratios=[1, 4])
    anchors = anchor_generator([torch.zeros(1, 1, 2, 5)], input_size=(100, 550))
    assert anchors[:3].tolist() == [[43, 13, 67, 37], [31, 19, 79, 31], [153, 13, 177, 37]]


def match_sequentially(iou, valid_mask):
    """Reference implementation: repeatedly assign the pair with the highest remaining IoU."""
    assigned_anchors = torch.full(valid_mask.shape, -1)
    num_anchors = iou.shape[2]
    for image_index, image_iou in enumerate(iou.masked_fill(~valid_mask[..., None], -1)):
        while image_iou.max() >= 0:
            gt_index, anchor_index = divmod(image_iou.argmax().item(), num_anchors)
            assigned_anchors[image_index, gt_index] = anchor_index
            image_iou[gt_index, :] = -1
            image_iou[:, anchor_index] = -1
    return assigned_anchors


@pytest.mark.parametrize("seed", range(5))
def test_match_low_quality_anchors_equals_sequential_matching(seed):
    torch.manual_seed(seed)
    iou = torch.rand(3, 6, 8)
    valid_mask = torch.rand(3, 6) > 0.2
    expected = match_sequentially(iou, valid_mask)
    actual = match_low_quality_anchors(iou, valid_mask)
    assert torch.equal(actual, expected)


def test_yolact_label_anchors_applies_iou_thresholds_and_ignores_crowds():
    anchors = torch.tensor(
        [
            [0.0, 0, 10, 10],  # IoU 1
            [0, 0, 10, 20],  # IoU 0.5
            [0, 0, 10, 22],  # IoU 0.45
            [0, 0, 10, 30],  # IoU 0.33
            [50, 50, 60, 60],  # inside the crowd region
        ]
    )
    targets = Targets.from_lists(
        boxes=[np.array([[0, 0, 10, 10]])], classes=[np.zeros(1)], crowd_boxes=[np.array([[40, 40, 70, 70]])], masks=[]
    )
    criterion = YolactCriterion(
        iou_thresholds=[0.4, 0.5], box_reg_loss_type="ciou", max_masks_per_image=9, num_mask_points=0
    )

    labels = criterion.label_anchors(anchors, targets)

    assert labels.positive_mask[0].tolist() == [True, True, False, False, False]
    assert labels.negative_mask[0].tolist() == [False, False, False, True, False]


def make_random_boxes(rng, count):
    top_left = 70 * rng.random((count, 2))
    sizes = 15 + 50 * rng.random((count, 2))
    return np.hstack([top_left, top_left + sizes]).round()


def test_rpn_anchors_and_labels_equal_those_of_detectron2(small_model_overrides):
    _, model = build_test_model("rice", *small_model_overrides("rice"))
    rpn = model.proposal_generator
    features = [torch.zeros(3, 32, 96 // stride, 160 // stride) for stride in (4, 8, 16, 32)]
    rng = np.random.default_rng(0)
    gt_boxes = [make_random_boxes(rng, count) for count in (9, 0, 4)]
    gt_classes = [np.zeros(len(boxes)) for boxes in gt_boxes]
    targets = Targets.from_lists(gt_boxes, gt_classes, crowd_boxes=[np.zeros((0, 4))] * 3, masks=[])

    anchor_grids = rpn.generate_anchor_grids(features)
    actual = rpn.label_anchors(anchor_grids, targets)

    expected_anchors = Boxes.cat(rpn.anchor_generator(features))
    assert_close(torch.cat([anchor_grid.view(-1, 4) for anchor_grid in anchor_grids]), expected_anchors.tensor)
    for index, boxes in enumerate(gt_boxes):
        # Rounding makes the IoU of anchors that tie for an object's best exactly equal.
        iou = pairwise_iou(Boxes(boxes), expected_anchors).round(decimals=4)
        expected_idxs, expected_labels = rpn.anchor_matcher(iou)
        positive_mask = actual.positive_mask[index]
        assert torch.equal(positive_mask, expected_labels == 1)
        assert torch.equal(actual.negative_mask[index], expected_labels == 0)
        assert torch.equal(actual.matched_idxs[index, positive_mask], expected_idxs[positive_mask])


def test_subsample_candidates_limits_positives_and_fills_with_negatives():
    indices = torch.arange(100)
    # The three images have 50, 2 and 2 positives, and 40, 40 and 3 negatives.
    positive_mask = indices < torch.tensor([[50], [2], [2]])
    negative_mask = indices >= torch.tensor([[60], [60], [97]])

    sampled_indices, valid_mask = subsample_candidates(
        positive_mask, negative_mask, num_samples=10, positive_fraction=0.3
    )

    assert (positive_mask.gather(1, sampled_indices) & valid_mask).sum(dim=1).tolist() == [3, 2, 2]
    assert (negative_mask.gather(1, sampled_indices) & valid_mask).sum(dim=1).tolist() == [7, 8, 3]
    assert valid_mask.sum(dim=1).tolist() == [10, 10, 5]
    # Positives come first.
    assert (sampled_indices[:, :2] < 50).all()


def test_crop_and_resize_equals_interpolation_of_full_size_masks():
    full_masks = F.pad(torch.rand(2, 9, 14) > 0.4, (20, 6, 0, 15))  # (2, 24, 40)
    mask_targets = MaskTargets.from_masks([[Mask(pixels) for pixels in full_masks.numpy()]], max_objects=2)
    image_boxes = torch.tensor([[0.0, 0, 40, 24]] * 2)

    actual = mask_targets.crop_and_resize(torch.tensor([0, 0]), torch.tensor([0, 1]), image_boxes, (6, 16))

    expected = F.interpolate(full_masks[None].float(), (6, 16), mode="bilinear")[0]
    assert_close(actual, expected)
