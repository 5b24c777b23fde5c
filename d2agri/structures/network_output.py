"""The output of a network for one resized image, independent of the backend, and its conversion to `Detections`.

Shape legend:
    N: number of detections. A box is (x1, y1, x2, y2).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from d2agri.structures.detections import Detections
from d2agri.structures.mask import Mask

ImageSize = tuple[int, int]  # height, width

# Takes (N, 4) float32 frames and (N, 4) int32 windows in image coordinates. Returns the binary pixels of all windows,
# flattened and concatenated, as `ops.assemble_masks` does.
MaskAssembler = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class NetworkOutput:
    """N detections in the coordinates of the network's input. A model without masks sets only the first three fields.

    Attributes:
        boxes: (N, 4).
        scores: (N,).
        classes: (N,) class indices.
        mask_scores: (N,); see `Detections`.
        frames: (N, 4), the box that each low-resolution mask spans.
        regions: (N, 4), the box that each mask is cropped to.
        assemble: upsamples and thresholds the low-resolution masks.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    mask_scores: np.ndarray | None = None
    frames: np.ndarray | None = None
    regions: np.ndarray | None = None
    assemble: MaskAssembler | None = None

    def to_detections(self, input_size: ImageSize, image_size: ImageSize, refine_by_mask: bool) -> Detections:
        """Rescale the boxes to the original image, and assemble the masks at its resolution.

        Args:
            input_size: (height, width) of the resized image that the network ran on.
            image_size: (height, width) of the original image.
            refine_by_mask: whether to average each box with the box of its mask's largest component.

        Returns:
            Detections in image coordinates, with empty `class_names`.
        """
        height, width = image_size
        scale_y, scale_x = np.divide(image_size, input_size)
        box_scale = np.array([scale_x, scale_y, scale_x, scale_y])
        max_coordinates = (width, height, width, height)
        boxes = (self.boxes * box_scale).clip(0, max_coordinates)

        masks = None
        if self.assemble and len(boxes):
            frames = (self.frames * box_scale).astype(np.float32)
            regions = self.regions * box_scale
            windows = np.hstack([np.floor(regions[:, :2]), np.ceil(regions[:, 2:])])
            windows = windows.clip(0, max_coordinates).astype(np.int32)
            masks = _split_masks(self.assemble(frames, windows), windows)
            if refine_by_mask:
                for box, mask in zip(boxes, masks, strict=True):
                    if mask.area:
                        box[:] = (box + mask.get_largest_component().box) / 2
        return Detections.from_arrays(boxes, self.classes, (), height, width, self.scores, masks, self.mask_scores)


def _split_masks(flat_pixels: np.ndarray, windows: np.ndarray) -> list[Mask]:
    """Split the output of a `MaskAssembler` into one mask for each of the (N, 4) `windows`."""
    masks = []
    start = 0
    for x1, y1, x2, y2 in windows.tolist():
        end = start + (y2 - y1) * (x2 - x1)
        masks.append(Mask(flat_pixels[start:end].reshape(y2 - y1, x2 - x1), x1, y1))
        start = end
    return masks
