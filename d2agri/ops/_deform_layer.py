"""Deformable convolution as an `nn.Module`.

Shapes: B images; C input and O output channels; (H, W) is the input's size, and (h, w) the output's.
"""

from typing import Any

from torch import Tensor, nn

from d2agri.ops._deform_conv import deform_conv2d


class DeformConv2d(nn.Conv2d):
    """A drop-in replacement for `nn.Conv2d` that predicts its sampling offsets from its input.

    It is initialized to the plain convolution: the offsets are 0, and the modulation mask, 2 * sigmoid(logit), is 1.

    Args:
        *args: the arguments of `nn.Conv2d`. The padding must be numeric, and the padding mode "zeros".
        modulated: whether to also predict a mask that scales each kernel tap, as in DCNv2.
        offset_groups: the number of groups of input channels, each with separate offsets.
        **kwargs: the keyword arguments of `nn.Conv2d`.
    """

    def __init__(self, *args: Any, modulated: bool = True, offset_groups: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.padding, str) or self.padding_mode != "zeros":
            raise ValueError(
                "DeformConv2d requires a numeric padding and padding_mode='zeros', "
                f"got padding={self.padding!r} and padding_mode={self.padding_mode!r}."
            )
        self.modulated = modulated
        self.samples_per_pixel = offset_groups * self.kernel_size[0] * self.kernel_size[1]
        channels_per_sample = 3 if modulated else 2  # dy, dx and the mask's logit
        geometry: Any = (self.kernel_size, self.stride, self.padding, self.dilation)
        self.offset = nn.Conv2d(self.in_channels, channels_per_sample * self.samples_per_pixel, *geometry)
        self.offset.to(self.weight)
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    @classmethod
    def from_conv(cls, conv: nn.Conv2d, modulated: bool = True) -> DeformConv2d:
        """Convert a plain convolution.

        Args:
            conv: the layer to convert.
            modulated: as in the constructor.

        Returns:
            A layer that shares the weight and bias of `conv`, and initially computes the same function.
        """
        layer = cls(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            stride=conv.stride,
            padding=conv.padding,
            dilation=conv.dilation,
            groups=conv.groups,
            padding_mode=conv.padding_mode,
            modulated=modulated,
        )
        layer.weight = conv.weight
        layer.bias = conv.bias
        return layer.to(conv.weight)

    def forward(self, input: Tensor) -> Tensor:
        """Map `input` (B, C, H, W) to the output (B, O, h, w)."""
        predictions = self.offset(input)
        offset_channels = 2 * self.samples_per_pixel
        offset = predictions[:, :offset_channels]
        mask = 2 * predictions[:, offset_channels:].sigmoid() if self.modulated else None
        padding: Any = self.padding  # the constructor rejects a string
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, padding, self.dilation, mask=mask)
