"""Darknet-53 with a configurable width and depth."""

from dataclasses import replace

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from timm.models import FeatureListNet, cspnet

from d2agri.modeling.backbone.timm_backbone import TimmBackbone

# timm numbers the stem 0.
_STAGE_INDICES = (1, 2, 3, 4, 5)


@BACKBONE_REGISTRY.register()
def build_darknet_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> TimmBackbone:
    """Build a Darknet with random weights from `cfg.MODEL.DARKNET` and `cfg.MODEL.YOLO.ACTIVATION`."""
    stem_channels = cfg.MODEL.DARKNET.WIDTH
    stage_channels = tuple(stem_channels * 2**index for index in _STAGE_INDICES)
    darknet53_config = cspnet.model_cfgs["darknet53"]
    network_config = replace(
        darknet53_config,
        stem=replace(darknet53_config.stem, out_chs=stem_channels),
        stages=replace(darknet53_config.stages, depth=tuple(cfg.MODEL.DARKNET.BLOCKS), out_chs=stage_channels),
        act_layer=cfg.MODEL.YOLO.ACTIVATION,
    )
    network = FeatureListNet(cspnet.CspNet(network_config), out_indices=_STAGE_INDICES, flatten_sequential=True)
    return TimmBackbone([network]).freeze(cfg.MODEL.BACKBONE.FREEZE_AT)
