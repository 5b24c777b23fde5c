"""Transformations that speed up a trained model, and change its outputs only by rounding."""

from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from d2agri.modeling.layers import FullPrecision
from d2agri.modeling.meta_arch.detector import Detector

# Just below 32 MiB, the upper limit of glibc's dynamic mmap threshold.
_MALLOC_THRESHOLD_BYTES = 2**25 - 2**16


def select_half_dtype(device: torch.device, training: bool = False) -> torch.dtype | None:
    """Return the 16-bit floating-point type to use on `device`, or None if float32 is faster there."""
    if device.type == "cuda":
        # Both types are equally fast. float16 is more precise, and bfloat16 has the range that gradients need.
        if training and torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16
    # Without the AVX-512 BF16 instructions, bfloat16 is slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def disable_malloc_trim() -> None:
    """Keep glibc from returning freed feature maps to the kernel, which causes page faults for every image.

    glibc raises its mmap and trim thresholds when a larger block is freed, so this allocates and frees one.
    """
    torch.empty(_MALLOC_THRESHOLD_BYTES, dtype=torch.uint8)


def _find_conv_norm_pairs(model: Detector) -> dict[nn.Module, nn.Conv2d]:
    """Map each batch norm that is applied directly to the output of a convolution to that convolution.

    The pairs are recorded with hooks during inference on a small image, so this works for any timm architecture.
    """
    conv_by_norm: dict[nn.Module, Any] = {}
    last_conv = None
    last_output = None

    def record_conv(conv: nn.Module, inputs: Any, output: Tensor) -> None:
        nonlocal last_conv, last_output
        last_conv = conv
        last_output = output
        # Detectron2's Conv2d applies its norm inside its own forward method.
        inner_norm = getattr(conv, "norm", None)
        if isinstance(inner_norm, nn.BatchNorm2d):
            conv_by_norm[inner_norm] = conv

    def record_norm(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0] is last_output:
            conv_by_norm[norm] = last_conv

    hook_handles = []
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            hook_handles.append(module.register_forward_hook(record_conv))
        elif isinstance(module, nn.BatchNorm2d):
            hook_handles.append(module.register_forward_pre_hook(record_norm))

    images = torch.zeros(1, 3, 32, 32, device=model.device)
    image_sizes = torch.full((1, 2), 32, device=model.device)
    model.detect(images, image_sizes, 1)
    for handle in hook_handles:
        handle.remove()
    return conv_by_norm


@torch.no_grad()
def fold_norms(model: Detector) -> None:
    """Fold each batch norm into the preceding convolution, in place. `model` cannot be trained or saved afterwards."""
    conv_by_norm = _find_conv_norm_pairs(model.eval())
    norms: list[tuple[str, Any]] = [(name, module) for name, module in model.named_modules() if module in conv_by_norm]
    for name, norm in norms:
        conv = conv_by_norm[norm]
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        # timm's BatchNormAct2d also holds the activation, which must remain.
        replacement = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
        model.set_submodule(name, replacement)


def cast_weights(model: Detector, dtype: torch.dtype) -> None:
    """Cast convolution and linear weights to `dtype` in place, so that autocast need not cast them for each image.

    Layers within a `FullPrecision` module remain in float32.
    """
    float32_layers: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, FullPrecision):
            float32_layers.update(module.modules())
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) and module not in float32_layers:
            module.to(dtype)
