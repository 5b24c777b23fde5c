"""Ground truth of a batch, padded to a common length so that matching and losses need no loop over images.

Shape legend:
    B: number of images in the batch
    G: number of ground-truth objects per image, including padding
    Q: number of crowd regions per image, including padding
    N: number of anchors or predicted boxes per image
    H, W: height and width of the images

Boxes are (x1, y1, x2, y2) in pixels of the network input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import BitMasks, Instances, PolygonMasks
from torch import Tensor
from torch.utils._pytree import tree_map

from d2agri.modeling.mask_targets import MaskTargets
from d2agri.ops.reference import box_overlap
from d2agri.structures import Mask

# A box is inside a crowd region if their intersection exceeds this fraction of the box's area.
CROWD_OVERLAP_THRESHOLD = 0.7


def _pad_and_stack(arrays: Sequence[np.ndarray], dtype: type) -> Tensor:
    """Stack per-image arrays of different lengths, padded with zeros.

    The padded length is at least 1, so that index 0 is valid in a batch without objects.
    """
    max_length = max(1, *(len(array) for array in arrays))
    padded: np.ndarray = np.zeros((len(arrays), max_length, *arrays[0].shape[1:]), dtype)
    for index, array in enumerate(arrays):
        padded[index, : len(array)] = array
    return torch.from_numpy(padded)


def _extract_masks(instances: Instances) -> list[Mask]:
    """Convert `instances.gt_masks`, which are `BitMasks` or `PolygonMasks`, to cropped masks."""
    if len(instances) == 0:
        return []
    gt_masks = instances.gt_masks
    if isinstance(gt_masks, PolygonMasks):
        gt_masks = BitMasks.from_polygon_masks(gt_masks, *instances.image_size)
    return [Mask(pixels) for pixels in gt_masks.tensor.numpy()]


class Targets(NamedTuple):
    """The ground truth of a batch."""

    boxes: Tensor  # (B, G, 4) padded with empty boxes
    classes: Tensor  # (B, G)
    valid_mask: Tensor  # (B, G) False for padding
    crowd_boxes: Tensor  # (B, Q, 4) regions in which predictions are neither positive nor negative
    masks: MaskTargets

    @classmethod
    def from_lists(
        cls,
        boxes: Sequence[np.ndarray],
        classes: Sequence[np.ndarray],
        crowd_boxes: Sequence[np.ndarray],
        masks: Sequence[Sequence[Mask]],
    ) -> Targets:
        """Pad and stack per-image annotations.

        Args:
            boxes: For each image, (num_objects, 4) boxes.
            classes: For each image, (num_objects,) class indices.
            crowd_boxes: For each image, (num_crowd_regions, 4) boxes.
            masks: For each image, one mask per object. May be empty for a model without masks.
        """
        gt_boxes = _pad_and_stack(boxes, np.float32)
        return cls(
            boxes=gt_boxes,
            classes=_pad_and_stack(classes, np.int64),
            valid_mask=(gt_boxes[..., 2:] > gt_boxes[..., :2]).all(dim=2),
            crowd_boxes=_pad_and_stack(crowd_boxes, np.float32),
            masks=MaskTargets.from_masks(masks, max_objects=gt_boxes.shape[1]),
        )

    @classmethod
    def from_detectron2(cls, batched_inputs: list[dict[str, Any]], with_masks: bool) -> Targets:
        """Convert Detectron2's training inputs.

        Args:
            batched_inputs: For each image, a dict with "instances" and optionally "crowd_boxes".
            with_masks: Whether to read `gt_masks` from the instances.
        """
        gt_instances = [inputs["instances"].to("cpu") for inputs in batched_inputs]
        crowd_boxes = [inputs.get("crowd_boxes", torch.zeros(0, 4)) for inputs in batched_inputs]
        return cls.from_lists(
            boxes=[instances.gt_boxes.tensor.numpy() for instances in gt_instances],
            classes=[instances.gt_classes.numpy() for instances in gt_instances],
            crowd_boxes=[boxes.cpu().numpy() for boxes in crowd_boxes],
            masks=[_extract_masks(instances) for instances in gt_instances] if with_masks else [],
        )

    def to(self, device: torch.device) -> Targets:
        """Copy all tensors to `device`, asynchronously if they are in pinned memory."""
        return tree_map(lambda tensor: tensor.to(device, non_blocking=True), self)

    def compute_iou(self, boxes: Tensor) -> Tensor:
        """Compute the pairwise IoU of the ground-truth boxes with `boxes`.

        Args:
            boxes: (N, 4) or (B, N, 4), with positive widths and heights.

        Returns:
            (B, G, N) IoU, which is 0 for padding.
        """
        return box_overlap(self.boxes[:, :, None], boxes.unsqueeze(-3))

    def is_inside_crowd(self, boxes: Tensor) -> Tensor:
        """Test whether more than `CROWD_OVERLAP_THRESHOLD` of each box lies within one crowd region.

        Args:
            boxes: (N, 4) or (B, N, 4).

        Returns:
            (B, N) bool.
        """
        crowd_boxes = self.crowd_boxes[:, :, None]
        boxes = boxes.unsqueeze(-3)
        top_left = crowd_boxes[..., :2].maximum(boxes[..., :2])
        bottom_right = crowd_boxes[..., 2:].minimum(boxes[..., 2:])
        intersection_areas = (bottom_right - top_left).clamp(min=0).prod(dim=3)
        box_areas = (boxes[..., 2:] - boxes[..., :2]).prod(dim=-1)
        return (intersection_areas > CROWD_OVERLAP_THRESHOLD * box_areas).any(dim=1)


class Batch(NamedTuple):
    """A training batch from d2agri's data loader, which models accept in addition to Detectron2's list of dicts.

    It consists of only a few tensors, so it is fast to pin and to transfer between processes.
    """

    names: list[str]  # B image names
    images: Tensor  # (B, H, W, 3) uint8
    targets: Targets
