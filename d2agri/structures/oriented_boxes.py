"""Boxes at any angle. Each is given by its (4, 2) corners, in order around the box."""

import math

import numpy as np

from d2agri.structures.mask import Mask
from d2agri.structures.polygons import box_to_ellipse


class OrientedBoxMask(Mask):
    """The ellipse inscribed in an oriented box, which substitutes for the unknown contour of its instance.

    Attributes:
        corners: (4, 2) corners of the box, in image coordinates.
    """

    __slots__ = ("corners",)

    def __init__(self, corners: np.ndarray, height: int, width: int) -> None:
        """`height` and `width` are those of the image, to which the pixels are clipped."""
        mask = Mask.from_polygons([compute_inscribed_ellipse(corners)], height, width)
        super().__init__(mask.pixels, mask.x, mask.y, mask.polygons)
        self.corners = corners


def compute_inscribed_ellipse(corners: np.ndarray) -> np.ndarray:
    """Return the ellipse that touches the middle of each side of the box with (4, 2) `corners`, as a (K, 2) polygon."""
    semi_axes = np.array([corners[1] - corners[0], corners[3] - corners[0]]) / 2
    return corners.mean(axis=0) + box_to_ellipse((-1, -1, 1, 1)) @ semi_axes


def rotate_corners(corners: np.ndarray, angle_radians: float) -> np.ndarray:
    """Rotate (4, 2) `corners` about their center. A positive angle is clockwise in an image."""
    center = corners.mean(axis=0)
    cosine = math.cos(angle_radians)
    sine = math.sin(angle_radians)
    return center + (corners - center) @ np.array([[cosine, sine], [-sine, cosine]])


def is_rectangle(corners: np.ndarray, tolerance: float) -> bool:
    """Return whether the diagonals of (4, 2) `corners` have the same center and half length, within `tolerance`."""
    diagonal_centers = (corners[:2] + corners[2:]) / 2
    half_lengths = np.linalg.norm(corners[2:] - corners[:2], axis=1) / 2
    center_distance = math.dist(*diagonal_centers)
    return bool(max(center_distance, np.ptp(half_lengths)) <= tolerance)
