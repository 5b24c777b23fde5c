"""The top-down neck of YOLOv3, including its prediction layers.

Shape legend:
    B: number of images in the batch
    Hi, Wi: height and width of the i-th feature map
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from timm.layers import ConvNormAct
from torch import Tensor, nn


class YoloNeck(nn.Module):
    """Merges feature maps from the lowest resolution to the highest, and predicts from each merged map.

    All per-level sequences are ordered from the highest resolution to the lowest.
    """

    def __init__(
        self,
        *,
        in_channels: Sequence[int],
        conv_dims: Sequence[int],
        num_convs: int,
        out_channels: int,
        activation: str,
    ) -> None:
        """
        Args:
            in_channels: Number of channels of each input feature map.
            conv_dims: For each level, the output channels of its 1x1 convolutions. Its 3x3 convolutions have twice as
                many.
            num_convs: Odd number of alternating convolutions per level: 1x1, 3x3, ..., 1x1.
            out_channels: Number of values that are predicted at each location.
            activation: Name of the activation function in timm.
        """
        super().__init__()
        build_conv = partial(ConvNormAct, act_layer=activation)

        # reducers[i] halves the channels of level i + 1, before it is upsampled and concatenated with level i.
        self.reducers = nn.ModuleList(build_conv(dim, dim // 2, 1) for dim in conv_dims[1:])
        top_down_channels = [dim // 2 for dim in conv_dims[1:]] + [0]

        self.bodies = nn.ModuleList()
        self.widen = nn.ModuleList()
        self.classifier = nn.ModuleList()
        for lateral_channels, upsampled_channels, dim in zip(in_channels, top_down_channels, conv_dims, strict=True):
            convs = []
            for _ in range(num_convs // 2):
                convs.append(build_conv(dim, 2 * dim, 3))
                convs.append(build_conv(2 * dim, dim, 1))
            input_conv = build_conv(lateral_channels + upsampled_channels, dim, 1)
            self.bodies.append(nn.Sequential(input_conv, *convs))
            self.widen.append(build_conv(dim, 2 * dim, 3))
            self.classifier.append(nn.Conv2d(2 * dim, out_channels, 1))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """
        Args:
            features: One feature map (B, in_channels[i], Hi, Wi) per level.

        Returns:
            One tensor (B, out_channels, Hi, Wi) of raw predictions per level.
        """
        x = self.bodies[-1](features[-1])
        merged_features = [x]
        for index in reversed(range(len(features) - 1)):
            upsampled = F.interpolate(self.reducers[index](x), scale_factor=2)
            x = self.bodies[index](torch.cat([upsampled, features[index]], dim=1))
            merged_features.insert(0, x)
        return [
            classifier(conv(feature))
            for feature, conv, classifier in zip(merged_features, self.widen, self.classifier, strict=True)
        ]
