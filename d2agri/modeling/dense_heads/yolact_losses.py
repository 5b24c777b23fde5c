"""Anchor labeling and losses of YOLACT.

Shape legend:
    B: number of images in the batch
    G: number of ground-truth objects per image, including padding
    N: total number of anchors
    C: number of foreground classes
    K: number of prototypes
    Hp, Wp: height and width of the prototypes
    M: number of masks that are sampled per image
    P: number of sample points along each axis of a box

Boxes are (x1, y1, x2, y2), and sizes are (height, width).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from d2agri.config.validation import validate_choice
from d2agri.modeling.box_selection import batched_gather
from d2agri.modeling.dense_heads.prototype_grid import compute_crop_masks, scale_boxes_to_grid
from d2agri.modeling.dense_heads.yolact_heads import BOX2BOX_TRANSFORM, AnchorPredictions, MaskRescorer, decode_boxes
from d2agri.modeling.matcher import AnchorLabels, match_low_quality_anchors
from d2agri.modeling.targets import Targets
from d2agri.ops.reference import box_overlap

BOX_LOSS_WEIGHTS = {"smooth_l1": 1.5, "ciou": 7.5}
MASK_LOSS_WEIGHT = 6.125
POINT_BCE_LOSS_WEIGHT = 8.0
POINT_DICE_LOSS_WEIGHT = 4.0
RESCORE_LOSS_WEIGHT = 25.0

# Ratio of hard negative to positive anchors in the classification loss.
NEGATIVES_PER_POSITIVE = 3
# Margin of the sample points around a box, as a fraction of its size.
POINT_MARGIN = 0.08
# Only ground-truth masks with a larger area, in prototype cells, contribute to the rescoring loss.
MIN_RESCORE_AREA = 25


def downsample_gt_masks(targets: Targets, input_size: Sequence[int], output_size: Sequence[int]) -> Tensor:
    """Resize the ground-truth masks bilinearly, and binarize them.

    Args:
        targets: The ground truth.
        input_size: Size of the padded network input, which the output spans.
        output_size: Size of the output masks.

    Returns:
        (B, G, *output_size) float masks of 0 and 1. Those of padding objects are empty.
    """
    batch_indices, gt_indices = targets.valid_mask.nonzero(as_tuple=True)
    input_height, input_width = input_size
    input_boxes = targets.boxes.new_tensor([0, 0, input_width, input_height]).expand(len(batch_indices), 4)
    resized = targets.masks.crop_and_resize(batch_indices, gt_indices, input_boxes, output_size)
    gt_masks = targets.boxes.new_zeros(*targets.valid_mask.shape, *output_size)
    gt_masks[batch_indices, gt_indices] = (resized > 0.5).float()
    return gt_masks


def sample_mask_points(
    mask_logits: Tensor, targets: Targets, gt_indices: Tensor, input_size: Sequence[int], num_points: int
) -> tuple[Tensor, Tensor]:
    """Sample logits and labels on a randomly shifted grid of input pixels over each ground-truth box.

    The logits are interpolated as in inference, so a loss on them supervises the position of an edge between two
    prototype cells. The grid extends beyond the ground-truth box, because a predicted box may.

    Args:
        mask_logits: (B, M, Hp, Wp)
        targets: The ground truth.
        gt_indices: (B, M) the object of each mask.
        input_size: Size of the padded network input.
        num_points: P.

    Returns:
        point_logits: (B, M, P, P)
        point_labels: (B, M, P, P) float values of 0 and 1.
    """
    input_height, input_width = input_size
    gt_boxes = batched_gather(targets.boxes, gt_indices)
    cell_size = input_height / mask_logits.shape[2]
    margins = POINT_MARGIN * (gt_boxes[..., 2:] - gt_boxes[..., :2]) + cell_size
    max_coordinates = gt_boxes.new_tensor([input_width, input_height]) - 1e-3
    top_left = (gt_boxes[..., :2] - margins).clamp(min=0)
    bottom_right = (gt_boxes[..., 2:] + margins).minimum(max_coordinates)

    random_offsets = torch.rand_like(gt_boxes[..., :2, None])
    fractions = (torch.arange(num_points, device=gt_boxes.device) + random_offsets) / num_points  # (B, M, 2, P)
    coordinates = top_left[..., None] + fractions * (bottom_right - top_left)[..., None]
    x, y = coordinates.long().unbind(dim=2)  # each (B, M, P)

    normalized_x = (x[:, :, None] + 0.5) / input_width
    normalized_y = (y[..., None] + 0.5) / input_height
    grid = torch.stack(torch.broadcast_tensors(normalized_x, normalized_y), dim=4)  # (B, M, P, P, 2) in [0, 1]
    point_logits = F.grid_sample(
        mask_logits.flatten(0, 1)[:, None], 2 * grid.flatten(0, 1) - 1, padding_mode="border", align_corners=False
    )
    batch_indices = torch.arange(len(gt_indices), device=gt_indices.device)[:, None]
    point_labels = targets.masks.gather_pixels(batch_indices, gt_indices, y, x)
    return point_logits.view(grid.shape[:4]), point_labels.float()


def _compute_point_losses(point_logits: Tensor, point_labels: Tensor) -> Tensor:
    """Return the weighted sum (B, M) of the BCE and Dice losses of each mask, from inputs (B, M, P, P)."""
    bce_losses = F.binary_cross_entropy_with_logits(point_logits, point_labels, reduction="none").mean(dim=(2, 3))
    intersections = (point_logits.sigmoid() * point_labels).sum(dim=(2, 3))
    area_sums = (point_logits.sigmoid() + point_labels).sum(dim=(2, 3))
    dice_losses = 1 - (2 * intersections + 1) / (area_sums + 1)
    return POINT_BCE_LOSS_WEIGHT * bce_losses + POINT_DICE_LOSS_WEIGHT * dice_losses


def _compute_rescore_loss(
    rescorer: MaskRescorer, mask_probs: Tensor, gt_masks: Tensor, gt_classes: Tensor, weights: Tensor
) -> Tensor:
    """Compute the smooth L1 loss between the predicted and the actual IoU of each binarized mask.

    Args:
        rescorer: The network that predicts the IoU.
        mask_probs: (B, M, Hp, Wp) mask probabilities, set to 0 outside of their boxes.
        gt_masks: (B, M, Hp, Wp)
        gt_classes: (B, M)
        weights: (B, M) the weight of each mask.
    """
    mask_probs = mask_probs.flatten(0, 1)
    pred_masks = mask_probs > 0.5
    gt_masks = gt_masks.flatten(0, 1) > 0.5
    intersection_areas = (pred_masks & gt_masks).sum(dim=(1, 2))
    union_areas = (pred_masks | gt_masks).sum(dim=(1, 2))
    target_iou = intersection_areas / union_areas.clamp(min=1)

    pred_iou = rescorer(mask_probs, gt_classes.flatten())
    weights = weights.flatten() * (gt_masks.sum(dim=(1, 2)) > MIN_RESCORE_AREA)
    losses = F.smooth_l1_loss(pred_iou, target_iou, reduction="none")
    return RESCORE_LOSS_WEIGHT * (losses * weights).sum()


@dataclass(frozen=True)
class YolactCriterion:
    """Labels anchors and computes the losses of YOLACT.

    Attributes:
        iou_thresholds: An anchor is negative below the first IoU, and positive from the second.
        box_reg_loss_type: "smooth_l1" on the anchor deltas, or "ciou" on the decoded boxes.
        max_masks_per_image: Upper bound of M.
        num_mask_points: P. If 0, the mask loss is computed on the prototype cells instead of sample points.
    """

    iou_thresholds: Sequence[float]
    box_reg_loss_type: str
    max_masks_per_image: int
    num_mask_points: int

    @classmethod
    def from_config(cls, cfg: CfgNode) -> YolactCriterion:
        yolact_cfg = cfg.MODEL.YOLACT
        return cls(
            iou_thresholds=yolact_cfg.IOU_THRESHOLDS,
            box_reg_loss_type=validate_choice("MODEL.YOLACT.BOX_LOSS", yolact_cfg.BOX_LOSS, *BOX_LOSS_WEIGHTS),
            max_masks_per_image=yolact_cfg.MASKS_PER_PHOTO,
            num_mask_points=yolact_cfg.MASK_POINTS,
        )

    @torch.no_grad()
    def label_anchors(self, anchors: Tensor, targets: Targets) -> AnchorLabels:
        """Label anchors (N, 4) by IoU. Each object also gets one distinct positive anchor, whatever its IoU.

        Anchors inside a crowd region are never negative.
        """
        iou = targets.compute_iou(anchors)
        matched_iou, matched_idxs = iou.max(dim=1)

        assigned_anchors = match_low_quality_anchors(iou, targets.valid_mask)
        batch_indices, gt_indices = (assigned_anchors >= 0).nonzero(as_tuple=True)
        anchor_indices = assigned_anchors[batch_indices, gt_indices]
        matched_idxs[batch_indices, anchor_indices] = gt_indices
        matched_iou[batch_indices, anchor_indices] = 1

        negative_threshold, positive_threshold = self.iou_thresholds
        return AnchorLabels(
            matched_idxs=matched_idxs,
            positive_mask=matched_iou >= positive_threshold,
            negative_mask=(matched_iou < negative_threshold) & ~targets.is_inside_crowd(anchors),
        )

    def compute_detection_losses(
        self, predictions: AnchorPredictions, anchors: Tensor, labels: AnchorLabels, targets: Targets
    ) -> dict[str, Tensor]:
        """Compute the classification loss, with hard negative mining, and the box regression loss.

        Args:
            predictions: The outputs of the prediction head.
            anchors: (N, 4)
            labels: The output of `label_anchors`.
            targets: The ground truth.

        Returns:
            "loss_class" and "loss_box", both divided by the number of positive anchors in the batch.
        """
        background_class = predictions.pred_logits.shape[2] - 1
        gt_classes = batched_gather(targets.classes, labels.matched_idxs)
        gt_classes = gt_classes.masked_fill(~labels.positive_mask, background_class)
        log_probs = predictions.pred_logits.log_softmax(dim=2)
        class_losses = -log_probs.gather(2, gt_classes[..., None])[..., 0]  # (B, N)

        # An image without objects counts as having one positive anchor, so that it contributes negatives.
        positives_per_image = labels.positive_mask.sum(dim=1, keepdim=True).clamp(min=1)
        negatives_per_image = (NEGATIVES_PER_POSITIVE * positives_per_image).clamp(max=len(anchors))
        max_negatives = int(negatives_per_image.max())
        negative_losses = (class_losses * labels.negative_mask).topk(max_negatives).values
        is_mined = torch.arange(max_negatives, device=anchors.device) < negatives_per_image
        negative_losses = negative_losses * is_mined

        batch_indices, anchor_indices = labels.positive_mask.nonzero(as_tuple=True)
        positive_anchors = anchors[anchor_indices]
        pred_anchor_deltas = predictions.pred_anchor_deltas[batch_indices, anchor_indices]
        gt_boxes = targets.boxes[batch_indices, labels.matched_idxs[batch_indices, anchor_indices]]
        if self.box_reg_loss_type == "ciou":
            pred_boxes = decode_boxes(pred_anchor_deltas, positive_anchors)
            loss_box = (1 - box_overlap(pred_boxes, gt_boxes, "ciou")).sum()
        else:
            gt_anchor_deltas = BOX2BOX_TRANSFORM.get_deltas(positive_anchors, gt_boxes)
            loss_box = F.smooth_l1_loss(pred_anchor_deltas, gt_anchor_deltas, reduction="sum")

        loss_class = class_losses[batch_indices, anchor_indices].sum() + negative_losses.sum()
        normalizer = max(len(batch_indices), 1)
        return {
            "loss_class": loss_class / normalizer,
            "loss_box": BOX_LOSS_WEIGHTS[self.box_reg_loss_type] * loss_box / normalizer,
        }

    def _sample_positive_anchors(self, positive_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Sample up to `max_masks_per_image` positive anchors of each image, uniformly.

        Args:
            positive_mask: (B, N) bool.

        Returns:
            anchor_indices: (B, M)
            weights: (B, M) 0 for padding. They make a weighted sum over the samples an estimate of the mean over all
                positive anchors of the batch.
        """
        positives_per_image = positive_mask.sum(dim=1, keepdim=True)
        num_samples = int(positives_per_image.max().clamp(1, self.max_masks_per_image))
        priorities = positive_mask + torch.rand_like(positive_mask, dtype=torch.float32) / 2
        anchor_indices = priorities.topk(num_samples).indices

        samples_per_image = positives_per_image.clamp(1, num_samples)
        num_positives = positives_per_image.sum().clamp(min=1)
        is_positive = batched_gather(positive_mask, anchor_indices)
        return anchor_indices, is_positive * positives_per_image / samples_per_image / num_positives

    def compute_mask_losses(
        self,
        pred_coefficients: Tensor,
        prototypes: Tensor,
        gt_masks: Tensor,
        input_size: Sequence[int],
        labels: AnchorLabels,
        targets: Targets,
        rescorer: MaskRescorer | None,
    ) -> dict[str, Tensor]:
        """Compute the mask losses on a random sample of the positive anchors.

        Args:
            pred_coefficients: (B, N, K) before tanh.
            prototypes: (B, K, Hp, Wp)
            gt_masks: (B, G, Hp, Wp) from `downsample_gt_masks`.
            input_size: Size of the padded network input.
            labels: The output of `label_anchors`.
            targets: The ground truth.
            rescorer: The mask rescoring network, if the model has one.

        Returns:
            "loss_mask", and "loss_rescore" if `rescorer` is given.
        """
        grid_size = prototypes.shape[2:]
        anchor_indices, weights = self._sample_positive_anchors(labels.positive_mask)
        coefficients = batched_gather(pred_coefficients, anchor_indices).tanh()
        mask_logits = (coefficients @ prototypes.flatten(2)).float().unflatten(2, grid_size)  # (B, M, Hp, Wp)

        gt_indices = batched_gather(labels.matched_idxs, anchor_indices)
        gt_masks = batched_gather(gt_masks, gt_indices)
        gt_boxes = scale_boxes_to_grid(batched_gather(targets.boxes, gt_indices), grid_size, input_size)
        crop_masks = compute_crop_masks(gt_boxes, grid_size)

        if self.num_mask_points:
            point_logits, point_labels = sample_mask_points(
                mask_logits, targets, gt_indices, input_size, self.num_mask_points
            )
            mask_losses = _compute_point_losses(point_logits, point_labels)
        else:
            cell_losses = F.binary_cross_entropy_with_logits(mask_logits, gt_masks, reduction="none")
            box_areas = (gt_boxes[..., 2:] - gt_boxes[..., :2]).prod(dim=2).clamp(min=1)
            mask_losses = MASK_LOSS_WEIGHT * (cell_losses * crop_masks).sum(dim=(2, 3)) / box_areas
        losses = {"loss_mask": (mask_losses * weights).sum()}

        if rescorer is not None:
            mask_probs = mask_logits.sigmoid() * crop_masks
            gt_classes = batched_gather(targets.classes, gt_indices)
            losses["loss_rescore"] = _compute_rescore_loss(rescorer, mask_probs, gt_masks, gt_classes, weights)
        return losses

    @staticmethod
    def compute_semantic_loss(pred_logits: Tensor, gt_masks: Tensor, gt_classes: Tensor) -> Tensor:
        """Compute the auxiliary semantic segmentation loss: BCE, averaged over pixels and summed over classes.

        Args:
            pred_logits: (B, C, height, width)
            gt_masks: (B, G, height, width) from `downsample_gt_masks`.
            gt_classes: (B, G)
        """
        num_classes = pred_logits.shape[1]
        class_indices = gt_classes[..., None, None].expand_as(gt_masks)
        gt_sem_seg = torch.zeros_like(pred_logits, dtype=gt_masks.dtype)
        gt_sem_seg.scatter_add_(1, class_indices, gt_masks).clamp_(max=1)
        return F.binary_cross_entropy_with_logits(pred_logits.float(), gt_sem_seg) * num_classes
