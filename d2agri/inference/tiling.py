"""Tiled inference, for images that are too large for one forward pass.

The image is partitioned into cells. A tile is a cell plus a margin, so that the objects centered in the cell are not
truncated. Cells and windows are (4,) arrays of x1, y1, x2, y2 in image pixels. Input pixels are those of the network's
input.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import cv2
import numpy as np

from d2agri.data.resize import scale_image_size
from d2agri.inference.postprocess_config import TilingConfig
from d2agri.inference.postprocessing import DUPLICATE_OVERLAP, are_masks_consistent
from d2agri.io.images import resize_image
from d2agri.io.prefetch import prefetch_map
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_box_areas, compute_box_centers
from d2agri.structures.duplicates import find_duplicates, find_overlapping_pairs
from d2agri.structures.network_output import ImageSize

# Takes an image and the (height, width) to resize it to, and returns detections in the pixels of that image.
DetectFunction = Callable[[np.ndarray, ImageSize], Detections]

TILE_SIZE = 1024  # in input pixels
# An input with at most as many pixels as a square of this size is not tiled.
MAX_UNTILED_SIZE = 1400
MARGIN_PADDING = 16  # in input pixels
# A second tile keeps the cores busy during the single-threaded steps of the first.
CONCURRENT_TILES = 2
# A tile is repeated with the maximum margin if it truncates a detection above this score.
MIN_TRUNCATED_SCORE = 0.3
# A region is blank if its contrast, in gray levels, is at most this. Contrast is measured at this fraction of the
# input resolution, where an object has a few pixels and a scratch is invisible.
MAX_BLANK_CONTRAST = 18
BLANK_DOWNSCALE_FACTOR = 4


def detect_in_window(detect: DetectFunction, image: np.ndarray, window: np.ndarray, scale: float) -> Detections:
    """Run the network on a crop of an image.

    Args:
        detect: runs the network.
        image: (H, W, 3) uint8, in BGR order.
        window: (4,) integer x1, y1, x2, y2 of the crop.
        scale: the factor by which the crop is resized.

    Returns:
        Detections in the pixels of `image`.
    """
    left, top, right, bottom = window.tolist()
    detections = detect(image[top:bottom, left:right], scale_image_size(bottom - top, right - left, scale))
    boxes = detections.boxes + np.array([left, top, left, top])
    masks = [None if mask is None else mask.translate(left, top) for mask in detections.masks]
    return replace(detections, boxes=boxes, masks=masks, height=image.shape[0], width=image.shape[1])


def detect_tiled(detect: DetectFunction, image: np.ndarray, scale: float, config: TilingConfig) -> Detections:
    """Run the network on an image, in overlapping tiles if its input would exceed `MAX_UNTILED_SIZE` squared.

    Args:
        detect: runs the network. It must be thread-safe.
        image: (H, W, 3) uint8, in BGR order.
        scale: the factor by which the image is resized.
        config: the object sizes that determine the overlap.

    Returns:
        Detections in the pixels of `image`, by descending score.
    """
    height, width = image.shape[:2]
    if height * width * scale**2 <= MAX_UNTILED_SIZE**2:
        return detect(image, scale_image_size(height, width, scale))

    max_input_margin = 0.75 * config.max_object_size + MARGIN_PADDING
    initial_input_margin = min(config.median_object_size + MARGIN_PADDING, max_input_margin)
    margins = sorted({initial_input_margin / scale, max_input_margin / scale})
    # Adjacent tiles predict slightly different centers, so both keep an object within this distance of their border.
    border_tolerance = 0.1 * config.median_object_size / scale

    max_cell_size = max(TILE_SIZE / scale - margins[0], 2 * margins[-1])
    cells = _partition_image(height, width, max_cell_size)
    if config.skip_blank_regions:
        # An entirely blank image keeps one cell, so that there is a result to return.
        cells = _crop_blank_regions(cells, image, scale) or cells[:1]

    def detect_in_cell(cell: np.ndarray) -> Detections:
        return _detect_in_cell(detect, image, cell, scale, margins, border_tolerance)

    return _merge_tiles(list(prefetch_map(detect_in_cell, cells, CONCURRENT_TILES)))


def _partition_image(height: int, width: int, max_cell_size: float) -> list[np.ndarray]:
    """Return a regular grid of cells, in row-major order."""
    row_count = int(np.ceil(height / max_cell_size))
    column_count = int(np.ceil(width / max_cell_size))
    y_ranges = pairwise(np.linspace(0, height, row_count + 1).astype(int))
    x_ranges = pairwise(np.linspace(0, width, column_count + 1).astype(int))
    return [np.array([left, top, right, bottom]) for (top, bottom), (left, right) in product(y_ranges, x_ranges)]


def _compute_content_mask(thumbnail: np.ndarray) -> np.ndarray:
    """Return (H, W) uint8, which is 1 within the convex hull of each connected region of edges."""
    smoothed = cv2.blur(cv2.medianBlur(thumbnail, 3), (3, 3))
    gradient = cv2.morphologyEx(smoothed, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    contrast = np.maximum.reduce(cv2.split(gradient))
    contrast_threshold = min(MAX_BLANK_CONTRAST, contrast.max() / 4)
    content_mask = (contrast > contrast_threshold).view(np.uint8)
    contours, _ = cv2.findContours(content_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.fillPoly(content_mask, [cv2.convexHull(contour) for contour in contours], (1,))
    return content_mask


def _crop_blank_regions(cells: list[np.ndarray], image: np.ndarray, scale: float) -> list[np.ndarray]:
    """Crop each cell to the bounding box of its content, and omit the cells that have none."""
    thumbnail_scale = min(scale / BLANK_DOWNSCALE_FACTOR, 1)
    thumbnail = resize_image(image, *scale_image_size(image.shape[0], image.shape[1], thumbnail_scale))
    content_mask = _compute_content_mask(thumbnail)
    cropped_cells = []
    for cell in cells:
        left, top, right, bottom = (cell * thumbnail_scale).astype(int)
        x, y, width, height = cv2.boundingRect(content_mask[top : bottom + 1, left : right + 1])
        if width == 0:
            continue
        content_box = np.array([left + x, top + y, left + x + width, top + y + height]) / thumbnail_scale
        cropped_cells.append(content_box.clip(np.tile(cell[:2], 2), np.tile(cell[2:], 2)))
    return cropped_cells


def _detect_in_cell(
    detect: DetectFunction,
    image: np.ndarray,
    cell: np.ndarray,
    scale: float,
    margins: list[float],
    border_tolerance: float,
) -> Detections:
    """Return the detections centered in `cell`, from the first of `margins` that truncates none, or from the last."""
    height, width = image.shape[:2]
    image_box = np.array([0, 0, width, height])
    for margin in margins:
        window = cell + np.array([-margin, -margin, margin, margin])
        window = window.round().clip(0, (width, height, width, height)).astype(int)
        detections = detect_in_window(detect, image, window, scale)

        centers = compute_box_centers(detections.boxes)
        is_in_cell = (centers > cell[:2] - border_tolerance) & (centers < cell[2:] + border_tolerance)
        detections = detections[is_in_cell.all(axis=1)]

        confident_boxes = detections.boxes[detections.scores > MIN_TRUNCATED_SCORE]
        touches_window_border = np.abs(confident_boxes - window) < border_tolerance
        is_interior_border = window != image_box
        if not (touches_window_border & is_interior_border).any():
            break
    return detections


def _merge_tiles(tile_detections: list[Detections]) -> Detections:
    """Concatenate the tiles' detections, and keep the best one of an object that several tiles have detected."""
    detections = Detections.concatenate(tile_detections)
    tile_indices = np.arange(len(tile_detections)).repeat([len(tile) for tile in tile_detections])
    order = np.argsort(-detections.scores, kind="stable")
    detections = detections[order]
    tile_indices = tile_indices[order]

    pairs = find_overlapping_pairs(detections.boxes)
    box_areas = compute_box_areas(detections.boxes)
    smaller_areas = np.minimum(box_areas[pairs.first], box_areas[pairs.second])
    is_overlapping = pairs.intersection_areas > DUPLICATE_OVERLAP * smaller_areas
    is_other_tile = tile_indices[pairs.first] != tile_indices[pairs.second]
    pairs = pairs[is_overlapping & is_other_tile]
    return detections[~find_duplicates(pairs, partial(are_masks_consistent, detections), greedy=False)]
