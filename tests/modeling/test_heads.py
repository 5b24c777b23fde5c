"""Tests of the pooler, the mask heads and the selection of detections."""

import pytest
import torch
import torch.nn.functional as F
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from torch.testing import assert_close

from d2agri.modeling.box_selection import DetectionSelector, NMSConfig
from d2agri.modeling.dense_heads.yolact_heads import MaskRescorer
from d2agri.modeling.roi_heads.boundary_mask_head import compute_boundary_targets
from d2agri.modeling.roi_heads.pooler import PyramidPooler


@pytest.mark.parametrize(("canonical_level", "sampling_ratio"), [(4, 2), (5, 1)])
def test_pyramid_pooler_equals_roi_pooler_in_outputs_and_gradients(canonical_level, sampling_ratio):
    torch.manual_seed(0)
    strides = [4, 8, 16, 32]
    features = [torch.randn(2, 3, 320 // stride, 480 // stride, requires_grad=True) for stride in strides]
    # Sizes from 1 to 512 pixels cover all levels, and some boxes extend beyond the image.
    top_left = torch.rand(40, 2) * 300 - 20
    sizes = 2 ** (torch.rand(40, 1) * 8 + torch.rand(40, 2))
    boxes = torch.cat([top_left, top_left + sizes], dim=1)
    batch_indices = torch.arange(40) // 20
    scales = [1 / stride for stride in strides]
    roi_pooler = ROIPooler(7, scales, sampling_ratio, "ROIAlignV2", canonical_level=canonical_level)

    actual = PyramidPooler(7, strides, sampling_ratio, canonical_level)(features, boxes, batch_indices)

    expected = roi_pooler(features, [Boxes(boxes[:20]), Boxes(boxes[20:])])
    assert_close(actual, expected, atol=1e-4, rtol=0)
    actual_gradients = torch.autograd.grad(actual.square().sum(), features)
    expected_gradients = torch.autograd.grad(expected.square().sum(), features)
    assert_close(actual_gradients, expected_gradients, atol=1e-3, rtol=1e-4)


def test_compute_boundary_targets_returns_the_inner_boundary():
    # A 4 x 4 square that touches the right edge of its map.
    masks = F.pad(torch.ones(1, 4, 4), (1, 0, 1, 1))
    boundaries = compute_boundary_targets(masks)
    assert boundaries.sum() == 12
    assert not boundaries[0, 2:4, 2:4].any()


@pytest.mark.parametrize(("max_detections", "expected_cutoff"), [(3, pytest.approx(0.7)), (7, 0)])
def test_detection_selector_reports_the_score_at_which_it_truncates(max_detections, expected_cutoff):
    # Six disjoint boxes with scores 0.9, 0.8, ..., 0.4.
    boxes = (torch.arange(6.0)[:, None] * 20 + torch.tensor([0, 0, 10, 10]))[None]
    scores = torch.linspace(0.9, 0.4, 6).view(1, 6, 1)
    selector = DetectionSelector(NMSConfig(), score_floor=0.05, max_detections=100)

    detections, _ = selector(boxes, scores, torch.tensor([[200, 200]]), max_detections)

    assert detections.cutoff.item() == expected_cutoff


def test_mask_rescorer_clamps_negative_predictions_only_in_evaluation_mode():
    rescorer = MaskRescorer(num_classes=1)
    torch.nn.init.constant_(rescorer.classifier.bias, -5)
    mask_probs = torch.rand(2, 64, 64)
    classes = torch.zeros(2, dtype=torch.long)

    rescorer(mask_probs, classes).sum().backward()

    assert rescorer.classifier.bias.grad == 2
    assert not rescorer.eval()(mask_probs, classes).any()
