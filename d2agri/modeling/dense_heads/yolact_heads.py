"""The heads of YOLACT: per-anchor predictions, prototype masks and mask rescoring.

Shape legend:
    B: number of images in the batch
    Hi, Wi: height and width of the i-th pyramid level
    A: number of anchors per location
    N: total number of anchors, sum(Hi * Wi * A)
    C: number of foreground classes
    K: number of prototypes
    Hp, Wp: height and width of the prototypes
    M: number of masks
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor, nn

from d2agri.modeling.layers import build_conv_block, init_xavier

BOX2BOX_TRANSFORM = Box2BoxTransform(weights=(10.0, 10.0, 5.0, 5.0))
# Keeps decoded boxes from collapsing to zero size, for which CIoU is undefined.
MAX_ANCHOR_DELTA = 20


def decode_boxes(anchor_deltas: Tensor, anchors: Tensor) -> Tensor:
    """Apply regression deltas to anchors.

    Args:
        anchor_deltas: (..., 4) as (dx, dy, dw, dh).
        anchors: (..., 4), broadcastable to `anchor_deltas`.

    Returns:
        Boxes (x1, y1, x2, y2) in the shape of `anchor_deltas`.
    """
    flat_deltas = anchor_deltas.clamp(-MAX_ANCHOR_DELTA, MAX_ANCHOR_DELTA).reshape(-1, 4)
    flat_anchors = anchors.expand_as(anchor_deltas).reshape(-1, 4)
    return BOX2BOX_TRANSFORM.apply_deltas(flat_deltas, flat_anchors).view_as(anchor_deltas)


class AnchorPredictions(NamedTuple):
    """The outputs of `PredictionHead`, in the order of the anchors."""

    pred_anchor_deltas: Tensor  # (B, N, 4)
    pred_logits: Tensor  # (B, N, C + 1) with the background last
    pred_coefficients: Tensor  # (B, N, K) before tanh, which is applied only to the selected anchors


class PredictionHead(nn.Module):
    """Predicts box deltas, class logits and mask coefficients for each anchor. All pyramid levels share its weights."""

    def __init__(self, *, in_channels: int, num_cell_anchors: int, num_classes: int, num_prototypes: int) -> None:
        """
        Args:
            in_channels: Number of channels of the pyramid levels.
            num_cell_anchors: A.
            num_classes: C.
            num_prototypes: K.
        """
        super().__init__()
        self.num_cell_anchors = num_cell_anchors
        self.stem = build_conv_block(in_channels, in_channels)
        self.deltas = nn.Conv2d(in_channels, num_cell_anchors * 4, 3, padding=1)
        self.classifier = nn.Conv2d(in_channels, num_cell_anchors * (num_classes + 1), 3, padding=1)
        self.coefficients = nn.Conv2d(in_channels, num_cell_anchors * num_prototypes, 3, padding=1)
        init_xavier(self)

    def _predict_per_anchor(self, conv: nn.Module, features: Sequence[Tensor]) -> Tensor:
        """Apply `conv` with A * k output channels to every level, and return (B, N, k)."""
        per_location = torch.cat([conv(feature).flatten(2).mT for feature in features], dim=1)
        batch_size, num_locations = per_location.shape[:2]
        return per_location.reshape(batch_size, num_locations * self.num_cell_anchors, -1)

    def forward(self, features: Sequence[Tensor]) -> AnchorPredictions:
        """
        Args:
            features: One feature map (B, in_channels, Hi, Wi) per level.

        Returns:
            The predictions. Deltas and logits are float32, even under autocast.
        """
        features = [self.stem(feature) for feature in features]
        pred_anchor_deltas = self._predict_per_anchor(self.deltas, features)
        pred_logits = self._predict_per_anchor(self.classifier, features)
        pred_coefficients = self._predict_per_anchor(self.coefficients, features)
        return AnchorPredictions(pred_anchor_deltas.float(), pred_logits.float(), pred_coefficients)


class ProtoNet(nn.Sequential):
    """Maps one pyramid level (B, in_channels, Hi, Wi) to non-negative prototype masks (B, K, Hp, Wp)."""

    def __init__(self, *, in_channels: int, conv_dims: Sequence[int], num_prototypes: int, norm: str) -> None:
        """
        Args:
            in_channels: Number of channels of the pyramid level.
            conv_dims: Output channels of each 3x3 convolution. An entry of 0 is a 2x bilinear upsampling instead.
            num_prototypes: K.
            norm: Normalization of the 3x3 convolutions, or "" for none.
        """
        layers: list[nn.Module] = []
        for conv_dim in conv_dims:
            if conv_dim == 0:
                layers.append(nn.Upsample(scale_factor=2, mode="bilinear"))
            else:
                layers.append(build_conv_block(in_channels, conv_dim, norm=norm))
                in_channels = conv_dim
        layers.append(build_conv_block(in_channels, num_prototypes, kernel_size=1))
        super().__init__(*layers)
        init_xavier(self)


class MaskRescorer(nn.Module):
    """The fast mask rescoring network of YOLACT++, which predicts the IoU of a mask with its ground truth."""

    CONV_DIMS = (8, 16, 32, 64, 128)
    # The smallest input that five unpadded 3x3 convolutions with stride 2 reduce to 1 x 1.
    MIN_INPUT_SIZE = 63

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for in_channels, out_channels in pairwise((1, *self.CONV_DIMS)):
            self.features.append(nn.Conv2d(in_channels, out_channels, 3, stride=2))
            self.features.append(nn.ReLU())
        self.classifier = nn.Conv2d(self.CONV_DIMS[-1], num_classes, 1)
        init_xavier(self)

    def forward(self, mask_probs: Tensor, classes: Tensor) -> Tensor:
        """
        Args:
            mask_probs: (M, Hp, Wp) mask probabilities, set to 0 outside of their boxes.
            classes: (M,) the class of each mask.

        Returns:
            (M,) predicted IoU, which is non-negative in evaluation mode.
        """
        height, width = mask_probs.shape[1:]
        pad_bottom = torch.sym_max(self.MIN_INPUT_SIZE - torch.sym_int(height), 0)
        pad_right = torch.sym_max(self.MIN_INPUT_SIZE - torch.sym_int(width), 0)
        padded = F.pad(mask_probs, (0, pad_right, 0, pad_bottom))  # type: ignore[arg-type]
        iou_per_class = self.classifier(self.features(padded[:, None])).amax(dim=(2, 3))
        pred_iou = iou_per_class.gather(1, classes[:, None])[:, 0].float()
        # Early in training all targets are near 0. With a ReLU, a negative prediction would get no gradient again.
        return pred_iou if self.training else pred_iou.relu()
