"""Contour refinement for a single mask that a user has drawn or prompted."""

from dataclasses import replace

import numpy as np

from d2agri.inference.contour_refinement import refine_contours
from d2agri.structures import Detections, Mask

# The assumed error of a drawn contour, as a fraction of the square root of its area.
RELATIVE_CONTOUR_ERROR = 1 / 25


def refine_mask(image: np.ndarray, mask: Mask) -> Mask:
    """Move the contour of a mask onto the nearest edge in the image. Where there is none, it is unchanged.

    Args:
        image: (H, W, 3) uint8, in BGR order.
        mask: in the pixels of `image`.
    """
    height, width = image.shape[:2]
    detections = Detections.from_arrays([mask.box], [0], ["object"], height, width, masks=[mask])
    contour_error_px = max(RELATIVE_CONTOUR_ERROR * mask.area**0.5, 1)
    # Treat the mask as the prediction of a network whose input pixels are as large as that error.
    detections = replace(detections, input_scale=1 / contour_error_px)
    return refine_contours(image, detections).masks[0] or mask
