"""Mask R-CNN with fixed-shape inference, the meta-architecture of the rice and filter bag models.

Shape legend:
    B: number of images in the batch
    R: number of proposals per image, including padding
    C: number of foreground classes
    M: number of detections whose masks are predicted
    Hm, Wm: height and width of the mask head's output
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import ImageList, Instances
from torch import Tensor

from d2agri.modeling.box_selection import PaddedDetections
from d2agri.modeling.meta_arch.detector import Detector, MaskMaps, get_output_size
from d2agri.modeling.proposal_generator.rpn import SuppressingRPN
from d2agri.modeling.roi_heads.roi_heads import PyramidROIHeads
from d2agri.modeling.targets import Targets
from d2agri.structures.network_output import ImageSize

# A mask with a lower mean probability is a thin object, such as a long grain along the diagonal of its box.
THIN_MASK_MAX_FILL = 0.15


def _normalize_thin_masks(mask_probs: Tensor) -> Tensor:
    """Divide thin masks by their local maximum, so that a threshold of 0.5 cuts them at half of that maximum.

    The tips of a thin object are narrower than one cell, so their probabilities would otherwise fall below 0.5.

    Args:
        mask_probs: (M, Hm, Wm)

    Returns:
        (M, Hm, Wm) probabilities. Those of other masks are unchanged.
    """
    mask_probs = mask_probs[:, None]
    local_maxima = F.max_pool2d(mask_probs, kernel_size=3, stride=1, padding=1).clamp(min=0.5)
    is_thin = mask_probs.mean(dim=(2, 3), keepdim=True) < THIN_MASK_MAX_FILL
    return torch.where(is_thin, mask_probs / local_maxima, mask_probs)[:, 0]


@META_ARCH_REGISTRY.register()
class ProduceRCNN(Detector, GeneralizedRCNN):
    """A `GeneralizedRCNN` that processes a whole batch as padded tensors, instead of one `Instances` per image."""

    mask_threshold = 0.5

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        proposal_generator: SuppressingRPN,
        roi_heads: PyramidROIHeads,
        input_format: str | None = None,
        vis_period: int = 0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            backbone: A backbone with a feature pyramid.
            proposal_generator: Generates a fixed number of proposals per image.
            roi_heads: The box and mask heads.
            input_format, vis_period: Attributes of `GeneralizedRCNN`, which this class only stores.
            kwargs: See `Detector`.
        """
        super().__init__(**kwargs)
        self.backbone = backbone
        self.proposal_generator = proposal_generator
        self.roi_heads = roi_heads
        self.input_format = input_format
        self.vis_period = vis_period

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {**GeneralizedRCNN.from_config(cfg), **super().from_config(cfg)}

    def compute_losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """See `Detector.compute_losses`. Returns the losses of the RPN and of the ROI heads."""
        image_sizes = torch.tensor(images.image_sizes, device=self.device)
        features = self.backbone(images.tensor)
        proposals, proposal_losses = self.proposal_generator(features, image_sizes, targets)
        detector_losses = self.roi_heads(features, proposals, targets)
        return proposal_losses | detector_losses

    def detect(self, images: Tensor, image_sizes: Tensor, max_detections: int) -> PaddedDetections:
        """See `Detector.detect`.

        Returns:
            Detections whose `features` are the pyramid levels that the ROI heads pool from.
        """
        features = self.backbone(images)
        proposals = self.proposal_generator.generate_proposals(features, image_sizes, max_detections)
        roi_features = [features[name] for name in self.roi_heads.in_features]

        # The box head takes the B * R proposals as one flat list.
        batch_size, num_proposals = proposals.valid_mask.shape
        proposal_boxes = proposals.boxes.flatten(0, 1)
        batch_indices = torch.arange(batch_size, device=images.device)[:, None].expand_as(proposals.valid_mask)
        pred_logits, pred_deltas = self.roi_heads.forward_box(roi_features, proposal_boxes, batch_indices.flatten())

        pred_boxes = self.roi_heads.box_predictor.box2box_transform.apply_deltas(pred_deltas, proposal_boxes)
        pred_boxes = pred_boxes.view(batch_size, num_proposals, -1, 4)  # (B, R, C or 1, 4)
        class_probs = pred_logits.softmax(dim=1).view(batch_size, num_proposals, -1)
        pred_scores = class_probs[..., :-1] * proposals.valid_mask[..., None]  # (B, R, C)
        detections, _ = self.selector(pred_boxes, pred_scores, image_sizes, max_detections)
        return detections._replace(cutoff=detections.cutoff.maximum(proposals.cutoff), features=tuple(roi_features))

    def predict_masks(
        self, detections: PaddedDetections, image_index: int, detection_indices: Tensor, input_size: ImageSize
    ) -> MaskMaps:
        """See `Detector.predict_masks`. Returns probabilities (M, Hm, Wm) over the boxes plus the mask margin."""
        mask_boxes = self.roi_heads.add_mask_margin(detections.boxes[image_index, detection_indices])
        classes = detections.classes[image_index, detection_indices]
        roi_features = [feature[image_index : image_index + 1] for feature in detections.features]
        mask_probs = self._predict_mask_probs(roi_features, mask_boxes, classes)
        return MaskMaps(maps=mask_probs, frames=mask_boxes, regions=mask_boxes)

    def _predict_mask_probs(self, roi_features: list[Tensor], mask_boxes: Tensor, classes: Tensor) -> Tensor:
        """Predict probabilities (M, Hm, Wm) for `mask_boxes` (M, 4) of `classes` (M,), in a batch of one image."""
        batch_indices = torch.zeros_like(classes)
        mask_logits, _ = self.roi_heads.forward_mask(roi_features, mask_boxes, batch_indices, classes)
        return _normalize_thin_masks(mask_logits.sigmoid())

    def _forward_with_given_boxes(self, image: Tensor, instances: Instances) -> Instances:
        """Return a copy of `instances` with `pred_masks`: probabilities (M, 1, Hm, Wm) over its `pred_boxes`.

        That is the format of Detectron2's masks before `detector_postprocess`.
        """
        instances = Instances(instances.image_size, **instances.to(self.device).get_fields())
        features = self.backbone(self.preprocess_images([image]).tensor)
        roi_features = [features[name] for name in self.roi_heads.in_features]
        mask_boxes = self.roi_heads.add_mask_margin(instances.pred_boxes.tensor)
        mask_probs = self._predict_mask_probs(roi_features, mask_boxes, instances.pred_classes)[:, None]
        if len(mask_probs) > 0:
            # Crop the margin, so that each map spans its box.
            zoom = torch.eye(2, 3, device=self.device) / (1 + 2 * self.roi_heads.mask_margin)
            grid = F.affine_grid(zoom.expand(len(mask_probs), 2, 3), list(mask_probs.shape), align_corners=False)
            mask_probs = F.grid_sample(mask_probs, grid, padding_mode="border", align_corners=False)
        instances.pred_masks = mask_probs
        return instances

    @torch.no_grad()
    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> Any:
        """Run inference with the interface of `GeneralizedRCNN.inference`.

        Args:
            batched_inputs: See `Detector.forward`.
            detected_instances: For each image, `Instances` with `pred_boxes` and `pred_classes`. If given, box
                detection is skipped, and only the masks of these instances are predicted.
            do_postprocess: Whether to scale the results to the output size, and paste the masks into the image.

        Returns:
            With `do_postprocess`, the output of `Detector.forward`. Otherwise one `Instances` per image, at the
            resolution of the input, with `pred_masks` (M, 1, Hm, Wm).
        """
        if detected_instances is None and do_postprocess:
            return self(batched_inputs)

        images = [inputs["image"] for inputs in batched_inputs]
        if detected_instances is None:
            outputs = self([{"image": image} for image in images])
            detected_instances = [output["instances"] for output in outputs]
        results = [
            self._forward_with_given_boxes(image, instances)
            for image, instances in zip(images, detected_instances, strict=True)
        ]
        if not do_postprocess:
            return results
        return [
            {"instances": detector_postprocess(instances, *get_output_size(inputs))}
            for instances, inputs in zip(results, batched_inputs, strict=True)
        ]
