"""The tables of operators.py that time `ops.deform_conv2d`, against torchvision's and a plain convolution.

Shape legend:
    B: batch size
    C: number of input channels, and of output channels
    S: height and width of the input
    T: height and width of the output
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
import torchvision
from timing import TableRow, measure_graph_replay_ms, measure_median_ms
from torch import Tensor

from d2agri import ops
from d2agri.ops import _deform_conv


class Layer(NamedTuple):
    """The shape of a modulated 3 x 3 deformable convolution with padding 1."""

    batch_size: int
    channels: int
    input_size: int
    stride: int = 1
    channels_last: bool = True

    def format_name(self) -> str:
        name = f"{self.batch_size}, {self.channels}, {self.input_size}"
        if self.stride != 1:
            name += f", stride {self.stride}"
        if not self.channels_last:
            name += ", NCHW"
        return name


class LayerTensors(NamedTuple):
    """The inputs of a layer's forward and backward pass, in fp32."""

    features: Tensor  # (B, C, S, S)
    offset: Tensor  # (B, 18, T, T)
    weight: Tensor  # (C, C, 3, 3)
    mask: Tensor  # (B, 9, T, T)
    grad_output: Tensor  # (B, C, T, T)


LAYERS = [
    # pecan/paper
    Layer(1, 52, 69),
    Layer(1, 104, 35),
    Layer(1, 208, 18),
    Layer(8, 52, 69),
    Layer(8, 104, 35),
    Layer(8, 208, 18),
    # ResNets
    Layer(1, 128, 69),
    Layer(1, 256, 35),
    Layer(1, 512, 18),
    Layer(8, 128, 69),
    Layer(8, 256, 35),
    Layer(8, 512, 18),
    # The downsampling layers of both
    Layer(1, 52, 138, stride=2),
    Layer(1, 104, 69, stride=2),
    Layer(1, 208, 35, stride=2),
    Layer(1, 256, 69, stride=2),
    Layer(1, 512, 35, stride=2),
    # filter_bag/paper
    Layer(1, 128, 128),
    Layer(1, 256, 64),
    Layer(1, 512, 32),
    # The fast configs in training
    Layer(8, 256, 12),
    # Shapes that no model has
    Layer(1, 128, 69, channels_last=False),
    Layer(2, 37, 41, stride=2, channels_last=False),
    Layer(1, 8, 8),
    Layer(1, 64, 400),
]
BRIEF_LAYERS = [Layer(1, 52, 69), Layer(1, 208, 18), Layer(8, 104, 35), Layer(8, 128, 69), Layer(1, 512, 32)]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def generate_layer_tensors(layer: Layer, dtype: torch.dtype) -> LayerTensors:
    """Generate random tensors for `layer`. Those of the forward pass are drawn at the precision of `dtype`."""
    batch_size, channels, input_size, stride, channels_last = layer
    output_size = (input_size - 1) // stride + 1
    memory_format = torch.channels_last if channels_last else torch.contiguous_format

    def generate_rounded_tensor(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype).float().contiguous(memory_format=memory_format)

    features = generate_rounded_tensor(batch_size, channels, input_size, input_size)
    offset = generate_rounded_tensor(batch_size, 18, output_size, output_size)
    offset += 2**-12  # avoids integer coordinates, where bilinear interpolation is not differentiable
    weight = generate_rounded_tensor(channels, channels, 3, 3)
    weight /= 64
    mask = generate_rounded_tensor(batch_size, 9, output_size, output_size)
    grad_output = torch.randn(batch_size, channels, output_size, output_size).contiguous(memory_format=memory_format)
    return LayerTensors(features, offset, weight, mask, grad_output)


def bind_convolution(
    convolution: Callable[..., Tensor],
    dtype: torch.dtype,
    sampling_dtype: torch.dtype,
    tensors: LayerTensors,
    stride: int,
    with_backward: bool,
) -> Callable[[], Any]:
    """Bind a convolution to copies of `tensors`.

    Args:
        convolution: `F.conv2d`, or a function with the signature of `torchvision.ops.deform_conv2d`.
        dtype: of the features, the weight and the output's gradient.
        sampling_dtype: of the offset and the mask.
        tensors: the layer's inputs.
        stride: in both directions.
        with_backward: whether the returned function also runs the backward pass.

    Returns:
        A function that returns the (B, C, T, T) output or, `with_backward`, the gradients of the four inputs.
    """
    features = tensors.features.to(dtype, copy=True).requires_grad_()
    offset = tensors.offset.to(sampling_dtype, copy=True).requires_grad_()
    weight = tensors.weight.to(dtype, copy=True).requires_grad_()
    mask = tensors.mask.to(sampling_dtype, copy=True).requires_grad_()
    if convolution is F.conv2d:
        run_forward = partial(convolution, features, weight, stride=(stride, stride), padding=(1, 1))
    else:
        run_forward = partial(convolution, features, offset, weight, mask=mask, stride=(stride, stride), padding=(1, 1))
    if not with_backward:
        return run_forward

    grad_output = tensors.grad_output.to(dtype)

    def run_forward_and_backward() -> tuple[Tensor, ...]:
        with torch.enable_grad():
            return torch.autograd.grad(run_forward(), [features, offset, weight, mask], grad_output, allow_unused=True)

    return run_forward_and_backward


def assert_relative_error_below(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    relative_error = (actual - expected).norm() / expected.norm()
    assert relative_error < tolerance, f"The relative error must be below {tolerance}, got {relative_error}."


def time_layer(layer: Layer, dtype: torch.dtype, with_backward: bool) -> TableRow:
    """Check `ops.deform_conv2d` against torchvision's result in fp32, and return the columns with its times."""
    tensors = generate_layer_tensors(layer, dtype)
    is_cuda = tensors.features.is_cuda
    # torchvision does not support bf16, and its fp16 is slow on the CPU.
    torchvision_dtype = dtype if dtype == torch.float16 and is_cuda else torch.float32
    bind = partial(bind_convolution, tensors=tensors, stride=layer.stride, with_backward=with_backward)
    run_ours = bind(ops.deform_conv2d, dtype, torch.float32)
    run_torchvision = bind(torchvision.ops.deform_conv2d, torchvision_dtype, torchvision_dtype)
    run_plain = bind(F.conv2d, dtype, dtype)
    run_reference = bind(torchvision.ops.deform_conv2d, torch.float32, torch.float32)

    # This iterates over the images of the output, or over the gradients.
    for actual, expected in zip(run_ours(), run_reference(), strict=True):
        assert_relative_error_below(actual, expected, max(2e-3, torch.finfo(dtype).eps))

    our_ms, torchvision_ms, plain_ms = measure_median_ms(
        run_ours, run_torchvision, run_plain, seconds=0.1 if is_cuda else 0.5, warmup_calls=2
    )
    row: TableRow = {
        "ours ms": our_ms,
        "times faster than torchvision": torchvision_ms / our_ms,
        "times the plain convolution": our_ms / plain_ms,
    }
    if is_cuda:
        our_replay_ms = measure_graph_replay_ms(run_ours)
        row["replayed ms"] = our_replay_ms
        row["replayed: times faster"] = measure_graph_replay_ms(run_torchvision) / our_replay_ms
        row["replayed: times plain"] = our_replay_ms / measure_graph_replay_ms(run_plain)
        with patch.object(_deform_conv, "MAX_FUSED_CHANNELS", layer.channels):
            assert_relative_error_below(run_ours()[0], run_reference()[0], 0.01)
            row["replayed ms, fused"] = measure_graph_replay_ms(run_ours)
    return row


def time_layers(layers: Sequence[Layer], with_backward: bool) -> Iterator[TableRow]:
    """Yield one row for each dtype and layer. fp16 is timed only on a GPU."""
    for dtype_name, dtype in DTYPES.items():
        if dtype == torch.float16 and torch.get_default_device().type != "cuda":
            continue
        for layer in layers:
            row: TableRow = {"dtype": dtype_name, "batch, channels, size": layer.format_name()}
            yield row | time_layer(layer, dtype, with_backward)
