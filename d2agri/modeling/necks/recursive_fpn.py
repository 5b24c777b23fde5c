"""The recursive feature pyramid (RFP) of YOLACT-RFX.

The first pass is a regular FPN. The second pass runs a copy of the backbone, with the first pyramid added to its stages
as feedback, and then the same FPN. A learned gate blends the two pyramids.

Shape legend:
    B: number of images in the batch
    H, W: height and width of the network input
    Hi, Wi: height and width of the i-th pyramid level
"""

import copy
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn

from d2agri.config.validation import validate_choice
from d2agri.errors import InputError
from d2agri.modeling.backbone.residual import (
    STAGE_NAMES,
    get_last_norm,
    get_module_names_by_stage,
    get_stage_blocks,
    is_resnet,
)
from d2agri.modeling.backbone.timm_backbone import TimmBackbone
from d2agri.modeling.necks.fpn import YolactFPN


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling: a 1x1 convolution, two dilated 3x3 convolutions and global average pooling."""

    def __init__(self, channels: int) -> None:
        """
        Args:
            channels: Number of input and output channels. Each of the four branches outputs a quarter of them.
        """
        super().__init__()
        branch_channels = channels // 4
        self.local = nn.ModuleList(
            [
                nn.Conv2d(channels, branch_channels, 1),
                nn.Conv2d(channels, branch_channels, 3, padding=6, dilation=6),
                nn.Conv2d(channels, branch_channels, 3, padding=12, dilation=12),
            ]
        )
        self.overall = nn.Conv2d(channels, branch_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, channels, Hi, Wi) to the same shape."""
        local_features = [conv(x) for conv in self.local]
        global_feature = self.overall(x.mean(dim=(2, 3), keepdim=True))
        # Broadcast to (Hi, Wi).
        global_feature = global_feature + torch.zeros_like(local_features[0])
        return torch.cat([*local_features, global_feature], dim=1).relu()


def _build_zero_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Build a 1x1 convolution whose weight and bias are zero."""
    conv = nn.Conv2d(in_channels, out_channels, 1)
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv


def _remove_last_activation(block: Any) -> None:
    """Remove the ReLU that follows the shortcut addition of a ResNet block."""
    if not hasattr(block, "act2"):
        raise InputError("The recursive FPN requires a ResNet, ResNeXt or MobileNetV3 backbone.")
    if hasattr(block, "act3"):
        block.act3 = nn.Identity()
    else:
        block.act2 = nn.Identity()


class RecursiveFPN(YolactFPN):
    """An FPN with a second pass. The feedback is initialized to zero, so it starts out equal to the plain FPN."""

    @configurable
    def __init__(
        self,
        *,
        bottom_up: TimmBackbone,
        in_features: list[str],
        out_channels: int,
        num_extra_levels: int,
        norm: str,
        use_aspp: bool,
        first_stage: str,
    ) -> None:
        """
        Args:
            bottom_up, in_features, out_channels, num_extra_levels, norm: See `YolactFPN`.
            use_aspp: Whether the feedback passes through an `ASPP` module, which all levels share.
            first_stage: The stage at which the second backbone starts, on the features of the first backbone. With
                "res2", the second backbone is complete and starts from the image.
        """
        super().__init__(
            bottom_up=bottom_up,
            in_features=in_features,
            out_channels=out_channels,
            num_extra_levels=num_extra_levels,
            norm=norm,
        )
        first_index = STAGE_NAMES.index(first_stage)
        self.recursive_stages = STAGE_NAMES[first_index:]
        self.shared_stages = ("stem", *STAGE_NAMES[:first_index]) if first_index > 0 else ()

        self.second = copy.deepcopy(bottom_up)
        network = self.second.branches[0]
        self.module_names = get_module_names_by_stage(network)
        # The feedback is added to the output of the first block of a stage.
        feedback_blocks = {
            name: get_stage_blocks(network, name)[0] for name in in_features if name in self.recursive_stages
        }
        self.feedback_activation: nn.Module = nn.Identity()
        if is_resnet(network):
            # The addition must precede the block's last ReLU, so that ReLU is moved out of the block.
            self.feedback_activation = nn.ReLU()
            for block in feedback_blocks.values():
                _remove_last_activation(block)
        # The second backbone does not run the shared stages, so their parameters are removed.
        for stage_name in self.shared_stages:
            for module_name in self.module_names[stage_name]:
                network.set_submodule(module_name, nn.Identity())

        self.aspp = ASPP(out_channels) if use_aspp else nn.Identity()
        self.feedback = nn.ModuleDict()
        for stage_name, block in feedback_blocks.items():
            self.feedback[stage_name] = _build_zero_conv(out_channels, get_last_norm(block).num_features)
        self.gate = _build_zero_conv(out_channels, 1)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            **super().from_config(cfg),
            "use_aspp": cfg.MODEL.FPN.ASPP,
            "first_stage": validate_choice("MODEL.FPN.FEEDBACK_FROM", cfg.MODEL.FPN.FEEDBACK_FROM, *STAGE_NAMES),
        }

    def _run_modules(self, module_names: list[str], x: Tensor) -> Tensor:
        """Apply the named modules of the second backbone in sequence."""
        network = self.second.branches[0]
        for name in module_names:
            x = network.get_submodule(name)(x)
        return x

    def forward_second_backbone(
        self, images: Tensor, first_features: dict[str, Tensor], first_pyramid: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Run the second backbone with feedback.

        Args:
            images: (B, 3, H, W) normalized.
            first_features: The outputs of the first backbone, by stage name.
            first_pyramid: The levels (B, out_channels, Hi, Wi) of the first pass, by the name of their stage.

        Returns:
            `first_features`, with the recursive stages replaced by the outputs of the second backbone.
        """
        if self.shared_stages:
            x = first_features[self.shared_stages[-1]]
        else:
            x = self._run_modules(self.module_names["stem"], images)

        features = dict(first_features)
        for stage_name in self.recursive_stages:
            block_names = self.module_names[stage_name]
            x = self._run_modules(block_names[:1], x)
            if stage_name in first_pyramid:
                feedback = self.feedback[stage_name](self.aspp(first_pyramid[stage_name]))
                x = self.feedback_activation(x + feedback)
            x = self._run_modules(block_names[1:], x)
            x = self.second.outputs[stage_name](x)
            features[stage_name] = x
        return features

    def compute_pyramid(self, images: Tensor) -> list[Tensor]:
        """Run both passes, and blend their levels as gate * second + (1 - gate) * first."""
        first_features = self.bottom_up(images)
        first_levels = self.forward_top_down(first_features)
        first_pyramid = dict(zip(self.in_features, first_levels, strict=True))
        second_features = self.forward_second_backbone(images, first_features, first_pyramid)
        second_levels = self.forward_top_down(second_features)

        levels = []
        for first_level, second_level in zip(first_levels, second_levels, strict=True):
            gate = self.gate(second_level).sigmoid()
            levels.append(first_level + gate * (second_level - first_level))
        return levels


@BACKBONE_REGISTRY.register()
def build_recursive_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> RecursiveFPN:
    """Build the recursive FPN on the backbone that `cfg.MODEL.TIMM` specifies."""
    return RecursiveFPN(cfg)
