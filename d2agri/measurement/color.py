"""Color measurement in CIELAB.

Shape legend:
    H, W: image height and width.
    K: number of pixels.
"""

import cv2
import numpy as np

from d2agri.structures import Mask


def bgr_to_lab(colors: np.ndarray) -> np.ndarray:
    """Convert (K, 3) uint8 BGR `colors` in sRGB to (K, 3) float32 CIELAB, with L* in [0, 100]."""
    return cv2.cvtColor(colors[None].astype(np.float32) / 255, cv2.COLOR_BGR2Lab)[0]


def extract_lab_pixels(image: np.ndarray, mask: Mask) -> np.ndarray:
    """Extract the colors of an instance's interior pixels.

    Boundary pixels are mixed with the background, so they are excluded unless the mask has no other pixels.

    Args:
        image: (H, W, 3) uint8 BGR in sRGB.
        mask: a non-empty mask in `image`.

    Returns:
        (K, 3) CIELAB values.
    """
    pixels = mask.pixels
    eroded = cv2.erode(pixels.view(np.uint8), np.ones((3, 3)), borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    selection = eroded.view(bool) if eroded.any() else pixels
    return bgr_to_lab(image[mask.window][selection])
