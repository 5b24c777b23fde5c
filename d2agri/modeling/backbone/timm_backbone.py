"""Any timm network as a Detectron2 backbone.

Shape legend:
    B: number of images in the batch
    H, W: height and width of the network input
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from d2agri.config.validation import UNSUPPORTED_TIMM_KEYS, reject_unsupported_keys
from d2agri.errors import InputError
from d2agri.modeling.backbone.residual import (
    STAGE_NAMES,
    add_cbam,
    apply_stochastic_depth,
    get_stage_blocks,
    make_deformable,
    move_stride_to_1x1,
)
from d2agri.modeling.layers import FullPrecision

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}
# MODEL.TIMM.ARGS is read from untrusted model files, so it excludes the timm arguments that open files or URLs.
ALLOWED_TIMM_ARGS = {
    "base_width",
    "block_per_stage",
    "cardinality",
    "channel_multiplier",
    "channels",
    "layer_per_block",
    "layers",
    "stage_conv_chs",
    "stage_out_chs",
    "stem_chs",
}

# timm warns about the classifier weights, which a feature extractor does not use.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


def _find_batch_norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]


def _freeze_up_to_stride(network: Any, max_stride: int) -> None:
    """Freeze the parameters that the feature maps up to `max_stride` depend on, and unfreeze all others.

    Autograd determines the dependencies, so this does not rely on the layer names of any architecture.
    """
    strides = network.feature_info.reduction()
    feature_index = max(index for index, stride in enumerate(strides) if stride <= max_stride)
    network.requires_grad_(True).eval()
    parameters = list(network.parameters())
    with torch.enable_grad():
        features = network(torch.zeros(1, 3, 32, 32))
        output = features[feature_index].sum()
    gradients = torch.autograd.grad(output, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is None)


class TimmBackbone(Backbone):
    """Wraps one or more timm feature extractors. The outputs of several branches are merged as ReLU(A + B + ...)."""

    def __init__(self, branches: Sequence[Any], frozen_norms: Sequence[nn.Module] = ()) -> None:
        """
        Args:
            branches: timm models created with `features_only=True`, with equal output shapes.
            frozen_norms: Batch norms within `branches` whose parameters and statistics are not updated.
        """
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.frozen_norms = list(frozen_norms)
        for norm in self.frozen_norms:
            norm.requires_grad_(False)

        # If several of timm's feature maps have the same stride, the last one is used.
        feature_info = branches[0].feature_info
        index_by_stride = {stride: index for index, stride in enumerate(feature_info.reduction())}
        self.feature_indices = {name: index_by_stride[stride] for name, stride in STRIDES.items()}
        channels = feature_info.channels()
        self._out_features = list(STRIDES)
        self._out_feature_strides = STRIDES
        self._out_feature_channels = {name: channels[index] for name, index in self.feature_indices.items()}

        # Each output passes through its own module, on which Grad-CAM can register hooks.
        output_layer = nn.ReLU if len(branches) > 1 else nn.Identity
        self.outputs = nn.ModuleDict({name: output_layer() for name in STRIDES})
        self.train()

    def freeze(self, freeze_at: int) -> TimmBackbone:
        """Freeze the first stages, as Detectron2's `ResNet.freeze` does.

        Args:
            freeze_at: 0 freezes nothing, 1 the stem, 2 the stem and res2, and so on up to 5.

        Returns:
            This backbone, in training mode.
        """
        if freeze_at and not torch.is_inference_mode_enabled():
            for branch in self.branches:
                _freeze_up_to_stride(branch, max_stride=2**freeze_at)
                self.frozen_norms += [norm for norm in _find_batch_norms(branch) if not norm.weight.requires_grad]
        for norm in self.frozen_norms:
            norm.requires_grad_(False)
        return self.train()

    def train(self, mode: bool = True) -> TimmBackbone:
        """Set the training mode, but keep the frozen norms in evaluation mode.

        They are not converted to `FrozenBatchNorm2d`, so that freezing does not change the keys of the state dict.
        """
        super().train(mode)
        for norm in self.frozen_norms:
            norm.eval()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """
        Args:
            images: (B, 3, H, W) normalized.

        Returns:
            For each name in `STRIDES`, a feature map (B, channels, H / stride, W / stride).
        """
        features_per_branch = [branch(images) for branch in self.branches]
        outputs = {}
        for name, index in self.feature_indices.items():
            merged = features_per_branch[0][index]
            for features in features_per_branch[1:]:
                merged = merged + features[index]
            outputs[name] = self.outputs[name](merged)
        return outputs


def _create_timm_model(name: str, weights: str, model_args: dict[str, Any]) -> nn.Module:
    """Create a timm feature extractor from the values of MODEL.TIMM.NAME, WEIGHTS and ARGS."""
    # A prefix such as "hf-hub:" would make timm load the architecture from an arbitrary source.
    if ":" in name or not timm.is_model(name):
        raise InputError(f"MODEL.TIMM.NAME: timm has no model {name!r}.")
    unsupported_args = set(model_args) - ALLOWED_TIMM_ARGS
    if unsupported_args:
        allowed_args = ", ".join(sorted(ALLOWED_TIMM_ARGS))
        raise InputError(f"MODEL.TIMM.ARGS supports only {allowed_args}; got {min(unsupported_args)}.")
    pretrained_cfg_overlay = None
    if weights not in ("pretrained", "random"):
        if not Path(weights).is_file():
            raise InputError(f"MODEL.TIMM.WEIGHTS must be pretrained, random or an existing file, got {weights}.")
        pretrained_cfg_overlay = {"file": weights}

    try:
        return timm.create_model(
            name,
            pretrained=weights != "random",
            pretrained_cfg_overlay=pretrained_cfg_overlay,
            features_only=True,
            **model_args,
        )
    except TypeError as error:
        raise InputError(f"MODEL.TIMM.ARGS are invalid for {name}: {error}.") from error
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The {weights} weights for {name} could not be loaded ({type(error).__name__}). Specify a local file with "
            "MODEL.TIMM.WEIGHTS FILE, or train from scratch with MODEL.TIMM.WEIGHTS random."
        ) from error


def _keep_early_layers_in_float32(mobilenet: Any) -> None:
    """Exclude the layers up to stride 4 from autocast. bfloat16 changes their features by 10%, and costs 1 AP."""
    mobilenet.conv_stem = FullPrecision(mobilenet.conv_stem)
    for index in (0, 1):
        mobilenet.blocks[index] = FullPrecision(*mobilenet.blocks[index])


def _modify_blocks(network: nn.Module, timm_cfg: CfgNode) -> None:
    """Apply the block modifications that `cfg.MODEL.TIMM` selects, in place."""
    if timm_cfg.STRIDE_IN_1X1:
        for stage_name in STAGE_NAMES:
            move_stride_to_1x1(get_stage_blocks(network, stage_name)[0])
    if timm_cfg.SKIP_BLOCKS:
        for stage_name in STAGE_NAMES:
            # The first block of a stage changes the shape of its input, so it cannot be skipped.
            for block in get_stage_blocks(network, stage_name)[1:]:
                apply_stochastic_depth(block, timm_cfg.SKIP_BLOCKS)
    for stage_name in timm_cfg.DEFORM_STAGES:
        for block in get_stage_blocks(network, stage_name)[:: timm_cfg.DEFORM_EVERY]:
            make_deformable(block, timm_cfg.DEFORM_MODULATED)
    for stage_name in timm_cfg.CBAM_STAGES:
        for block in get_stage_blocks(network, stage_name):
            add_cbam(block)


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> TimmBackbone:
    """Build the backbone that `cfg.MODEL.TIMM` specifies, without a feature pyramid."""
    reject_unsupported_keys(cfg, UNSUPPORTED_TIMM_KEYS)
    timm_cfg = cfg.MODEL.TIMM
    # MODEL.WEIGHTS will overwrite the backbone's weights, so they need not be downloaded.
    weights = "random" if cfg.MODEL.WEIGHTS else timm_cfg.WEIGHTS
    branches = [_create_timm_model(timm_cfg.NAME, weights, dict(timm_cfg.ARGS)) for _ in range(timm_cfg.BRANCHES)]

    frozen_norms = []
    for branch in branches:
        # Collected before the blocks are modified, so that the norms which CBAM adds remain trainable.
        if timm_cfg.FREEZE_NORM and timm_cfg.WEIGHTS != "random":
            frozen_norms += _find_batch_norms(branch)
        if timm_cfg.NAME.startswith("mobilenetv3_large"):
            _keep_early_layers_in_float32(branch)
        _modify_blocks(branch, timm_cfg)
    return TimmBackbone(branches, frozen_norms).freeze(cfg.MODEL.BACKBONE.FREEZE_AT)
