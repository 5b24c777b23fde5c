"""An adapter for Detectron2's stock detectors, so that baselines are trained, saved and evaluated like d2agri's models.

Shape legend:
    B: number of images in the batch
    D: maximum number of detections per image
    Hm, Wm: height and width of the mask head's output
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, ImageList, Instances
from torch import Tensor, nn

from d2agri.errors import InputError
from d2agri.modeling.box_selection import DetectionSelector, PaddedDetections
from d2agri.modeling.meta_arch.detector import Detector, MaskMaps
from d2agri.modeling.targets import Targets
from d2agri.structures.network_output import ImageSize


def _pad_and_stack(tensors: list[Tensor], length: int) -> Tensor:
    """Pad B tensors with zeros along their first dimension, and stack them to (B, `length`, ...)."""
    padded = [torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])]) for tensor in tensors]
    return torch.stack(padded)


class Detectron2Adapter(Detector):
    """Wraps a `GeneralizedRCNN` or a `RetinaNet`. Both have the same state dict, so each loads the other's weights."""

    stock_model: Any
    mask_threshold = 0.5

    @configurable
    def __init__(self, *, stock_model: nn.Module, mask_on: bool, **kwargs: Any) -> None:
        """
        Args:
            stock_model: The model from `detectron2.modeling.build_model`.
            mask_on: Whether it has a mask head.
            kwargs: See `Detector`.
        """
        # The stock model normalizes and pads its inputs itself.
        super().__init__(pixel_mean=[0.0, 0.0, 0.0], pixel_std=[1.0, 1.0, 1.0], size_divisibility=1, **kwargs)
        self.mask_on = mask_on
        # Registering the stock model as a submodule would prefix the keys of its state dict, so only its children are.
        vars(self)["stock_model"] = stock_model
        for name, child in stock_model.named_children():
            self.add_module(name, child)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        selector = DetectionSelector.from_config(cfg)
        nms_config = selector.nms_config
        if nms_config.method != "greedy" or nms_config.overlap != "iou":
            raise InputError(
                "A stock Detectron2 model supports only MODEL.NMS.METHOD greedy with MODEL.NMS.OVERLAP iou, got "
                f"{nms_config.method} with {nms_config.overlap}. Use one of d2agri's configs."
            )
        return {
            "stock_model": build_model(cfg),
            "mask_on": cfg.MODEL.MASK_ON,
            "selector": selector,
            "refine_by_mask": cfg.MODEL.ROI_BOX_HEAD.REFINE_BY_MASK,
            "stretch": cfg.INPUT.STRETCH,
        }

    @property
    def has_masks(self) -> bool:
        return self.mask_on

    def train(self, mode: bool = True) -> Detectron2Adapter:
        self.stock_model.training = mode
        return super().train(mode)

    def _build_gt_instances(self, targets: Targets, image_index: int, image_size: ImageSize) -> Instances:
        """Convert the ground truth of one image to Detectron2's format, with full-size masks."""
        (gt_indices,) = targets.valid_mask[image_index].nonzero(as_tuple=True)
        gt_instances = Instances(image_size)
        gt_instances.gt_boxes = Boxes(targets.boxes[image_index, gt_indices])
        gt_instances.gt_classes = targets.classes[image_index, gt_indices]
        if self.mask_on:
            batch_indices = torch.full_like(gt_indices, image_index)
            y = torch.arange(image_size[0], device=self.device)
            x = torch.arange(image_size[1], device=self.device)
            gt_instances.gt_masks = BitMasks(targets.masks.gather_pixels(batch_indices, gt_indices, y, x))
        return gt_instances

    def compute_losses(self, images: ImageList, targets: Targets) -> dict[str, Tensor]:
        """See `Detector.compute_losses`. Returns the losses of the stock model."""
        batched_inputs = [
            {"image": images[index], "instances": self._build_gt_instances(targets, index, image_size)}
            for index, image_size in enumerate(images.image_sizes)
        ]
        return self.stock_model(batched_inputs)

    def _set_test_parameters(self, max_detections: int) -> None:
        """Copy the thresholds of `selector`, and `max_detections`, to the stock modules that select detections."""
        for module in self.stock_model.modules():
            if hasattr(module, "test_score_thresh"):
                module.test_score_thresh = self.selector.score_floor
                module.test_nms_thresh = self.selector.nms_config.threshold
                module.test_topk_per_image = max_detections  # FastRCNNOutputLayers
                module.max_detections_per_image = max_detections  # RetinaNet

    def detect(self, images: Tensor, image_sizes: Tensor, max_detections: int) -> PaddedDetections:
        """See `Detector.detect`. Unlike that of d2agri's models, this implementation synchronizes with the host.

        Returns:
            Detections whose `features` hold the mask probabilities (B, D, Hm, Wm), if the model has masks.
        """
        self._set_test_parameters(max_detections)
        batched_inputs = [
            {"image": image[:, :height, :width]}
            for image, (height, width) in zip(images, image_sizes.tolist(), strict=True)
        ]
        if self.mask_on:
            # Without post-processing, masks keep the resolution of the mask head.
            results = self.stock_model.inference(batched_inputs, do_postprocess=False)
        else:
            results = [output["instances"] for output in self.stock_model(batched_inputs)]
        # Another thread may have set a higher limit on the stock model in the meantime.
        results = [instances[:max_detections] for instances in results]

        scores = _pad_and_stack([instances.scores.float() for instances in results], max_detections)
        features: tuple[Tensor, ...] = ()
        if self.mask_on:
            mask_probs = [instances.pred_masks[:, 0].float() for instances in results]
            features = (_pad_and_stack(mask_probs, max_detections),)
        return PaddedDetections(
            boxes=_pad_and_stack([instances.pred_boxes.tensor for instances in results], max_detections),
            scores=scores,
            classes=_pad_and_stack([instances.pred_classes for instances in results], max_detections),
            counts=torch.tensor([len(instances) for instances in results]),
            cutoff=scores[:, -1],
            features=features,
        )

    def predict_masks(
        self, detections: PaddedDetections, image_index: int, detection_indices: Tensor, input_size: ImageSize
    ) -> MaskMaps | None:
        """See `Detector.predict_masks`. Selects from the masks that `detect` has already computed."""
        if not self.mask_on:
            return None
        (mask_probs,) = detections.features
        boxes = detections.boxes[image_index, detection_indices]
        return MaskMaps(maps=mask_probs[image_index, detection_indices], frames=boxes, regions=boxes)
