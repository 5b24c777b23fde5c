"""Detectron2's box and mask heads on `PyramidPooler`, with support for a boundary branch.

Shape legend:
    B: number of images in the batch
    Hi, Wi: height and width of the i-th pyramid level
    M: number of regions in the whole batch
    C: number of foreground classes
    Hm, Wm: height and width of the mask head's output

Boxes are (x1, y1, x2, y2) in pixels of the network input.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, ROIHeads, build_box_head, build_mask_head
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from d2agri.modeling.box_selection import NMSOutput
from d2agri.modeling.roi_heads.boundary_mask_head import BoundaryMaskHead, mean_or_zero
from d2agri.modeling.roi_heads.pooler import PyramidPooler
from d2agri.modeling.sampling import subsample_candidates
from d2agri.modeling.targets import Targets

# Replaces a POOLER_SAMPLING_RATIO of 0, with which Detectron2 adapts the ratio to each box. That has no fixed shape.
DEFAULT_SAMPLING_RATIO = 2
# cuDNN builds an execution plan for each batch size, which takes longer than a training step. On a GPU, the batch of
# the mask head is therefore padded to a multiple of this.
MASK_BATCH_MULTIPLE = 64


class SampledProposals(NamedTuple):
    """The M proposals of a batch on which the heads are trained."""

    boxes: Tensor  # (M, 4)
    batch_indices: Tensor  # (M,)
    sample_indices: Tensor  # (M,) position among the samples of its image, where foreground proposals come first
    matched_idxs: Tensor  # (M,) index of the ground-truth object with the highest IoU
    foreground_mask: Tensor  # (M,) bool


def _select_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Select the float32 map (M, Hm, Wm) of each region's class from `logits` (M, C or 1, Hm, Wm)."""
    is_class_agnostic = logits.shape[1] == 1
    if is_class_agnostic:
        return logits[:, 0].float()
    return logits[torch.arange(logits.shape[0], device=logits.device), classes].float()


@ROI_HEADS_REGISTRY.register()
class PyramidROIHeads(ROIHeads):
    """The counterpart of Detectron2's `StandardROIHeads` that takes the regions of a whole batch as one tensor."""

    @configurable
    def __init__(
        self,
        *,
        in_features: list[str],
        box_pooler: PyramidPooler,
        box_head: nn.Module,
        box_predictor: FastRCNNOutputLayers,
        mask_pooler: PyramidPooler,
        boundary_pooler: PyramidPooler,
        mask_head: Any,
        max_masks_per_image: int,
        mask_margin: float,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            in_features: Names of the pyramid levels to pool from, from the highest resolution to the lowest.
            box_pooler: Pools the input of `box_head`.
            box_head: Transforms the pooled features for `box_predictor`.
            box_predictor: Predicts class logits and box deltas, and computes their losses.
            mask_pooler: Pools the input of `mask_head`.
            boundary_pooler: Pools the second input of a `BoundaryMaskHead`, from the first level only.
            mask_head: A `BoundaryMaskHead`, or a Detectron2 mask head with a `layers` method.
            max_masks_per_image: Maximum number of foreground proposals per image in the mask loss.
            mask_margin: Margin by which a mask may extend beyond each edge of its box, as a fraction of the box size.
            kwargs: See `detectron2.modeling.ROIHeads`.
        """
        super().__init__(**kwargs)
        self.in_features = in_features
        self.box_pooler = box_pooler
        self.box_head = box_head
        self.box_predictor = box_predictor
        self.mask_pooler = mask_pooler
        self.boundary_pooler = boundary_pooler
        self.mask_head = mask_head
        self.max_masks_per_image = max_masks_per_image
        self.mask_margin = mask_margin

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        in_features = cfg.MODEL.ROI_HEADS.IN_FEATURES
        in_channels = input_shape[in_features[0]].channels
        strides = [input_shape[name].stride for name in in_features]
        canonical_level = cfg.MODEL.ROI_BOX_HEAD.CANONICAL_LEVEL

        box_resolution = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        box_sampling_ratio = cfg.MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO or DEFAULT_SAMPLING_RATIO
        box_head = build_box_head(cfg, ShapeSpec(channels=in_channels, height=box_resolution, width=box_resolution))
        box_predictor = FastRCNNOutputLayers(cfg, box_head.output_shape)

        mask_resolution = cfg.MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION
        mask_sampling_ratio = cfg.MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO or DEFAULT_SAMPLING_RATIO
        mask_head = build_mask_head(cfg, ShapeSpec(channels=in_channels, height=mask_resolution, width=mask_resolution))
        return {
            **super().from_config(cfg),
            "in_features": in_features,
            "box_pooler": PyramidPooler(box_resolution, strides, box_sampling_ratio, canonical_level),
            "box_head": box_head,
            "box_predictor": box_predictor,
            "mask_pooler": PyramidPooler(mask_resolution, strides, mask_sampling_ratio, canonical_level),
            "boundary_pooler": PyramidPooler(2 * mask_resolution, strides[:1], mask_sampling_ratio),
            "mask_head": mask_head,
            "max_masks_per_image": cfg.MODEL.ROI_MASK_HEAD.MASKS_PER_PHOTO,
            "mask_margin": cfg.MODEL.ROI_MASK_HEAD.MARGIN,
        }

    def forward_box(self, features: list[Tensor], boxes: Tensor, batch_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Run the box branch.

        Args:
            features: One feature map (B, channels, Hi, Wi) for each of `in_features`.
            boxes: (M, 4) proposals.
            batch_indices: (M,) the image of each proposal.

        Returns:
            pred_logits: (M, C + 1) float32, with the background last.
            pred_deltas: (M, C * 4) float32, or (M, 4) for class-agnostic regression.
        """
        box_features = self.box_head(self.box_pooler(features, boxes, batch_indices))
        pred_logits, pred_deltas = self.box_predictor(box_features)
        return pred_logits.float(), pred_deltas.float()

    def add_mask_margin(self, boxes: Tensor) -> Tensor:
        """Enlarge `boxes` (M, 4) by `mask_margin`, so that a box that is too small does not truncate its mask."""
        margins = self.mask_margin * (boxes[:, 2:] - boxes[:, :2])
        return boxes + torch.cat([-margins, margins], dim=1)

    def forward_mask(
        self, features: list[Tensor], mask_boxes: Tensor, batch_indices: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Run the mask branch.

        Args:
            features: One feature map (B, channels, Hi, Wi) for each of `in_features`.
            mask_boxes: (M, 4) from `add_mask_margin`.
            batch_indices: (M,) the image of each box.
            classes: (M,) the class whose mask is returned for each box.

        Returns:
            mask_logits: (M, Hm, Wm) float32.
            boundary_logits: (M, Hm, Wm) float32 from a `BoundaryMaskHead` in training mode, otherwise None.
        """
        mask_features = self.mask_pooler(features, mask_boxes, batch_indices)
        if isinstance(self.mask_head, BoundaryMaskHead):
            boundary_features = self.boundary_pooler(features[:1], mask_boxes, batch_indices)
            mask_logits, boundary_logits = self.mask_head(mask_features, boundary_features)
        else:
            mask_logits = self.mask_head.layers(mask_features)
            boundary_logits = None

        mask_logits = _select_class_logits(mask_logits, classes)
        if boundary_logits is not None:
            boundary_logits = _select_class_logits(boundary_logits, classes)
        return mask_logits, boundary_logits

    @torch.no_grad()
    def sample_proposals(self, proposals: NMSOutput, targets: Targets) -> SampledProposals:
        """Match proposals to the ground truth, and sample up to `batch_size_per_image` of them per image."""
        boxes = proposals.boxes
        valid_mask = torch.arange(boxes.shape[1], device=boxes.device) < proposals.counts[:, None]
        if self.proposal_append_gt:
            boxes = torch.cat([boxes, targets.boxes], dim=1)
            valid_mask = torch.cat([valid_mask, targets.valid_mask], dim=1)

        # The IoU of two empty padding boxes is NaN.
        matched_iou, matched_idxs = targets.compute_iou(boxes).nan_to_num().max(dim=1)
        # The matcher's thresholds are enclosed by -inf and inf.
        foreground_mask = valid_mask & (matched_iou >= self.proposal_matcher.thresholds[-2])
        background_mask = valid_mask & (matched_iou < self.proposal_matcher.thresholds[1])

        proposal_indices, is_sampled = subsample_candidates(
            foreground_mask, background_mask, self.batch_size_per_image, self.positive_fraction
        )
        batch_indices, sample_indices = is_sampled.nonzero(as_tuple=True)
        proposal_indices = proposal_indices[batch_indices, sample_indices]
        return SampledProposals(
            boxes=boxes[batch_indices, proposal_indices],
            batch_indices=batch_indices,
            sample_indices=sample_indices,
            matched_idxs=matched_idxs[batch_indices, proposal_indices],
            foreground_mask=foreground_mask[batch_indices, proposal_indices],
        )

    def _compute_box_losses(
        self, features: list[Tensor], samples: SampledProposals, targets: Targets
    ) -> dict[str, Tensor]:
        """Compute Detectron2's "loss_cls" and "loss_box_reg"."""
        gt_classes = targets.classes[samples.batch_indices, samples.matched_idxs]
        # The predictor receives the samples of the whole batch as one image, whose size it does not read.
        instances = Instances((0, 0))
        instances.proposal_boxes = Boxes(samples.boxes)
        instances.gt_classes = gt_classes.masked_fill(~samples.foreground_mask, self.num_classes)
        instances.gt_boxes = Boxes(targets.boxes[samples.batch_indices, samples.matched_idxs])
        predictions = self.forward_box(features, samples.boxes, samples.batch_indices)
        return self.box_predictor.losses(predictions, [instances])

    def _compute_mask_losses(
        self, features: list[Tensor], samples: SampledProposals, targets: Targets
    ) -> dict[str, Tensor]:
        """Compute "loss_mask" and any boundary losses, on the first `max_masks_per_image` foreground samples."""
        is_selected = samples.foreground_mask & (samples.sample_indices < self.max_masks_per_image)
        (selected_indices,) = is_selected.nonzero(as_tuple=True)
        mask_boxes = self.add_mask_margin(samples.boxes[selected_indices])
        batch_indices = samples.batch_indices[selected_indices]
        matched_idxs = samples.matched_idxs[selected_indices]
        gt_classes = targets.classes[batch_indices, matched_idxs]

        # The padding repeats the first regions. Its outputs are discarded.
        num_masks = len(mask_boxes)
        num_padding = -num_masks % MASK_BATCH_MULTIPLE if mask_boxes.is_cuda else 0
        padded_indices = torch.arange(num_masks + num_padding, device=mask_boxes.device) % max(num_masks, 1)
        mask_logits, boundary_logits = self.forward_mask(
            features, mask_boxes[padded_indices], batch_indices[padded_indices], gt_classes[padded_indices]
        )
        mask_logits = mask_logits[:num_masks]

        resized_gt_masks = targets.masks.crop_and_resize(batch_indices, matched_idxs, mask_boxes, mask_logits.shape[1:])
        gt_masks = (resized_gt_masks >= 0.5).float()
        pixel_losses = F.binary_cross_entropy_with_logits(mask_logits, gt_masks, reduction="none")
        losses = {"loss_mask": mean_or_zero(pixel_losses)}
        if boundary_logits is not None:
            losses |= self.mask_head.compute_boundary_losses(boundary_logits[:num_masks], gt_masks)
        return losses

    def forward(self, features: dict[str, Tensor], proposals: NMSOutput, targets: Targets) -> dict[str, Tensor]:
        """Compute the training losses. Inference calls `forward_box` and `forward_mask` instead.

        Args:
            features: The pyramid levels (B, channels, Hi, Wi), by name.
            proposals: The training proposals of `SuppressingRPN`.
            targets: The ground truth.

        Returns:
            The losses of the box and mask branches, by name.
        """
        roi_features = [features[name] for name in self.in_features]
        samples = self.sample_proposals(proposals, targets)
        box_losses = self._compute_box_losses(roi_features, samples, targets)
        mask_losses = self._compute_mask_losses(roi_features, samples, targets)
        return box_losses | mask_losses
