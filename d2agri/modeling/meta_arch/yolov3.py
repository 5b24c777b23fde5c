"""YOLOv3 (https://arxiv.org/abs/1804.02767).

Shape legend:
    B: number of images in the batch
    H, W: height and width of the network input
    Hi, Wi: height and width of the i-th level
    A: number of anchors per location, 3
    N: number of predictions per image, sum(Hi * Wi * A), ordered by level, row, column and anchor
    G: number of ground-truth objects per image, including padding
    C: number of foreground classes
    P: number of positive predictions in the batch

A raw prediction has 5 + C values: the logits of the center's (x, y) offset within its cell, the logarithms of the
ratios of (width, height) to the anchor's, the objectness logit, and the class logits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import ImageList
from torch import Tensor

from d2agri.config.validation import validate_choice
from d2agri.errors import InputError
from d2agri.modeling.box_selection import PaddedDetections
from d2agri.modeling.meta_arch.detector import Detector
from d2agri.modeling.necks.yolo_neck import YoloNeck
from d2agri.modeling.targets import Targets
from d2agri.ops.reference import box_overlap

FEATURE_STRIDES = {"res3": 8, "res4": 16, "res5": 32}
ANCHORS_PER_LEVEL = 3
NUM_ANCHORS = ANCHORS_PER_LEVEL * len(FEATURE_STRIDES)
# The anchors of the tomato paper. They are used until training has clustered others from a dataset.
DEFAULT_ANCHORS = [(53, 55), (87, 85), (97, 136), (115, 108), (122, 75), (137, 136), (169, 161), (203, 210), (283, 290)]

BOX_LOSS_WEIGHT = 5.0
NO_OBJECT_LOSS_WEIGHT = 0.5
# An unassigned prediction with at least this IoU with an object is ignored instead of negative.
IGNORE_IOU_THRESHOLD = 0.5
MAX_LOG_SIZE_RATIO = 5


class YoloAssignment(NamedTuple):
    """The positive predictions of a batch. An object may have several."""

    batch_indices: Tensor  # (P,)
    gt_indices: Tensor  # (P,) in [0, G)
    prediction_indices: Tensor  # (P,) in [0, N)
    gt_deltas: Tensor  # (P, 4) the center's offset within its cell, in [0, 1], and the logarithms of the size ratios


def _compute_shape_iou(sizes1: Tensor, sizes2: Tensor) -> Tensor:
    """Compute the IoU of concentric boxes from their widths and heights (..., 2), with broadcasting."""
    return box_overlap(F.pad(sizes1, (2, 0)), F.pad(sizes2, (2, 0)))


@META_ARCH_REGISTRY.register()
class YOLOv3(Detector):
    """Single-stage box detector with three levels of three anchors each. It predicts no masks."""

    anchors: Tensor  # (9, 2) width and height

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        neck: YoloNeck,
        anchors: Sequence[Sequence[float]],
        extra_anchor_iou: float,
        box_reg_loss_type: str,
        objectness_loss_type: str,
        initial_objectness_logit: float,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            backbone: A backbone that outputs the feature maps in `FEATURE_STRIDES`.
            neck: Predicts A * (5 + C) channels for each of these feature maps.
            anchors: Nine (width, height) pairs in input pixels, three per level, starting at stride 8.
            extra_anchor_iou: An object is assigned to its best anchor, and to every anchor with a higher shape IoU
                than this.
            box_reg_loss_type: "mse" on the regression targets, or "ciou" on the decoded boxes.
            objectness_loss_type: "mse" on the probabilities, or "bce".
            initial_objectness_logit: Initial bias of the objectness outputs.
            kwargs: See `Detector`.
        """
        super().__init__(**kwargs)
        self.backbone = backbone
        self.neck = neck
        self.extra_anchor_iou = extra_anchor_iou
        self.box_reg_loss_type = box_reg_loss_type
        self.objectness_loss_type = objectness_loss_type
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32), persistent=False)
        if self.anchors.shape != (NUM_ANCHORS, 2):
            raise InputError(f"MODEL.YOLO.ANCHORS must have {NUM_ANCHORS} (width, height) pairs, got {anchors}.")

        # Nearly all predictions are background. Without a low prior, their gradients would dominate early training.
        for name, parameter in neck.classifier.named_parameters():
            if name.endswith("bias"):
                parameter.data.view(ANCHORS_PER_LEVEL, -1)[:, 4] = initial_objectness_logit

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        yolo_cfg = cfg.MODEL.YOLO
        backbone = build_backbone(cfg)
        backbone_shape = backbone.output_shape()
        neck = YoloNeck(
            in_channels=[backbone_shape[name].channels for name in FEATURE_STRIDES],
            conv_dims=yolo_cfg.NECK_DIMS,
            num_convs=yolo_cfg.NECK_CONVS,
            out_channels=ANCHORS_PER_LEVEL * (5 + cfg.MODEL.ROI_HEADS.NUM_CLASSES),
            activation=yolo_cfg.ACTIVATION,
        )
        box_reg_loss_type = validate_choice("MODEL.YOLO.BOX_LOSS", yolo_cfg.BOX_LOSS, "mse", "ciou")
        objectness_loss_type = validate_choice("MODEL.YOLO.OBJECTNESS_LOSS", yolo_cfg.OBJECTNESS_LOSS, "mse", "bce")
        return {
            **super().from_config(cfg),
            "backbone": backbone,
            "neck": neck,
            "anchors": yolo_cfg.ANCHORS or DEFAULT_ANCHORS,
            "extra_anchor_iou": yolo_cfg.EXTRA_ANCHOR_IOU,
            "box_reg_loss_type": box_reg_loss_type,
            "objectness_loss_type": objectness_loss_type,
            "initial_objectness_logit": yolo_cfg.FIRST_OBJECTNESS,
        }

    def _predict_dense(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the network, and decode the box of every prediction.

        Args:
            images: (B, 3, H, W) normalized and padded.

        Returns:
            pred_boxes: (B, N, 4) as (x1, y1, x2, y2) in input pixels.
            raw_predictions: (B, N, 5 + C)
        """
        features = self.backbone(images)
        outputs = self.neck([features[name] for name in FEATURE_STRIDES])
        anchors_per_level = self.anchors.split(ANCHORS_PER_LEVEL)

        pred_boxes = []
        raw_predictions = []
        for output, stride, anchors in zip(outputs, FEATURE_STRIDES.values(), anchors_per_level, strict=True):
            raw = output.float().permute(0, 2, 3, 1).unflatten(3, (ANCHORS_PER_LEVEL, -1))  # (B, Hi, Wi, A, 5 + C)
            y = torch.arange(raw.shape[1], device=raw.device)
            x = torch.arange(raw.shape[2], device=raw.device)
            cells = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)[:, :, None]  # (Hi, Wi, 1, 2)
            centers = (raw[..., :2].sigmoid() + cells) * stride
            half_sizes = raw[..., 2:4].clamp(-MAX_LOG_SIZE_RATIO, MAX_LOG_SIZE_RATIO).exp() * anchors / 2
            pred_boxes.append(torch.cat([centers - half_sizes, centers + half_sizes], dim=4).flatten(1, 3))
            raw_predictions.append(raw.flatten(1, 3))
        return torch.cat(pred_boxes, dim=1), torch.cat(raw_predictions, dim=1)

    @torch.no_grad()
    def assign_targets(self, targets: Targets, input_size: Sequence[int]) -> YoloAssignment:
        """Assign each object to the anchors that match its shape, in the cells that contain its center.

        Args:
            targets: The ground truth.
            input_size: (H, W).
        """
        gt_sizes = targets.boxes[..., 2:] - targets.boxes[..., :2]
        shape_iou = _compute_shape_iou(gt_sizes[:, :, None], self.anchors)  # (B, G, 9)
        is_best_anchor = F.one_hot(shape_iou.argmax(dim=2), NUM_ANCHORS).bool()
        is_assigned = (is_best_anchor | (shape_iou > self.extra_anchor_iou)) & targets.valid_mask[..., None]
        batch_indices, gt_indices, anchor_indices = is_assigned.nonzero(as_tuple=True)
        levels = anchor_indices // ANCHORS_PER_LEVEL

        # Per level: its stride, its (Wi, Hi), and the index of its first prediction.
        input_height, input_width = input_size
        strides = anchor_indices.new_tensor(list(FEATURE_STRIDES.values()))
        grid_sizes = anchor_indices.new_tensor([input_width, input_height]) // strides[:, None]
        predictions_per_level = ANCHORS_PER_LEVEL * grid_sizes.prod(dim=1)
        level_offsets = predictions_per_level.cumsum(dim=0) - predictions_per_level

        # Per positive prediction. Centers are in cells.
        gt_sizes = gt_sizes[batch_indices, gt_indices]
        centers = (targets.boxes[batch_indices, gt_indices, :2] + gt_sizes / 2) / strides[levels, None]
        cells = centers.long().minimum(grid_sizes[levels] - 1)
        locations = cells[:, 1] * grid_sizes[levels, 0] + cells[:, 0]
        prediction_indices = level_offsets[levels] + ANCHORS_PER_LEVEL * locations + anchor_indices % ANCHORS_PER_LEVEL
        log_size_ratios = (gt_sizes / self.anchors[anchor_indices]).log()
        gt_deltas = torch.cat([centers - cells, log_size_ratios], dim=1)
        return YoloAssignment(batch_indices, gt_indices, prediction_indices, gt_deltas)

    def compute_losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """See `Detector.compute_losses`.

        Returns:
            "loss_box", "loss_objectness" and "loss_class", each summed over the predictions and divided by B.
        """
        pred_boxes, raw_predictions = self._predict_dense(images.tensor)
        input_size = images.tensor.shape[2:]
        batch_indices, gt_indices, prediction_indices, gt_deltas = self.assign_targets(targets, input_size)
        positive_predictions = raw_predictions[batch_indices, prediction_indices]  # (P, 5 + C)

        if self.box_reg_loss_type == "ciou":
            gt_boxes = targets.boxes[batch_indices, gt_indices]
            loss_box = (1 - box_overlap(pred_boxes[batch_indices, prediction_indices], gt_boxes, "ciou")).sum()
        else:
            pred_deltas = torch.cat([positive_predictions[:, :2].sigmoid(), positive_predictions[:, 2:4]], dim=1)
            loss_box = F.mse_loss(pred_deltas, gt_deltas, reduction="sum")

        overlaps_object = (targets.compute_iou(pred_boxes.detach()) >= IGNORE_IOU_THRESHOLD).any(dim=1)
        ignore_mask = overlaps_object | targets.is_inside_crowd(pred_boxes.detach())
        objectness_weights = NO_OBJECT_LOSS_WEIGHT * ~ignore_mask
        objectness_weights[batch_indices, prediction_indices] = 1
        objectness_logits = raw_predictions[..., 4]
        gt_objectness = torch.zeros_like(objectness_logits)
        gt_objectness[batch_indices, prediction_indices] = 1
        if self.objectness_loss_type == "bce":
            objectness_losses = F.binary_cross_entropy_with_logits(objectness_logits, gt_objectness, reduction="none")
        else:
            objectness_losses = (objectness_logits.sigmoid() - gt_objectness) ** 2
        loss_objectness = (objectness_weights * objectness_losses).sum()

        class_logits = positive_predictions[:, 5:]
        gt_classes = F.one_hot(targets.classes[batch_indices, gt_indices], class_logits.shape[1]).float()
        loss_class = F.binary_cross_entropy_with_logits(class_logits, gt_classes, reduction="sum")

        batch_size = len(images)
        return {
            "loss_box": BOX_LOSS_WEIGHT * loss_box / batch_size,
            "loss_objectness": loss_objectness / batch_size,
            "loss_class": loss_class / batch_size,
        }

    def detect(self, images: Tensor, image_sizes: Tensor, max_detections: int) -> PaddedDetections:
        """See `Detector.detect`. A score is the product of the objectness and the class probability."""
        pred_boxes, raw_predictions = self._predict_dense(images)
        pred_scores = raw_predictions[..., 4:5].sigmoid() * raw_predictions[..., 5:].sigmoid()
        detections, _ = self.selector(pred_boxes, pred_scores, image_sizes, max_detections)
        return detections
