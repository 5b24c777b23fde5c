"""Layers and weight initialization shared by the backbones, necks and heads."""

import torch
from detectron2.layers import get_norm
from torch import Tensor, nn


class FullPrecision(nn.Sequential):
    """A sequence of layers that runs in float32, even under autocast."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda"):
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, norm: str = ""
) -> nn.Sequential:
    """Build a padded convolution, followed by an optional normalization layer and a ReLU.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Odd kernel size. The padding preserves the spatial size at stride 1.
        stride: Stride of the convolution.
        norm: A name that `detectron2.layers.get_norm` accepts, or "" for no normalization.
    """
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=not norm)
    norm_layer = get_norm(norm, out_channels) or nn.Identity()
    return nn.Sequential(conv, norm_layer, nn.ReLU(inplace=True))


def init_xavier(module: nn.Module) -> None:
    """Initialize every convolution in `module` with Xavier uniform weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
