"""The mask head of Boundary-preserving Mask R-CNN (https://arxiv.org/abs/2007.08921), which RiceInstNet uses.

Shape legend:
    M: number of regions
    C: number of foreground classes, or 1 for class-agnostic masks
    S: resolution of the mask pooler
"""

from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_MASK_HEAD_REGISTRY
from torch import Tensor, nn

from d2agri.config.validation import validate_choice
from d2agri.modeling.layers import build_conv_block


def compute_boundary_targets(gt_masks: Tensor) -> Tensor:
    """Extract the inner boundaries of binary masks with a Laplacian filter.

    Args:
        gt_masks: (M, height, width) float masks of 0 and 1.

    Returns:
        (M, height, width) 1 at the foreground pixels that have a background pixel among their 8 neighbors, else 0.
    """
    laplacian = gt_masks.new_full((1, 1, 3, 3), -1)
    laplacian[0, 0, 1, 1] = 8
    response = F.conv2d(gt_masks[:, None], laplacian, padding=1)[:, 0]
    return (response > 0.1).float()


def mean_or_zero(losses: Tensor) -> Tensor:
    """Return the mean of `losses`. If it is empty, return a zero that remains connected to the autograd graph."""
    return losses.sum() / max(losses.numel(), 1)


def _build_predictor(in_channels: int, num_classes: int) -> nn.Sequential:
    """Build the layers that double the resolution and predict logits."""
    return nn.Sequential(
        nn.ConvTranspose2d(in_channels, in_channels, kernel_size=2, stride=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(in_channels, num_classes, kernel_size=1),
    )


@ROI_MASK_HEAD_REGISTRY.register()
class BoundaryMaskHead(nn.Module):
    """A mask branch and a boundary branch, each of which adds its features to the other's."""

    @configurable
    def __init__(
        self, *, in_channels: int, conv_dim: int, num_convs: int, num_classes: int, boundary_loss_types: list[str]
    ) -> None:
        """
        Args:
            in_channels: Number of channels of the pooled features.
            conv_dim: Number of channels of the hidden layers.
            num_convs: Number of 3x3 convolutions at the start of the mask branch.
            num_classes: C.
            boundary_loss_types: The losses of the boundary branch, out of "bce" and "dice".
        """
        super().__init__()
        self.boundary_loss_types = boundary_loss_types

        self.mask_convs = nn.Sequential()
        for index in range(num_convs):
            self.mask_convs.append(build_conv_block(in_channels if index == 0 else conv_dim, conv_dim))
        # Downsamples the boundary features to the resolution of the mask features.
        self.shrink = build_conv_block(in_channels, conv_dim, stride=2)
        self.mask_to_boundary = build_conv_block(conv_dim, conv_dim, kernel_size=1)
        self.boundary_to_mask = build_conv_block(conv_dim, conv_dim, kernel_size=1)
        self.boundary_convs = nn.Sequential(build_conv_block(conv_dim, conv_dim), build_conv_block(conv_dim, conv_dim))
        self.fuse = build_conv_block(conv_dim, conv_dim)
        self.predictor = _build_predictor(conv_dim, num_classes)
        self.boundary_predictor = _build_predictor(conv_dim, num_classes)

        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
        for predictor in (self.predictor, self.boundary_predictor):
            nn.init.normal_(predictor[-1].get_parameter("weight"), std=0.001)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        mask_cfg = cfg.MODEL.ROI_MASK_HEAD
        for loss_type in mask_cfg.BOUNDARY_LOSSES:
            validate_choice("MODEL.ROI_MASK_HEAD.BOUNDARY_LOSSES", loss_type, "bce", "dice")
        return {
            "in_channels": input_shape.channels,
            "conv_dim": mask_cfg.CONV_DIM,
            "num_convs": mask_cfg.NUM_CONV,
            "num_classes": 1 if mask_cfg.CLS_AGNOSTIC_MASK else cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "boundary_loss_types": list(mask_cfg.BOUNDARY_LOSSES),
        }

    def forward(self, mask_features: Tensor, boundary_features: Tensor) -> tuple[Tensor, Tensor | None]:
        """
        Args:
            mask_features: (M, in_channels, S, S) pooled from the pyramid.
            boundary_features: (M, in_channels, 2S, 2S) pooled from its highest-resolution level.

        Returns:
            mask_logits: (M, C, 2S, 2S)
            boundary_logits: (M, C, 2S, 2S) in training mode, otherwise None.
        """
        mask_features = self.mask_convs(mask_features)
        boundary_features = self.shrink(boundary_features) + self.mask_to_boundary(mask_features)
        boundary_features = self.boundary_convs(boundary_features)
        mask_features = self.fuse(mask_features + self.boundary_to_mask(boundary_features))
        mask_logits = self.predictor(mask_features)
        boundary_logits = self.boundary_predictor(boundary_features) if self.training else None
        return mask_logits, boundary_logits

    def compute_boundary_losses(self, boundary_logits: Tensor, gt_masks: Tensor) -> dict[str, Tensor]:
        """Compute the losses of the boundary branch.

        Args:
            boundary_logits: (M, 2S, 2S) the logits of each region's ground-truth class.
            gt_masks: (M, 2S, 2S) float masks of 0 and 1.

        Returns:
            "loss_boundary_bce" and "loss_boundary_dice", as far as `boundary_loss_types` selects them.
        """
        gt_boundaries = compute_boundary_targets(gt_masks)
        boundary_probs = boundary_logits.sigmoid()
        intersections = (boundary_probs * gt_boundaries).sum(dim=(1, 2))
        area_sums = boundary_probs.sum(dim=(1, 2)) + gt_boundaries.sum(dim=(1, 2))
        losses_by_type = {
            "dice": 1 - (2 * intersections + 1) / (area_sums + 1),
            "bce": F.binary_cross_entropy_with_logits(boundary_logits, gt_boundaries, reduction="none"),
        }
        return {f"loss_boundary_{name}": mean_or_zero(losses_by_type[name]) for name in self.boundary_loss_types}
