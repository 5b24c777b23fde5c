"""Faster float32 CPU implementations of the operations that dominate the training step of a wide network.

Their results differ from torch's only by rounding.

Shape legend:
    N: number of images
    C: input channels
    K: output channels
    H, W: height and width of the feature map
    T: number of 4x4 output tiles in the batch, N * ceil(H / 4) * ceil(W / 4)
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The matrices of Winograd's F(4, 3), from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
_B_TRANSPOSED = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_G_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_A_TRANSPOSED = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def _to_2d_transform(matrix: Tensor) -> Tensor:
    """Return the matrix that applies a 1D transform to both axes of a flattened tile."""
    return torch.kron(matrix, matrix).float()


INPUT_TRANSFORM = _to_2d_transform(torch.tensor(_B_TRANSPOSED))  # (36, 36)
WEIGHT_TRANSFORM = _to_2d_transform(torch.tensor(_G_TIMES_24) / 24)  # (36, 9)
OUTPUT_TRANSFORM = _to_2d_transform(torch.tensor(_A_TRANSPOSED))  # (16, 36)

# Below these sizes, transforming the features or the weights costs as much time as it saves.
WINOGRAD_MIN_CHANNELS = 64
WINOGRAD_MIN_PIXELS = 512
# Above this input, Mish equals the identity in float32.
MISH_LINEAR_THRESHOLD = 20


def winograd_conv2d(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a 3x3 convolution with stride 1 and padding 1, using a quarter of the multiplications.

    Args:
        features: (N, C, H, W).
        weight: (K, C, 3, 3).
        bias: (K,), or None.

    Returns:
        (N, K, H, W), in channels-last memory format.
    """
    batch_size, in_channels, height, width = features.shape
    tile_rows = math.ceil(height / 4)
    tile_columns = math.ceil(width / 4)
    bottom_padding = 4 * tile_rows + 1 - height
    right_padding = 4 * tile_columns + 1 - width
    padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, right_padding, 1, bottom_padding))

    # Gather the 6x6 input tiles, which overlap by 2 pixels.
    pixel_indices = torch.arange(padded.shape[:3].numel()).view(padded.shape[:3])
    tile_indices = pixel_indices.unfold(1, 6, 4).unfold(2, 6, 4).permute(3, 4, 0, 1, 2)
    tiles = padded.flatten(0, 2).index_select(0, tile_indices.flatten())  # (36 * T, C)

    transformed_tiles = INPUT_TRANSFORM @ tiles.view(36, -1)  # (36, T * C)
    transformed_weight = WEIGHT_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)  # (36, K * C)
    products = transformed_tiles.view(36, -1, in_channels) @ transformed_weight.view(36, -1, in_channels).mT
    output_tiles = OUTPUT_TRANSFORM @ products.flatten(1)  # (16, T * K)

    output = output_tiles.view(4, 4, batch_size, tile_rows, tile_columns, -1).permute(2, 3, 0, 4, 1, 5)
    output = output.reshape(batch_size, 4 * tile_rows, 4 * tile_columns, -1)
    output = output[:, :height, :width]  # (N, H, W, K)
    output = output.contiguous() if bias is None else output + bias
    return output.permute(0, 3, 1, 2)


def _dispatch_conv2d(features: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Tensor:
    """`options` are the stride, padding, dilation and groups, as `nn.Conv2d` passes them."""
    is_supported = options == ((1, 1), (1, 1), (1, 1), 1) and weight.shape[2:] == (3, 3)
    is_large = min(weight.shape[:2]) >= WINOGRAD_MIN_CHANNELS and features[:, 0].numel() >= WINOGRAD_MIN_PIXELS
    if is_supported and is_large:
        return winograd_conv2d(features, weight, bias)
    return F.conv2d(features, weight, bias, *options)


class Mish(torch.autograd.Function):
    """Mish with one exponential. torch evaluates three transcendental functions in each of the two passes.

    With u = 1 + exp(x) and r = 1 / (u^2 + 1):
        tanh(softplus(x)) = 1 - 2 r
        mish'(x) = tanh(softplus(x)) + 4 x u (u - 1) r^2
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        u = x.clamp(max=MISH_LINEAR_THRESHOLD).exp_().add_(1)
        r = u.square().add_(1).reciprocal_()
        tanh_softplus = torch.rsub(r, 1, alpha=2)
        derivative = torch.addcmul(tanh_softplus, (u - 1).mul_(u).mul_(x), r.square_(), value=4)
        ctx.save_for_backward(derivative)
        return tanh_softplus.mul_(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (derivative,) = ctx.saved_tensors
        return grad_output * derivative


class CpuKernelMode(TorchFunctionMode):
    """A context in which `F.conv2d` and `F.mish` dispatch to this module's implementations, in any model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.conv2d and not kwargs:
            return _dispatch_conv2d(*args)
        if func is F.mish:
            return Mish.apply(args[0])
        return func(*args, **(kwargs or {}))
