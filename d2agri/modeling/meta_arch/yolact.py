"""YOLACT (https://arxiv.org/abs/1904.02689) and YOLACT++ (https://arxiv.org/abs/1912.06218).

Shape legend:
    B: number of images in the batch
    N: total number of anchors
    C: number of foreground classes
    D: maximum number of detections per image
    K: number of prototypes
    Hp, Wp: height and width of the prototypes
    M: number of detections whose masks are predicted
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import ImageList
from torch import Tensor, nn

from d2agri.errors import InputError
from d2agri.modeling.anchor_generator import YolactAnchorGenerator
from d2agri.modeling.box_selection import PaddedDetections, batched_gather
from d2agri.modeling.dense_heads.prototype_grid import compute_crop_masks, scale_boxes_to_grid, size_to_xy
from d2agri.modeling.dense_heads.yolact_heads import MaskRescorer, PredictionHead, ProtoNet, decode_boxes
from d2agri.modeling.dense_heads.yolact_losses import YolactCriterion, downsample_gt_masks
from d2agri.modeling.meta_arch.detector import Detector, MaskMaps
from d2agri.modeling.targets import Targets
from d2agri.structures.network_output import ImageSize


@META_ARCH_REGISTRY.register()
class YOLACT(Detector):
    """Single-stage instance segmentation.

    Each anchor predicts a box, a class and K coefficients. Its mask is the linear combination of the image's K
    prototype masks with these coefficients, cropped to the box.
    """

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        head_in_features: list[str],
        proto_in_feature: str,
        anchor_generator: YolactAnchorGenerator,
        head: PredictionHead,
        protonet: ProtoNet,
        semantic_head: nn.Module | None,
        rescorer: MaskRescorer | None,
        criterion: YolactCriterion,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            backbone: A backbone with a feature pyramid.
            head_in_features: Names of the pyramid levels that `head` is applied to.
            proto_in_feature: Name of the pyramid level that `protonet` and `semantic_head` are applied to.
            anchor_generator: Generates the anchors of `head_in_features`.
            head: Predicts box deltas, class logits and mask coefficients for each anchor.
            protonet: Predicts the prototype masks.
            semantic_head: Predicts C logits per location for the auxiliary semantic loss. None disables that loss.
            rescorer: Predicts the mask IoU, by which mask scores are multiplied. None disables rescoring.
            criterion: Labels the anchors and computes the losses.
            kwargs: See `Detector`.
        """
        super().__init__(**kwargs)
        self.backbone = backbone
        self.head_in_features = head_in_features
        self.proto_in_feature = proto_in_feature
        self.anchor_generator = anchor_generator
        self.head = head
        self.protonet = protonet
        self.semantic_head = semantic_head
        self.rescorer = rescorer
        self.criterion = criterion

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        yolact_cfg = cfg.MODEL.YOLACT
        anchor_cfg = cfg.MODEL.ANCHOR_GENERATOR
        in_channels = cfg.MODEL.FPN.OUT_CHANNELS
        num_classes = cfg.MODEL.ROI_HEADS.NUM_CLASSES
        if len(anchor_cfg.SIZES) != len(yolact_cfg.IN_FEATURES):
            raise InputError(
                f"MODEL.ANCHOR_GENERATOR.SIZES must have one list for each of the {len(yolact_cfg.IN_FEATURES)} "
                f"MODEL.YOLACT.IN_FEATURES, got {len(anchor_cfg.SIZES)}."
            )

        backbone = build_backbone(cfg)
        anchor_generator = YolactAnchorGenerator(anchor_cfg.SIZES, anchor_cfg.ASPECT_RATIOS[0])
        head = PredictionHead(
            in_channels=in_channels,
            num_cell_anchors=anchor_generator.num_cell_anchors,
            num_classes=num_classes,
            num_prototypes=yolact_cfg.PROTOTYPES,
        )
        protonet = ProtoNet(
            in_channels=in_channels,
            conv_dims=yolact_cfg.PROTO_DIMS,
            num_prototypes=yolact_cfg.PROTOTYPES,
            norm=cfg.MODEL.FPN.NORM,
        )
        arguments = {
            **super().from_config(cfg),
            "backbone": backbone,
            "head_in_features": yolact_cfg.IN_FEATURES,
            "proto_in_feature": yolact_cfg.PROTO_FEATURE,
            "anchor_generator": anchor_generator,
            "head": head,
            "protonet": protonet,
            "semantic_head": nn.Conv2d(in_channels, num_classes, 1) if yolact_cfg.SEMANTIC_LOSS else None,
            "rescorer": MaskRescorer(num_classes) if yolact_cfg.RESCORE else None,
            "criterion": YolactCriterion.from_config(cfg),
        }
        if cfg.INPUT.STRETCH:
            # YOLACT's FPN accepts any input size, so the paper's 550 x 550 input needs no padding.
            arguments["size_divisibility"] = 1
        return arguments

    def compute_losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """See `Detector.compute_losses`.

        Returns:
            "loss_class", "loss_box" and "loss_mask", and if they are enabled, "loss_rescore" and "loss_semantic".
        """
        input_size = images.tensor.shape[2:]
        features = self.backbone(images.tensor)
        head_features = [features[name] for name in self.head_in_features]
        predictions = self.head(head_features)
        anchors = self.anchor_generator(head_features, input_size)
        prototypes = self.protonet(features[self.proto_in_feature])

        gt_masks = downsample_gt_masks(targets, input_size, prototypes.shape[2:])
        labels = self.criterion.label_anchors(anchors, targets)
        losses = self.criterion.compute_detection_losses(predictions, anchors, labels, targets)
        losses |= self.criterion.compute_mask_losses(
            predictions.pred_coefficients, prototypes, gt_masks, input_size, labels, targets, self.rescorer
        )

        if self.semantic_head is not None:
            semantic_logits = self.semantic_head(features[self.proto_in_feature])
            if semantic_logits.shape[2:] != gt_masks.shape[2:]:
                gt_masks = downsample_gt_masks(targets, input_size, semantic_logits.shape[2:])
            losses["loss_semantic"] = self.criterion.compute_semantic_loss(semantic_logits, gt_masks, targets.classes)
        return losses

    def detect(self, images: Tensor, image_sizes: Tensor, max_detections: int) -> PaddedDetections:
        """See `Detector.detect`.

        Returns:
            Detections whose `features` are the prototypes (B, K, Hp, Wp) and the mask coefficients (B, D, K).
        """
        features = self.backbone(images)
        head_features = [features[name] for name in self.head_in_features]
        predictions = self.head(head_features)
        anchors = self.anchor_generator(head_features, images.shape[2:])

        pred_boxes = decode_boxes(predictions.pred_anchor_deltas, anchors)  # (B, N, 4)
        pred_scores = predictions.pred_logits.softmax(dim=2)[..., :-1]  # (B, N, C)
        detections, anchor_indices = self.selector(pred_boxes, pred_scores, image_sizes, max_detections)

        coefficients = batched_gather(predictions.pred_coefficients, anchor_indices).float().tanh()
        prototypes = self.protonet(features[self.proto_in_feature]).float()
        return detections._replace(features=(prototypes, coefficients))

    def predict_masks(
        self, detections: PaddedDetections, image_index: int, detection_indices: Tensor, input_size: ImageSize
    ) -> MaskMaps:
        """See `Detector.predict_masks`.

        Returns:
            The prototypes (K, Hp, Wp), which span the whole input, with the coefficients (M, K) of each mask. A mask is
            cropped to its box plus a margin of one prototype cell.
        """
        batch_prototypes, batch_coefficients = detections.features
        prototypes = batch_prototypes[image_index]
        coefficients = batch_coefficients[image_index, detection_indices]
        boxes = detections.boxes[image_index, detection_indices]
        grid_size = prototypes.shape[1:]

        pred_iou = None
        if self.rescorer is not None:
            mask_probs = torch.einsum("mk,khw->mhw", coefficients, prototypes).sigmoid()
            crop_masks = compute_crop_masks(scale_boxes_to_grid(boxes, grid_size, input_size), grid_size)
            classes = detections.classes[image_index, detection_indices]
            pred_iou = self.rescorer(mask_probs * crop_masks, classes).clamp(max=1)

        input_extent = size_to_xy(input_size, boxes)
        input_box = F.pad(input_extent, (2, 0))  # (0, 0, width, height)
        cell_size = input_extent / size_to_xy(grid_size, boxes)
        return MaskMaps(
            maps=prototypes,
            frames=input_box.expand_as(boxes),
            regions=boxes + torch.cat([-cell_size, cell_size]),
            coefficients=coefficients,
            quality=pred_iou,
        )
