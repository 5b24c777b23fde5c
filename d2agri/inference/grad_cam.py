"""Grad-CAM: the image regions in which a backbone stage provides the evidence for a model's detections.

Shapes:
    H, W: height and width of the network's input
"""

from dataclasses import replace

import numpy as np
import torch
from captum.attr import LayerAttribution, LayerGradientXActivation
from detectron2.config import CfgNode
from torch import Tensor

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.config.validation import validate_choice
from d2agri.inference.backends.torch_backend import to_input_tensor
from d2agri.modeling.backbone.timm_backbone import STRIDES, TimmBackbone
from d2agri.modeling.box_selection import NMSConfig
from d2agri.modeling.meta_arch.detector import Detector


class GradCam:
    """Element-wise Grad-CAM.

    The original Grad-CAM averages the gradients over the image, in which those of many objects cancel.

    Args:
        model: its Soft-NMS, if it has one, is replaced by NMS, since Soft-NMS passes no gradient to the scores.
        cfg: the model's config.
        metadata: detections from its `min_score` are explained.
        stage: the backbone stage, such as `"res3"`.
    """

    def __init__(self, model: Detector, cfg: CfgNode, metadata: ModelMetadata, stage: str) -> None:
        if model.selector.nms_config.is_soft:
            model.selector = replace(model.selector, nms_config=NMSConfig())
        self.model = model
        self.cfg = cfg
        self.min_score = metadata.min_score

        validate_choice("--stage", stage, *list(STRIDES)[1:])
        backbones = [module for module in model.modules() if isinstance(module, TimmBackbone)]
        self.attribution = LayerGradientXActivation(self._sum_logits, backbones[-1].outputs[stage])

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Compute the heatmap of an image.

        Args:
            image: a uint8 image of any size, in BGR order.

        Returns:
            (H, W) float32 in [0, 1].
        """
        pixels = to_input_tensor(image, self.cfg)
        height, width = pixels.shape[1:]
        images = self.model.preprocess_images([pixels]).tensor.requires_grad_()
        image_sizes = torch.tensor([[height, width]], device=images.device)

        attributions = self.attribution.attribute(images, additional_forward_args=(image_sizes,))
        coarse_heatmap = attributions.relu().sum(dim=1, keepdim=True)
        padded_heatmap = LayerAttribution.interpolate(coarse_heatmap, tuple(images.shape[2:]), "bilinear")
        heatmap = padded_heatmap[0, 0, :height, :width].detach()
        return (heatmap / heatmap.max().clamp(min=1e-30)).cpu().numpy()

    def _sum_logits(self, images: Tensor, image_sizes: Tensor) -> Tensor:
        """Return (1,) the sum of the detections' logits. The scores of confident detections have no gradient."""
        scores = self.model.detect(images, image_sizes, self.model.selector.max_detections).scores
        return (scores.logit(eps=1e-7) * (scores >= self.min_score)).sum(dim=1)
