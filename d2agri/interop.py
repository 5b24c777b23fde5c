"""Conversion between `Detections` and the result types of Detectron2 and supervision.

Both store masks at the full image size, so a conversion allocates height * width bytes per instance.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from d2agri.structures import Detections, Mask


def to_instances(detections: Detections, with_masks: bool | None = None) -> Any:
    """Convert to Detectron2's `Instances`.

    Args:
        detections: N instances of one image.
        with_masks: whether to set `pred_masks` and `mask_scores`. By default they are set if any instance has a mask.

    Returns:
        `Instances` with `pred_boxes` (N, 4), `scores` (N,) and `pred_classes` (N,); and optionally with bool
        `pred_masks` (N, height, width) and `mask_scores` (N,).
    """
    import torch

    import d2agri.compat  # noqa: F401

    # isort: split
    from detectron2.structures import Boxes, Instances

    if with_masks is None:
        with_masks = any(detections.masks)
    instances = Instances((detections.height, detections.width))
    instances.pred_boxes = Boxes(torch.from_numpy(detections.boxes))
    instances.scores = torch.from_numpy(detections.scores).float()
    instances.pred_classes = torch.from_numpy(detections.classes)
    if with_masks:
        instances.pred_masks = torch.from_numpy(detections.full_masks())
        instances.mask_scores = torch.from_numpy(detections.mask_scores).float()
    return instances


def from_instances(instances: Any, class_names: Sequence[str]) -> Detections:
    """Convert from Detectron2's `Instances`.

    Args:
        instances: the predictions of any Detectron2 model, or labels with `gt_` fields, on any device. Masks may be
            an (N, height, width) tensor, `BitMasks` or `PolygonMasks`.
        class_names: the names that the class indices refer to.

    Returns:
        Detections with the same instances in the same order.
    """
    fields = {
        name.removeprefix("pred_").removeprefix("gt_"): value
        for name, value in instances.to("cpu").get_fields().items()
    }
    height, width = instances.image_size
    return Detections.from_arrays(
        boxes=_to_numpy(fields.get("boxes")),
        classes=_to_numpy(fields.get("classes")),
        class_names=class_names,
        height=height,
        width=width,
        scores=_to_numpy(fields.get("scores")),
        masks=_convert_masks(fields.get("masks"), height, width),
        mask_scores=_to_numpy(fields.get("mask_scores")),
    )


def _to_numpy(field: Any) -> Any:
    """Convert a CPU tensor, `Boxes` or `BitMasks` to an array. None is passed through."""
    if field is None:
        return None
    tensor = getattr(field, "tensor", field)
    return tensor.detach().numpy()


def _convert_masks(field: Any, height: int, width: int) -> list[Mask] | None:
    if field is None:
        return None
    if not hasattr(field, "polygons"):
        return [Mask(pixels) for pixels in _to_numpy(field)]
    return [
        Mask.from_polygons([coordinates.reshape(-1, 2) for coordinates in instance_polygons], height, width)
        for instance_polygons in field.polygons
    ]


def to_supervision(detections: Detections) -> Any:
    """Convert to `supervision.Detections`, for that library's annotators, trackers and zones.

    Args:
        detections: N instances of one image.

    Returns:
        `supervision.Detections` with the class names in `data["class_name"]`, and with a `mask` of shape
        (N, height, width) if any instance has a mask.
    """
    import supervision

    return supervision.Detections(
        xyxy=detections.boxes.astype(np.float32),
        mask=detections.full_masks() if any(detections.masks) else None,
        confidence=detections.scores,
        class_id=detections.classes,
        data={"class_name": np.array(detections.names, str)},
    )
