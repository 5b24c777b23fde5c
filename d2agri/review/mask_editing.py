"""Mask geometry of the edits: rasterizing, splitting and merging. Points are (x, y) in image pixels."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage

from d2agri.errors import InputError
from d2agri.structures import Mask
from d2agri.structures.mask import label_components

MIN_AREA_PX = 4
# After a split, a connected component below this fraction of the mask's area is assigned to the nearest part.
MIN_PART_AREA_FRACTION = 0.02
# Merging closes gaps that are narrower than this fraction of the smallest mask's size, the square root of its area.
MAX_GAP_FRACTION = 0.15


def rasterize_polygon(points: np.ndarray, height: int, width: int) -> Mask:
    """Return the mask of a polygon with (K, 2) vertices, clipped to an image of this size.

    Raises:
        InputError: if the mask's area is below `MIN_AREA_PX`.
    """
    polygon = points.clip(0, (width, height)).round(2)
    mask = Mask.from_polygons([polygon], height, width)
    if mask.area < MIN_AREA_PX:
        raise InputError("That outline encloses nothing of the photo.")
    return mask


def split_mask(mask: Mask, polyline: np.ndarray) -> list[Mask]:
    """Split a mask along a polyline.

    Args:
        polyline: (K, 2) vertices.

    Returns:
        Disjoint masks whose union is `mask`, or `[mask]` if the polyline does not divide it.
    """
    pixels = mask.pixels
    cut_pixels = pixels.astype(np.uint8)
    local_polyline = np.floor(polyline - (mask.x, mask.y)).astype(np.int32)
    cv2.polylines(cut_pixels, [local_polyline], isClosed=False, color=(0,))

    component_count, label_map = label_components(cut_pixels)
    component_areas = np.bincount(label_map.ravel(), minlength=component_count + 1)[1:]  # label 0 is the background
    part_labels = np.flatnonzero(component_areas >= MIN_PART_AREA_FRACTION * mask.area) + 1
    if len(part_labels) < 2:
        return [mask]

    # A mask that was already disconnected is split only by a polyline that divides its convex hull.
    if len(mask.split_components()) > 1:
        convex_hull = mask.compute_convex_hull().get_largest_component()
        if len(split_mask(convex_hull, polyline)) < 2:
            return [mask]

    # Assign the pixels of the polyline and of the small components to the nearest part.
    is_unassigned = ~np.isin(label_map, part_labels)
    nearest_indices = ndimage.distance_transform_edt(is_unassigned, return_distances=False, return_indices=True)
    nearest_labels = label_map[tuple(nearest_indices)]
    return [Mask(pixels & (nearest_labels == label), mask.x, mask.y) for label in part_labels]


def merge_masks(masks: Sequence[Mask]) -> Mask:
    """Return the union of `masks`, with narrow gaps filled by a morphological closing.

    Distant masks remain separate connected components of the result, as for a leaf that a stem occludes.
    """
    union = Mask.union(masks)
    min_size = min(mask.area for mask in masks) ** 0.5
    radius = max(round(MAX_GAP_FRACTION * min_size / 2), 1)
    diameter = 2 * radius + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))

    padding = radius + 1
    padded_pixels = np.pad(union.pixels, padding).view(np.uint8)
    closed_pixels = cv2.morphologyEx(padded_pixels, cv2.MORPH_CLOSE, kernel)
    return Mask(closed_pixels, union.x - padding, union.y - padding)
