"""Add a model to d2agri: a minimal anchor-free box detector, in the style of FCOS.

    python examples/custom_model.py DATASET OUTPUT_DIRECTORY [KEY VALUE ...]

A model file stores the registered name of its class and no code, so import this module before loading one.

Shape legend:
    B: number of images in the batch
    G: number of ground-truth objects per image, including padding
    N: number of locations of the feature map
    C: number of classes
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import ImageList
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from d2agri import workflows
from d2agri.modeling import Detector
from d2agri.modeling.box_selection import PaddedDetections, batched_gather
from d2agri.modeling.targets import Targets


@META_ARCH_REGISTRY.register()
class PointDetector(Detector):
    """Predicts class logits, and the distances to the four edges of a box, at each location of one feature map."""

    @configurable
    def __init__(self, *, backbone: Backbone, in_feature: str, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone = backbone
        self.in_feature = in_feature
        feature_shape = backbone.output_shape()[in_feature]
        self.stride = feature_shape.stride
        # Fine-tuning on other classes reinitializes the layers that have "classifier" in their name.
        self.classifier = nn.Conv2d(feature_shape.channels, num_classes, 3, padding=1)
        self.regressor = nn.Conv2d(feature_shape.channels, 4, 3, padding=1)
        nn.init.constant_(self.classifier.bias, -4.6)  # a prior probability of 0.01

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            **super().from_config(cfg),
            "backbone": build_backbone(cfg),
            "in_feature": "p3",
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
        }

    def _predict_dense(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the locations (N, 2) in input pixels, their boxes (B, N, 4) and their class logits (B, N, C)."""
        feature = self.backbone(images)[self.in_feature]
        y = torch.arange(feature.shape[2], device=feature.device)
        x = torch.arange(feature.shape[3], device=feature.device)
        points = (torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).flatten(0, 1) + 0.5) * self.stride

        pred_logits = self.classifier(feature).float().flatten(2).mT
        distances = F.softplus(self.regressor(feature).float().flatten(2).mT) * self.stride
        pred_boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=2)
        return points, pred_boxes, pred_logits

    def compute_losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        points, pred_boxes, pred_logits = self._predict_dense(images.tensor)

        # A location is positive if it lies within 1.5 strides of the center of an object.
        gt_centers = (targets.boxes[..., :2] + targets.boxes[..., 2:]) / 2
        center_distances = (gt_centers[:, :, None] - points).norm(dim=3)  # (B, G, N)
        center_distances = center_distances.masked_fill(~targets.valid_mask[..., None], torch.inf)
        min_distances, matched_idxs = center_distances.min(dim=1)
        positive_mask = min_distances < 1.5 * self.stride

        gt_boxes = batched_gather(targets.boxes, matched_idxs)
        gt_classes = batched_gather(targets.classes, matched_idxs)
        gt_labels = F.one_hot(gt_classes, pred_logits.shape[2]) * positive_mask[..., None]
        loss_cls = sigmoid_focal_loss(pred_logits, gt_labels.float(), reduction="sum")
        loss_box_reg = generalized_box_iou_loss(pred_boxes[positive_mask], gt_boxes[positive_mask], reduction="sum")
        num_positives = positive_mask.sum().clamp(min=1)
        return {"loss_cls": loss_cls / num_positives, "loss_box_reg": loss_box_reg / num_positives}

    def detect(self, images: Tensor, image_sizes: Tensor, max_detections: int) -> PaddedDetections:
        _, pred_boxes, pred_logits = self._predict_dense(images)
        detections, _ = self.selector(pred_boxes, pred_logits.sigmoid(), image_sizes, max_detections)
        return detections


def train_point_detector(dataset: Path, output_directory: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train a `PointDetector` with the recipe of the `tomato` config, and return its validation metrics."""
    model_overrides = [
        *("MODEL.META_ARCHITECTURE", "PointDetector"),
        *("MODEL.BACKBONE.NAME", "build_yolact_fpn_backbone"),
        *("MODEL.FPN.IN_FEATURES", "['res3', 'res4', 'res5']"),
        *("MODEL.FPN.OUT_CHANNELS", "64"),
        *("MODEL.FPN.NORM", "BN"),
    ]
    return workflows.train(dataset, output_directory, model="tomato", settings=[*model_overrides, *overrides])


if __name__ == "__main__":
    print(train_point_detector(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
