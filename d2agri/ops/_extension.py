"""Operator registration, kernel launches and argument validation.

The compiled module reads raw pointers and validates nothing, so each operator validates its tensors before the call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from d2agri.native import kernels
from d2agri.utils.devices import NO_CUDA_KERNELS_MESSAGE

# The values of `Dtype` in csrc/common/portable.h.
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}

Shape = tuple[int | None, ...]  # None matches any size

_library = torch.library.Library("d2agri", "DEF")


def register_operator(schema: str, implementation: Callable[..., Any], fake_implementation: Callable[..., Any]) -> Any:
    """Register an operator in the `d2agri` namespace.

    A call has several microseconds less overhead than one through `torch.library.custom_op`.

    Args:
        schema: the operator's name and signature, in torch's schema language.
        implementation: runs on CPU and CUDA tensors.
        fake_implementation: returns uninitialized outputs of the right shapes, for tracing and the meta device.

    Returns:
        The operator's default overload.
    """
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for dispatch_key in ("CPU", "CUDA"):
        _library.impl(name, implementation, dispatch_key)

    def run_fake_implementation(*arguments: Any) -> Any:
        # One meta tensor among real ones dispatches here, which would silently return uninitialized outputs.
        devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"All tensors must be on the same device, got {' and '.join(sorted(devices))}.")
        return fake_implementation(*arguments)

    torch.library.register_fake(f"d2agri::{name}", run_fake_implementation, lib=_library)
    return getattr(torch.ops.d2agri, name).default


def uses_cuda_kernels(tensor: Tensor) -> bool:
    """Return whether `tensor` is processed by the CUDA kernels. The tests replace this to select the emulator."""
    return tensor.is_cuda


def launch_kernel(name: str, device: torch.device, **arguments: Any) -> Any:
    """Call the compiled function `name`, which enqueues its kernels on torch's current stream of `device`."""
    if not hasattr(kernels, name):
        raise RuntimeError(NO_CUDA_KERNELS_MESSAGE)
    device_index = device.index
    with torch.cuda.device(device_index):
        # The public `torch.cuda.current_stream` takes as long as a small kernel.
        stream_handle = torch._C._cuda_getCurrentRawStream(device_index)
        return getattr(kernels, name)(stream=(device_index, stream_handle), **arguments)


def validate_dtype_and_device(name: str, tensor: Tensor, reference: Tensor, integer: bool = False) -> None:
    """Require a floating-point tensor, or an `integer` one, on the device of `reference`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if integer:
        if tensor.is_floating_point() or tensor.is_complex():
            raise TypeError(f"{name} must have an integer dtype, got {tensor.dtype}.")
    elif tensor.dtype not in DTYPE_CODES:
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}.")
    if tensor is not reference and tensor.device != reference.device:
        raise ValueError(f"{name} must be on {reference.device}, like the other tensors, got {tensor.device}.")


def validate_shape(name: str, shape: tuple[int, ...], expected_shape: Shape) -> None:
    """Require `shape` to match `expected_shape`, in which None matches any size."""
    if shape == expected_shape:
        return
    if len(shape) == len(expected_shape) and all(
        expected is None or expected == actual for expected, actual in zip(expected_shape, shape, strict=True)
    ):
        return
    expected_text = ", ".join("*" if size is None else str(size) for size in expected_shape)
    raise ValueError(f"{name} must have shape ({expected_text}), got {tuple(shape)}.")


def validate_tensor(name: str, tensor: Tensor, expected_shape: Shape, reference: Tensor, integer: bool = False) -> None:
    validate_dtype_and_device(name, tensor, reference, integer)
    validate_shape(name, tensor.shape, expected_shape)


def validate_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value}.")


def validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
