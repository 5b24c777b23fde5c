"""The instances of one image.

Shape legend:
    N: number of instances.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from d2agri.structures.mask import Mask
from d2agri.structures.polygons import box_to_ellipse

# Labels and predictions of a truncated instance often end slightly inside the image border.
BORDER_MARGIN_PX = 1.5


@dataclass(frozen=True, eq=False)
class Detections:
    """N instances, either predicted by a model (by descending score) or read from labels (with score 1).

    >>> boxes = [[0, 0, 8, 6], [9, 9, 20, 20]]
    >>> detections = Detections.from_arrays(boxes, [1, 0], ("nut", "shell"), 32, 32, scores=[0.9, 0.3])
    >>> detections[detections.scores > 0.5].names
    ['shell']

    Attributes:
        boxes: (N, 4) as x1, y1, x2, y2, in pixels of the upright image.
        scores: (N,) confidence in [0, 1].
        classes: (N,) indices into `class_names`.
        masks: N masks, with None for an instance that has only a box.
        mask_scores: (N,) `scores` times the mask IoU that a rescoring head predicts; `scores` without such a head.
        class_names: the names of all classes.
        height: image height in pixels.
        width: image width in pixels.
        reached_limit: whether the image has more instances than the model's detection limit allows for.
        input_scale: the factor by which the image was resized for the network.
        pooled_scores: (N,) scores summed over all classes under which an instance was detected.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    masks: list[Mask | None]
    mask_scores: np.ndarray
    class_names: tuple[str, ...]
    height: int
    width: int
    reached_limit: bool = False
    input_scale: float | None = None
    pooled_scores: np.ndarray | None = None

    @classmethod
    def from_arrays(
        cls,
        boxes: Any,
        classes: Any,
        class_names: Sequence[str],
        height: int,
        width: int,
        scores: Any = None,
        masks: Sequence[Mask | None] | None = None,
        mask_scores: Any = None,
    ) -> Detections:
        """Build detections from lists or arrays.

        Args:
            boxes: (N, 4) as x1, y1, x2, y2.
            classes: (N,) indices into `class_names`.
            class_names: the names of all classes.
            height: image height in pixels.
            width: image width in pixels.
            scores: (N,); 1 by default.
            masks: N masks; by default the instances have only boxes.
            mask_scores: (N,); `scores` by default.
        """
        scores = np.ones(len(boxes)) if scores is None else np.asarray(scores, float)
        return cls(
            boxes=np.asarray(boxes, float).reshape(-1, 4),
            scores=scores,
            classes=np.asarray(classes, int),
            masks=[None] * len(boxes) if masks is None else list(masks),
            mask_scores=scores if mask_scores is None else np.asarray(mask_scores, float),
            class_names=tuple(class_names),
            height=height,
            width=width,
        )

    @classmethod
    def from_masks(
        cls,
        masks: Sequence[Mask],
        classes: Any,
        class_names: Sequence[str],
        height: int,
        width: int,
        scores: Any = None,
    ) -> Detections:
        """Like `from_arrays`, with the bounding boxes of `masks` as the boxes."""
        return cls.from_arrays([mask.box for mask in masks], classes, class_names, height, width, scores, masks)

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """Concatenate detections of one image. The class names, image size and input scale are those of `parts[0]`."""
        pooled_scores = None
        if any(part.pooled_scores is not None for part in parts):
            pooled_scores = np.concatenate([part.object_scores for part in parts])
        return replace(
            parts[0],
            boxes=np.concatenate([part.boxes for part in parts]),
            scores=np.concatenate([part.scores for part in parts]),
            classes=np.concatenate([part.classes for part in parts]),
            masks=[mask for part in parts for mask in part.masks],
            mask_scores=np.concatenate([part.mask_scores for part in parts]),
            reached_limit=any(part.reached_limit for part in parts),
            pooled_scores=pooled_scores,
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, selection: Any) -> Detections:
        """Select instances by an integer, a slice, an array of indices or an (N,) bool array."""
        indices = np.atleast_1d(np.arange(len(self))[selection])
        return replace(
            self,
            boxes=self.boxes[indices],
            scores=self.scores[indices],
            classes=self.classes[indices],
            masks=[self.masks[index] for index in indices],
            mask_scores=self.mask_scores[indices],
            pooled_scores=None if self.pooled_scores is None else self.pooled_scores[indices],
        )

    @property
    def object_scores(self) -> np.ndarray:
        """(N,) class-agnostic scores, to which the model's `min_score` applies."""
        return self.scores if self.pooled_scores is None else self.pooled_scores

    @property
    def names(self) -> list[str]:
        """The class name of each instance."""
        return [self.class_names[class_index] for class_index in self.classes]

    def get_masks_or_ellipses(self) -> list[Mask]:
        """Return N masks, with the ellipse inscribed in the box for an instance that has only a box."""
        return [
            mask or Mask.from_polygons([box_to_ellipse(box)], self.height, self.width)
            for mask, box in zip(self.masks, self.boxes, strict=True)
        ]

    def full_masks(self) -> np.ndarray:
        """Return the uncropped masks as an (N, height, width) bool array, which takes one byte per element."""
        full_masks = np.zeros((len(self), self.height, self.width), bool)
        for full_mask, mask in zip(full_masks, self.get_masks_or_ellipses(), strict=True):
            full_mask[mask.window] = mask.pixels
        return full_masks

    def is_truncated(self) -> np.ndarray:
        """Return (N,) bool: whether an instance touches the image border, so that a part of it may be missing."""
        box_list = [mask.box if mask and mask.area else box for mask, box in zip(self.masks, self.boxes, strict=True)]
        boxes = np.reshape(box_list, (-1, 4))
        touches_top_left = boxes[:, :2] <= BORDER_MARGIN_PX
        touches_bottom_right = boxes[:, 2:] >= (self.width - BORDER_MARGIN_PX, self.height - BORDER_MARGIN_PX)
        return (touches_top_left | touches_bottom_right).any(axis=1)

    def with_classes(self, class_names: Sequence[str]) -> Detections:
        """Return a copy whose `classes` index `class_names`, which must contain the name of every instance."""
        classes = np.array([class_names.index(name) for name in self.names], int)
        return replace(self, classes=classes, class_names=tuple(class_names))
