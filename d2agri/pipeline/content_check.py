"""Checks for image content that the detections do not account for. Images are (H, W, 3) BGR."""

import cv2
import numpy as np

from d2agri.data.resize import scale_image_size
from d2agri.io.images import resize_image
from d2agri.structures import Detections

# Edges are counted in a copy whose longer side is at most this many pixels.
MAX_ANALYSIS_SIZE = 512
# In gray levels. This is well above noise and shading.
MIN_EDGE_CONTRAST = 30
# Around a box, for blur and shadow.
BOX_MARGIN_PX = 4
# A seed that spans 1/30 of the image has about this many edge pixels. Dust has fewer.
MIN_EDGE_PIXELS = 150
# `is_background` ignores this fraction of a box's size on each side.
BOX_INSET_FRACTION = 0.15

_EXPAND_BOX = np.array([-1, -1, 1, 1])


def count_unexplained_edge_pixels(image: np.ndarray, detections: Detections) -> int:
    """Count the edge pixels outside all boxes, in a downscaled copy of `image`."""
    height, width = image.shape[:2]
    scale_factor = min(MAX_ANALYSIS_SIZE / max(height, width), 1)
    small_image = cv2.blur(resize_image(image, *scale_image_size(height, width, scale_factor)), (3, 3))
    gradient = cv2.morphologyEx(small_image, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    is_explained = cv2.inRange(gradient, np.zeros(3), np.full(3, float(MIN_EDGE_CONTRAST)))
    boxes = detections.boxes * scale_factor + BOX_MARGIN_PX * _EXPAND_BOX
    for x1, y1, x2, y2 in boxes.clip(min=0).astype(int).tolist():
        is_explained[y1:y2, x1:x2] = 255
    return is_explained.size - cv2.countNonZero(is_explained)


def has_unexplained_content(image: np.ndarray, detections: Detections) -> bool:
    """Return whether `image` shows something outside the boxes of `detections`."""
    return count_unexplained_edge_pixels(image, detections) >= MIN_EDGE_PIXELS


def estimate_background_color(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the (3,) median color along a rectangle just outside the (4,) `box`."""
    x1, y1, x2, y2 = (box + BOX_MARGIN_PX * _EXPAND_BOX).astype(int).clip(min=0)
    crop = image[y1:y2, x1:x2]
    return np.median(np.concatenate([crop[0], crop[-1], crop[:, 0], crop[:, -1]]), axis=0)


def is_background(image: np.ndarray, box: np.ndarray, background_color: np.ndarray) -> bool:
    """Return whether the center of the (4,) `box` has `background_color`, and so shows neither an object nor a hand."""
    insets = np.tile(box[2:] - box[:2], 2) * BOX_INSET_FRACTION
    x1, y1, x2, y2 = (box - insets * _EXPAND_BOX).astype(int).clip(min=0)
    differences = np.abs(image[y1 : y2 + 1, x1 : x2 + 1] - background_color).max(2)
    return bool(differences.size and np.quantile(differences, 0.9) < MIN_EDGE_CONTRAST)
