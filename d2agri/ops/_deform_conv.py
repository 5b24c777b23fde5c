"""Deformable convolution, plain (DCNv1) and modulated (DCNv2).

Shapes:
    B: batch size
    C, O: input and output channels
    (H, W), (h, w): the sizes of the input and the output
    (kh, kw): the kernel size, with T = kh * kw taps
    G, F: weight groups and offset groups
    P: output pixels, B * h * w

The operators' `window` argument is (stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x).
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from d2agri.ops import _extension
from d2agri.ops._extension import DTYPE_CODES, validate_dtype_and_device, validate_shape, validate_tensor

IntOrPair = int | Sequence[int]
MAX_MAP_POSITIONS = 2**31 - 1
# Layers with at most this many input channels use the fused CUDA kernel. It is disabled, because no measurement on a
# GPU has shown it to be faster than the columns with cuBLAS. benchmarks/operators.py times both.
MAX_FUSED_CHANNELS = 0


class _ConvAxis(NamedTuple):
    """`ConvAxis` of csrc/deform_conv/deform_conv.h."""

    input_size: int
    output_size: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int


def _to_pair(name: str, value: IntOrPair) -> list[int]:
    pair = [value, value] if isinstance(value, int) else list(value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be an integer or a pair of integers, got {value}.")
    return pair


def _compute_axis(input_size: int, kernel_size: int, stride: int, padding: int, dilation: int) -> _ConvAxis:
    if stride < 1 or dilation < 1:
        raise ValueError(f"stride and dilation must be positive, got {stride} and {dilation}.")
    if padding < 0:
        raise ValueError(f"padding must be non-negative, got {padding}.")
    padded_size = input_size + 2 * padding
    dilated_size = dilation * (kernel_size - 1) + 1
    if dilated_size > padded_size:
        raise ValueError(f"The dilated kernel size, {dilated_size}, is larger than the padded input, {padded_size}.")
    output_size = (padded_size - dilated_size) // stride + 1
    return _ConvAxis(input_size, output_size, kernel_size, stride, padding, dilation)


@lru_cache(maxsize=1024)
def _compute_geometry(
    input_shape: Size, offset_shape: Size, weight_shape: Size, mask_shape: Size | None, window: tuple[int, ...]
) -> dict[str, Any]:
    """Validate the shapes, and return the keyword arguments for the integer fields of `DeformConvParams`."""
    validate_shape("input", input_shape, (None, None, None, None))
    validate_shape("weight", weight_shape, (None, None, None, None))
    if 0 in input_shape[1:] or 0 in weight_shape:
        raise ValueError(
            f"input and weight must not be empty, got shapes {tuple(input_shape)} and {tuple(weight_shape)}."
        )
    batch_size, channels, height, width = input_shape
    out_channels, channels_per_group, kernel_height, kernel_width = weight_shape
    groups = channels // channels_per_group
    if channels % channels_per_group or out_channels % groups:
        raise ValueError(
            f"weight must divide the {channels} input channels and its output channels into equal groups, "
            f"got shape {tuple(weight_shape)}."
        )

    y = _compute_axis(height, kernel_height, *window[0::2])
    x = _compute_axis(width, kernel_width, *window[1::2])
    position_count = (height + 2 * y.padding) * (width + 2 * x.padding)
    if position_count > MAX_MAP_POSITIONS:
        raise ValueError(f"The padded input must have at most {MAX_MAP_POSITIONS} positions, got {position_count}.")

    validate_shape("offset", offset_shape, (batch_size, None, y.output_size, x.output_size))
    offset_channels = offset_shape[1]
    offset_channels_per_group = 2 * kernel_height * kernel_width
    offset_groups, remainder = divmod(offset_channels, offset_channels_per_group)
    if remainder or offset_groups == 0 or channels % offset_groups:
        raise ValueError(
            f"offset must have {offset_channels_per_group} channels per offset group, and the number of offset groups "
            f"must divide the {channels} input channels, got {offset_channels} channels."
        )
    if mask_shape is not None:
        validate_shape("mask", mask_shape, (batch_size, offset_channels // 2, y.output_size, x.output_size))
    return {
        "batch_size": batch_size,
        "channels": channels,
        "groups": groups,
        "offset_groups": offset_groups,
        "y": y,
        "x": x,
    }


def _supports_packed_bf16(input: Tensor, weight: Tensor, offset_groups: int) -> bool:
    """Return whether the CPU forward kernel can read the tensors without conversion, as pairs of bf16 channels."""
    if input.dtype != torch.bfloat16:
        return False
    channel_counts = (weight.shape[1], input.shape[1] // offset_groups)
    storage_offsets = (input.storage_offset(), weight.storage_offset())
    return all(value % 2 == 0 for value in (*channel_counts, *storage_offsets)) and _extension.kernels.cpu_has_bf16()


def _convert(tensor: Tensor, dtype: torch.dtype, memory_format: torch.memory_format = torch.channels_last) -> Tensor:
    """Return `tensor` as `dtype` and dense in `memory_format`. It is copied only if necessary."""
    if tensor.dtype == dtype and tensor.is_contiguous(memory_format=memory_format):
        return tensor
    return tensor.to(dtype, copy=True, memory_format=memory_format)


def _get_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.stride(1) == 1 and tensor.shape[1] > 1 else torch.contiguous_format


def _convert_like(tensor: Tensor, reference: Tensor) -> Tensor:
    return _convert(tensor, reference.dtype, _get_memory_format(reference))


def _build_conv_params(
    input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, window: list[int], is_forward: bool
) -> dict[str, Any]:
    """Validate and convert the tensors, and return the keyword arguments for `DeformConvParams` of deform_conv.h."""
    for name, tensor in (("input", input), ("offset", offset), ("weight", weight), ("mask", mask)):
        if tensor is not None:
            validate_dtype_and_device(name, tensor, input)
    if weight.dtype != input.dtype:
        raise TypeError(f"weight must have the dtype of input, {input.dtype}, got {weight.dtype}.")
    mask_shape = None if mask is None else mask.shape
    geometry = _compute_geometry(input.shape, offset.shape, weight.shape, mask_shape, tuple(window))

    # Sampling coordinates need at least fp32.
    compute_dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    supports_input_dtype = _extension.uses_cuda_kernels(input) or (
        is_forward and _supports_packed_bf16(input, weight, geometry["offset_groups"])
    )
    storage_dtype = input.dtype if supports_input_dtype else compute_dtype
    return geometry | {
        "dtype": DTYPE_CODES[storage_dtype],
        "input": _convert(input, storage_dtype),
        "offset": _convert(offset, compute_dtype),
        "mask": None if mask is None else _convert(mask, compute_dtype),
    }


def _build_gemm_params(weight: Tensor, output: Tensor) -> dict[str, Any]:
    """Return the keyword arguments for `GemmParams` of deform_conv.h. `weight` is dense in either memory format."""
    out_channels, channels_per_group, kernel_height, kernel_width = weight.shape
    tap_count = kernel_height * kernel_width
    # The strides of the output channel, the input channel and the tap.
    if weight.is_contiguous(memory_format=torch.channels_last):
        weight_strides = (channels_per_group * tap_count, 1, channels_per_group)
    else:
        weight_strides = (channels_per_group * tap_count, tap_count, 1)
    return {"out_channels": out_channels, "weight": weight, "weight_strides": weight_strides, "output": output}


def _allocate_output(input: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """Return an uninitialized channels-last tensor (B, O, h, w)."""
    shape = (input.shape[0], weight.shape[0], offset.shape[2], offset.shape[3])
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=torch.channels_last)


def _allocate_columns(output: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Return uninitialized columns (G, P, T * C / G). In memory, the groups of one pixel are adjacent."""
    pixel_count = output.numel() // weight.shape[0]
    depth = weight.numel() // weight.shape[0]
    return output.new_empty_strided((groups, pixel_count, depth), (depth, groups * depth, 1))


def _view_output_as_matrices(output: Tensor, groups: int) -> Tensor:
    """View a channels-last tensor (B, O, h, w) as (G, P, O / G)."""
    batch_size, out_channels, height, width = output.shape
    group_size = out_channels // groups
    return output.as_strided((groups, batch_size * height * width, group_size), (group_size, out_channels, 1))


def _view_weight_as_matrices(weight: Tensor, groups: int) -> Tensor:
    """View a channels-last tensor (O, C / G, kh, kw) as (G, O / G, T * C / G)."""
    group_size = weight.shape[0] // groups
    depth = weight.numel() // weight.shape[0]
    return weight.as_strided((groups, group_size, depth), (group_size * depth, depth, 1))


def _run_forward_cuda(conv: dict[str, Any], weight: Tensor, bias: Tensor | None, output: Tensor) -> None:
    weight = _convert(weight, weight.dtype)
    if conv["channels"] <= MAX_FUSED_CHANNELS:
        gemm = _build_gemm_params(weight, output)
        is_launched = _extension.launch_kernel("deform_conv_fused_cuda", output.device, bias=bias, **conv, **gemm)
        if is_launched:
            return

    groups = conv["groups"]
    columns = _allocate_columns(output, weight, groups)
    _extension.launch_kernel("deform_conv_gather_cuda", output.device, columns=columns, **conv)
    torch.bmm(columns, _view_weight_as_matrices(weight, groups).mT, out=_view_output_as_matrices(output, groups))
    if bias is not None:
        output += bias[:, None, None]


def _run_forward_cpu(conv: dict[str, Any], weight: Tensor, bias: Tensor | None, output: Tensor) -> None:
    # Packed bf16 needs adjacent input channels.
    memory_format = torch.channels_last if output.dtype == torch.bfloat16 else _get_memory_format(weight)
    weight = _convert(weight, output.dtype, memory_format)
    _extension.kernels.deform_conv_forward_cpu(bias=bias, **conv, **_build_gemm_params(weight, output))


def _run_forward(
    input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, bias: Tensor | None, window: list[int]
) -> Tensor:
    conv = _build_conv_params(input, offset, weight, mask, window, is_forward=True)
    output = _allocate_output(conv["input"], offset, weight)
    if bias is not None:
        validate_tensor("bias", bias, weight.shape[:1], input)
        bias = _convert(bias, output.dtype, torch.contiguous_format)
    if _extension.uses_cuda_kernels(input):
        _run_forward_cuda(conv, weight, bias, output)
    else:
        _run_forward_cpu(conv, weight, bias, output)
    return _convert_like(output, input)


def _run_backward_cuda(conv: dict[str, Any], weight: Tensor, grad_output: Tensor, grad_weight: Tensor) -> None:
    groups = conv["groups"]
    columns = _allocate_columns(grad_output, weight, groups)
    grad_matrices = _view_output_as_matrices(grad_output, groups)
    torch.bmm(grad_matrices, _view_weight_as_matrices(weight, groups), out=columns)
    # The kernel reads the columns' gradient, and overwrites it with the columns.
    _extension.launch_kernel("deform_conv_scatter_cuda", grad_output.device, columns=columns, **conv)
    torch.bmm(grad_matrices.mT, columns, out=_view_weight_as_matrices(grad_weight, groups))


def _run_backward(
    grad_output: Tensor, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, window: list[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of `input`, `offset`, `weight` and `mask`. The last is empty if `mask` is None."""
    conv = _build_conv_params(input, offset, weight, mask, window, is_forward=False)
    batch_size = input.shape[0]
    validate_tensor("grad_output", grad_output, (batch_size, weight.shape[0], *offset.shape[2:]), input)
    uses_cuda = _extension.uses_cuda_kernels(input)
    grad_output = _convert(grad_output, conv["input"].dtype)
    weight_format = torch.channels_last if uses_cuda else _get_memory_format(weight)
    dense_weight = _convert(weight, grad_output.dtype, weight_format)

    # The kernels write nothing for an empty batch.
    grad_weight = torch.empty_like(dense_weight) if batch_size else torch.zeros_like(dense_weight)
    conv["grad_input"] = torch.empty_like(conv["input"], dtype=conv["offset"].dtype)
    conv["grad_offset"] = torch.empty_like(conv["offset"])
    conv["grad_mask"] = None if mask is None else torch.empty_like(conv["mask"])
    if uses_cuda:
        conv["grad_input"].zero_()  # the kernel accumulates into it with atomics
        _run_backward_cuda(conv, dense_weight, grad_output, grad_weight)
    else:
        gemm = _build_gemm_params(dense_weight, grad_output)
        _extension.kernels.deform_conv_backward_cpu(grad_weight=grad_weight, **conv, **gemm)
    return (
        _convert_like(conv["grad_input"], input),
        _convert_like(conv["grad_offset"], offset),
        _convert_like(grad_weight, weight),
        offset.new_empty(0) if mask is None else _convert_like(conv["grad_mask"], mask),
    )


def _fake_forward(input: Tensor, offset: Tensor, weight: Tensor, *other_arguments: Any) -> Tensor:
    return _convert_like(_allocate_output(input, offset, weight), input)


def _fake_backward(
    grad_output: Tensor, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, window: list[int]
) -> tuple[Tensor, ...]:
    return tuple(
        offset.new_empty(0) if tensor is None else torch.empty_like(tensor, memory_format=_get_memory_format(tensor))
        for tensor in (input, offset, weight, mask)
    )


_forward_op = _extension.register_operator(
    "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? mask, Tensor? bias, int[] window) -> Tensor",
    _run_forward,
    _fake_forward,
)
_backward_op = _extension.register_operator(
    "deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, Tensor weight, Tensor? mask, int[] window)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, offset, weight, mask, _, window = inputs
    ctx.save_for_backward(input, offset, weight, mask)
    ctx.window = window


@torch.autograd.function.once_differentiable
def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_input, grad_offset, grad_weight, grad_mask = _backward_op(grad_output, *ctx.saved_tensors, ctx.window)
    _, _, _, needs_mask_grad, needs_bias_grad, _ = ctx.needs_input_grad
    if not needs_mask_grad:
        grad_mask = None
    grad_bias = grad_output.sum((0, 2, 3)) if needs_bias_grad else None
    return grad_input, grad_offset, grad_weight, grad_mask, grad_bias, None


torch.library.register_autograd(_forward_op, _compute_gradients, setup_context=_setup_context)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Apply a deformable convolution, with the arguments of `torchvision.ops.deform_conv2d`.

    Autocast converts `input` and `weight` to half precision, but never `offset`.

    Args:
        input: (B, C, H, W). Channels-last is the fastest memory format.
        offset: (B, 2 * F * T, h, w), the displacement (dy, dx) of each kernel tap, in input pixels.
        weight: (O, C / G, kh, kw).
        bias: (O).
        stride: an integer, or (y, x).
        padding: the zero padding, an integer or (y, x).
        dilation: an integer, or (y, x).
        mask: (B, F * T, h, w), a factor for each kernel tap.

    Returns:
        The output (B, O, h, w), in the memory format of `input`.
    """
    if not isinstance(input, Tensor) or not isinstance(weight, Tensor):
        raise TypeError(f"input and weight must be tensors, got {type(input).__name__} and {type(weight).__name__}.")
    device_type = input.device.type
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type) and input.dtype != torch.float64:
        autocast_dtype = torch.get_autocast_dtype(device_type)
        input = input.to(autocast_dtype)
        weight = weight.to(autocast_dtype)
    window = [*_to_pair("stride", stride), *_to_pair("padding", padding), *_to_pair("dilation", dilation)]
    return _forward_op(input, offset, weight, mask, bias, window)
