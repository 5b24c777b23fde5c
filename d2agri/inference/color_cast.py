"""Removal of a strong color cast, under which the bundled model mistakes translucent objects for shadows."""

import cv2
import numpy as np

# An image has a color cast if its background reaches the first level in one channel, and is at most the second in
# another.
MIN_SATURATED_LEVEL = 240
MAX_DARK_LEVEL = 100
# The number of pixels along the shorter side from which the background color is estimated.
SAMPLES_PER_SIDE = 48


def remove_color_cast(image: np.ndarray) -> np.ndarray:
    """Convert an image with a strong color cast to grayscale.

    Args:
        image: (H, W, 3) uint8, in BGR order.

    Returns:
        (H, W, 3) uint8: 255 minus each pixel's largest channel difference from the background. If the image has no
        color cast, `image` itself.
    """
    stride = max(min(image.shape[:2]) // SAMPLES_PER_SIDE, 1)
    background_color = np.median(image[::stride, ::stride], axis=(0, 1))
    if background_color.max() < MIN_SATURATED_LEVEL or background_color.min() > MAX_DARK_LEVEL:
        return image
    background_scalar = np.append(background_color, 0)  # An OpenCV scalar has four elements.
    channel_differences = cv2.split(cv2.absdiff(image, background_scalar))
    max_difference = np.maximum.reduce(channel_differences)
    return cv2.cvtColor(255 - max_difference, cv2.COLOR_GRAY2BGR)
