"""Feature pyramid networks (FPN) on a timm backbone: YOLACT's variant, and Detectron2's.

Shape legend:
    B: number of images in the batch
    H, W: height and width of the network input
    Hi, Wi: height and width of the i-th pyramid level
"""

from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

from d2agri.modeling.backbone.timm_backbone import build_timm_backbone
from d2agri.modeling.layers import build_conv_block, init_xavier


class YolactFPN(Backbone):
    """The FPN of YOLACT. It accepts any input size, because it upsamples each level to the size of the next one."""

    @configurable
    def __init__(
        self, *, bottom_up: Backbone, in_features: list[str], out_channels: int, num_extra_levels: int, norm: str
    ) -> None:
        """
        Args:
            bottom_up: The backbone.
            in_features: Names of consecutive backbone outputs, from the highest resolution to the lowest.
            out_channels: Number of channels of every pyramid level.
            num_extra_levels: Number of further levels, each computed by a stride-2 convolution of the previous one.
            norm: Normalization of the output convolutions, or "" for none.
        """
        super().__init__()
        self.bottom_up = bottom_up
        self.in_features = in_features

        input_shapes = bottom_up.output_shape()
        self.laterals = nn.ModuleList(nn.Conv2d(input_shapes[name].channels, out_channels, 1) for name in in_features)
        self.smoothers = nn.ModuleList(build_conv_block(out_channels, out_channels, norm=norm) for _ in in_features)
        self.extras = nn.ModuleList(
            nn.Conv2d(out_channels, out_channels, 3, stride=2, padding=1) for _ in range(num_extra_levels)
        )
        for convs in (self.laterals, self.smoothers, self.extras):
            init_xavier(convs)

        # Level "p<n>" has stride 2^n.
        min_level = input_shapes[in_features[0]].stride.bit_length() - 1
        num_levels = len(in_features) + num_extra_levels
        self._out_feature_strides = {f"p{level}": 2**level for level in range(min_level, min_level + num_levels)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, out_channels)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "bottom_up": build_timm_backbone(cfg),
            "in_features": cfg.MODEL.FPN.IN_FEATURES,
            "out_channels": cfg.MODEL.FPN.OUT_CHANNELS,
            "num_extra_levels": cfg.MODEL.FPN.EXTRA_LEVELS,
            "norm": cfg.MODEL.FPN.NORM,
        }

    def forward_top_down(self, bottom_up_features: dict[str, Tensor]) -> list[Tensor]:
        """Run the top-down pathway.

        Args:
            bottom_up_features: The outputs of the backbone, by name.

        Returns:
            One level (B, out_channels, Hi, Wi) for each of `in_features`.
        """
        merged = [conv(bottom_up_features[name]) for conv, name in zip(self.laterals, self.in_features, strict=True)]
        for index in reversed(range(len(merged) - 1)):
            upsampled = F.interpolate(merged[index + 1], size=merged[index].shape[2:], mode="bilinear")
            merged[index] = merged[index] + upsampled
        return [conv(level) for conv, level in zip(self.smoothers, merged, strict=True)]

    def compute_pyramid(self, images: Tensor) -> list[Tensor]:
        """Compute the levels that correspond to `in_features`, without the extra levels."""
        return self.forward_top_down(self.bottom_up(images))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """
        Args:
            images: (B, 3, H, W) normalized.

        Returns:
            The pyramid levels (B, out_channels, Hi, Wi), by names such as "p3".
        """
        levels = self.compute_pyramid(images)
        for conv in self.extras:
            levels.append(conv(levels[-1]))
        return dict(zip(self._out_features, levels, strict=True))


@BACKBONE_REGISTRY.register()
def build_yolact_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> YolactFPN:
    """Build YOLACT's FPN on the backbone that `cfg.MODEL.TIMM` specifies."""
    return YolactFPN(cfg)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> FPN:
    """Build Detectron2's FPN on the backbone that `cfg.MODEL.TIMM` specifies."""
    return FPN(
        bottom_up=build_timm_backbone(cfg),
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool() if cfg.MODEL.FPN.EXTRA_LEVELS else None,
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )
