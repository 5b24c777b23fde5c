"""Conversion of masks to polygons, for the formats that require them."""

import cv2
import numpy as np

from d2agri.native import kernels
from d2agri.structures import Mask

SIMPLIFICATION_TOLERANCE_PX = 0.04


def simplify_polygon(polygon: np.ndarray) -> np.ndarray:
    """Remove the vertices of (K, 2) `polygon` that are collinear within `SIMPLIFICATION_TOLERANCE_PX`.

    Returns:
        (K', 2) vertices, or `polygon` itself if fewer than four would remain.
    """
    simplified = cv2.approxPolyDP(polygon.astype(np.float32), SIMPLIFICATION_TOLERANCE_PX, closed=True)[:, 0]
    if len(simplified) < 4:
        return polygon
    return simplified.astype(float)


def mask_to_polygons(mask: Mask) -> tuple[list[np.ndarray], bool]:
    """Return the polygons of `mask` or, if it has none, the outer contours that measurement uses.

    Returns:
        One (K, 2) polygon per connected component, in image pixels, and whether the polygons cover holes of `mask`.
    """
    if mask.polygons:
        return list(mask.polygons), False
    polygons = []
    for component in mask.split_components():
        contour = kernels.fit_contour(component.pixels, component.x, component.y)
        polygons.append(simplify_polygon(contour))
    has_holes = mask.find_holes() is not None
    return polygons, has_holes
