"""Construction of polygons, and geometric transforms of points and images.

Coordinates are continuous: integers lie on pixel corners, and the center of the top left pixel is (0.5, 0.5).

Shape legend:
    K: number of points. A point is (x, y).
    H, W: image height and width.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

ELLIPSE_VERTEX_COUNT = 96


def box_to_corners(box: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the (4, 2) corners of `box` (x1, y1, x2, y2), clockwise from the top left."""
    x1, y1, x2, y2 = box
    return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], float)


def box_to_ellipse(box: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the ellipse inscribed in `box` (x1, y1, x2, y2), as an (ELLIPSE_VERTEX_COUNT, 2) polygon."""
    top_left, bottom_right = np.asarray(box, float).reshape(2, 2)
    center = (top_left + bottom_right) / 2
    semi_axes = (bottom_right - top_left) / 2
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    return center + semi_axes * np.column_stack([np.cos(angles), np.sin(angles)])


def apply_affine(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Transform (K, 2) `points`, or one (2,) point, by the (2, 3) affine `matrix`."""
    return points @ matrix[:, :2].T + matrix[:, 2]


def apply_homography(points: ArrayLike, homography: ArrayLike) -> np.ndarray:
    """Transform (K, 2) `points` by the (3, 3) `homography`."""
    return cv2.perspectiveTransform(np.asarray(points, float)[None], np.asarray(homography))[0]


def warp_image(
    image: np.ndarray, matrix: np.ndarray, height: int, width: int, fill: Sequence[float] = (0,)
) -> np.ndarray:
    """Apply an affine transform to an image, with bilinear interpolation.

    Args:
        image: (H, W) or (H, W, channels).
        matrix: (2, 3) transform from input to output coordinates.
        height: output height in pixels.
        width: output width in pixels.
        fill: per-channel value of the output pixels that map outside `image`.

    Returns:
        (height, width) or (height, width, channels), with the dtype of `image`.
    """
    # OpenCV's integer coordinates lie on pixel centers.
    translation = apply_affine(np.array([0.5, 0.5]), matrix) - 0.5
    opencv_matrix = np.column_stack([matrix[:, :2], translation])
    return cv2.warpAffine(image, opencv_matrix, (width, height), borderValue=tuple(fill))
