"""Contour refinement: moves the contours of predicted masks onto the edges of the full-resolution image.

It assumes that an edge lies near the predicted contour. Where there is none, the contour is unchanged.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import batched, chain

import numpy as np

from d2agri.data.formats.polygons import simplify_polygon
from d2agri.io.prefetch import prefetch_map
from d2agri.native import kernels
from d2agri.structures import Detections, Mask

MASKS_PER_BATCH = 48
# A smaller connected component has no interior to compare with the background.
MIN_AREA_PX = 30
# Label files have this precision, so measuring an exported contour gives the same sizes.
COORDINATE_DECIMALS = 2


def refine_contours(image: np.ndarray, detections: Detections) -> Detections:
    """Move the contour of each mask onto the nearest edge in the image.

    Args:
        image: (H, W, 3) uint8, in BGR order.
        detections: in the pixels of `image`. The search distance is inversely proportional to their `input_scale`.

    Returns:
        The same detections with refined masks. Masks without holes have sub-pixel polygons.
    """
    if min(image.shape[:2]) < 2:
        return detections
    image = np.ascontiguousarray(image)
    input_pixel_size = 1 / (detections.input_scale or 1)

    def refine_batch(masks: Iterable[Mask | None]) -> list[Mask | None]:
        return [_refine_components(image, mask, input_pixel_size) for mask in masks]

    if len(detections) <= MASKS_PER_BATCH:
        return replace(detections, masks=refine_batch(detections.masks))
    refined_batches = prefetch_map(refine_batch, batched(detections.masks, MASKS_PER_BATCH, strict=False))
    return replace(detections, masks=list(chain.from_iterable(refined_batches)))


def _refine_components(image: np.ndarray, mask: Mask | None, input_pixel_size: float) -> Mask | None:
    """Refine the outer contour of each connected component of `mask`. Its holes are unchanged."""
    if mask is None or mask.area == 0:
        return mask
    polygons = [_refine_outer_contour(image, component, input_pixel_size) for component in mask.split_components()]
    refined_mask = Mask.from_polygons(polygons, *image.shape[:2])
    holes = mask.find_holes()
    if holes is None:
        return refined_mask
    return refined_mask.subtract(holes)


def _refine_outer_contour(image: np.ndarray, component: Mask, input_pixel_size: float) -> np.ndarray:
    """Return a (K, 2) polygon. `input_pixel_size` is the size of a pixel of the network's input, in image pixels."""
    if component.polygons:
        contour = component.polygons[0]
    else:
        contour = kernels.fit_contour(component.pixels, component.x, component.y)
    if component.area >= MIN_AREA_PX:
        refined_contour = kernels.refine_contour(image, contour, input_pixel_size)
        if len(refined_contour):
            contour = refined_contour
    height, width = image.shape[:2]
    return simplify_polygon(contour).clip(0, (width, height)).round(COORDINATE_DECIMALS)
