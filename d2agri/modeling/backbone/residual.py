"""In-place modifications of the residual blocks of timm's ResNet, ResNeXt, Res2Net and MobileNetV3.

Deformable convolutions and attention are initialized to leave a block's output unchanged, which preserves pretrained
features.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from timm.layers.cbam import CbamModule
from torch import Tensor, nn

from d2agri.errors import InputError
from d2agri.ops import DeformConv2d

STAGE_NAMES = ("res2", "res3", "res4", "res5")


def is_resnet(network: nn.Module) -> bool:
    """Return whether `network` has the layout of timm's ResNet, as ResNeXt and Res2Net also do."""
    return hasattr(network, "layer1")


def _is_inverted_residual(block: nn.Module) -> bool:
    """Return whether `block` is a MobileNet block, which ends in a pointwise linear convolution."""
    return hasattr(block, "conv_pwl")


def get_module_names_by_stage(network: Any) -> dict[str, list[str]]:
    """List the modules of each stage of a timm feature extractor.

    Returns:
        For "stem" and each of `STAGE_NAMES`, the qualified names of its layers or blocks, in execution order.

    Raises:
        InputError: If `network` is neither a ResNet nor a MobileNet.
    """
    # A container is a Sequential of blocks. A ResNet has one per stage, and a MobileNet one or more.
    if is_resnet(network):
        stem_names = ["conv1", "bn1", "act1", "maxpool"]
        containers_per_stage = [["layer1"], ["layer2"], ["layer3"], ["layer4"]]
    elif any(_is_inverted_residual(module) for module in network.modules()):
        boundaries = [0, *(feature["stage"] for feature in network.feature_info.info)]
        containers = [[f"blocks.{index}" for index in range(start, end)] for start, end in pairwise(boundaries)]
        # The blocks at stride 2 are part of the stem.
        stem_names = [name for name, _ in network.named_children() if name != "blocks"] + containers[0]
        containers_per_stage = containers[1:]
    else:
        raise InputError("The backbone has no residual stages. Use a ResNet, ResNeXt, Res2Net or MobileNetV3.")

    module_names = {"stem": stem_names}
    for stage_name, container_names in zip(STAGE_NAMES, containers_per_stage, strict=True):
        module_names[stage_name] = [
            f"{container_name}.{block_name}"
            for container_name in container_names
            for block_name, _ in network.get_submodule(container_name).named_children()
        ]
    return module_names


def get_stage_blocks(network: nn.Module, stage_name: str) -> list[Any]:
    """Return the residual blocks of one of `STAGE_NAMES`, in execution order."""
    if stage_name not in STAGE_NAMES:
        raise InputError(f"A residual stage must be one of {', '.join(STAGE_NAMES)}, got {stage_name!r}.")
    return [network.get_submodule(name) for name in get_module_names_by_stage(network)[stage_name]]


def get_last_norm(block: Any) -> Any:
    """Return the last batch norm of the residual branch of `block`."""
    return block.bn3 if hasattr(block, "bn3") else block.bn2


def make_deformable(block: Any, modulated: bool) -> None:
    """Replace the 3x3 convolutions of `block` by deformable ones with the same weights.

    The spatial convolution of a MobileNet block is depthwise. Such a block instead gets an additional dense deformable
    convolution, initialized to the identity.

    Args:
        block: A residual block.
        modulated: Whether to use modulated deformable convolution (DCNv2).
    """
    if _is_inverted_residual(block):
        channels = block.conv_pwl.out_channels
        deform_conv = DeformConv2d(channels, channels, 3, padding=1, bias=False, modulated=modulated)
        nn.init.dirac_(deform_conv.weight)
        block.conv_pwl = nn.Sequential(block.conv_pwl, deform_conv)
        return
    for name, module in list(block.named_modules()):
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            block.set_submodule(name, DeformConv2d.from_conv(module, modulated))


@torch.no_grad()
def add_cbam(block: Any) -> None:
    """Insert channel and spatial attention (CBAM) before the shortcut addition. Skips blocks without a shortcut."""
    if not getattr(block, "has_skip", True):
        return
    norm = get_last_norm(block)
    attention = CbamModule(norm.num_features)
    # timm's blocks call the module in this attribute between their last norm and the shortcut addition.
    if _is_inverted_residual(block):
        block.drop_path = attention
    else:
        block.se = attention
    # Random gates would destroy pretrained features. Both start at sigmoid(0) = 1/2, and the norm compensates.
    attention.channel.fc2.weight.zero_()
    attention.spatial.conv.bn.weight.zero_()
    norm.weight *= 4
    norm.bias *= 4


def _forward_or_skip(block: Any, skip_probability: float, x: Tensor) -> Tensor:
    if block.training and torch.rand(()) < skip_probability:
        return x
    return type(block).forward(block, x)


def _rescale_residual(block: Any, skip_probability: float, norm: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Forward hook that makes the expected value of the residual branch equal in training and inference."""
    return output / (1 - skip_probability) if block.training else output


def apply_stochastic_depth(block: Any, skip_probability: float) -> None:
    """Skip `block` in each training step with `skip_probability`.

    Unlike timm's DropPath, this skips the block for the whole batch, which saves its computation.
    """
    # Partials, unlike closures, are rebound to the new block by `copy.deepcopy`.
    block.forward = partial(_forward_or_skip, block, skip_probability)
    get_last_norm(block).register_forward_hook(partial(_rescale_residual, block, skip_probability))


def move_stride_to_1x1(block: Any) -> None:
    """Move the stride of a bottleneck block from its 3x3 convolution to the preceding 1x1 convolution."""
    if not hasattr(block, "conv3") or not hasattr(block, "conv2"):
        raise InputError("MODEL.TIMM.STRIDE_IN_1X1 requires a ResNet with bottleneck blocks (50 layers or more).")
    block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
