"""Detection of objects that are many times as large as their neighbors, and so exceed the model's range of sizes."""

import numpy as np

from d2agri.data.resize import scale_image_size
from d2agri.inference.scale_search import MIN_INPUT_SIZE
from d2agri.inference.tiling import MAX_UNTILED_SIZE, DetectFunction
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_box_areas, find_intersections

DOWNSCALE_FACTOR = 4
# Two scales are interchangeable if their logarithms differ by less than this.
LOG_SCALE_TOLERANCE = 0.15
# The square root of a large object's box area, in input pixels at the image's selected scale.
MIN_LARGE_OBJECT_SIZE = 80
MIN_LARGE_OBJECT_SCORE = 0.97
# At a low resolution, a cluster of objects resembles one object. They then cover at least this fraction of its mask.
MAX_COVERED_FRACTION = 0.25


def add_large_objects(
    detect: DetectFunction,
    image: np.ndarray,
    detections: Detections,
    scale: float,
    cached_scale: float,
    confident_score: float,
) -> Detections:
    """Add the large objects that the network detects at a lower resolution.

    Args:
        detect: runs the network.
        image: (H, W, 3) uint8, in BGR order.
        detections: the result at `scale`.
        scale: the input scale that suits most of the image's objects.
        cached_scale: a scale whose result `detect` has cached. It is used if it is near `scale / DOWNSCALE_FACTOR`.
        confident_score: detections from this score count toward `MAX_COVERED_FRACTION`.

    Returns:
        Detections by descending score. Those that lie mostly inside an added object are surface markings, and are
        removed.
    """
    if abs(np.log(cached_scale * DOWNSCALE_FACTOR / scale)) < LOG_SCALE_TOLERANCE:
        coarse_scale = cached_scale
    else:
        coarse_scale = scale / DOWNSCALE_FACTOR
    input_height, input_width = scale_image_size(image.shape[0], image.shape[1], coarse_scale)
    if min(input_height, input_width) < MIN_INPUT_SIZE or input_height * input_width > MAX_UNTILED_SIZE**2:
        return detections

    coarse_detections = detect(image, (input_height, input_width))
    is_confident = coarse_detections.scores >= MIN_LARGE_OBJECT_SCORE
    is_large = compute_box_areas(coarse_detections.boxes) ** 0.5 * scale > MIN_LARGE_OBJECT_SIZE
    large_objects = coarse_detections[is_confident & is_large & ~coarse_detections.is_truncated()]
    if len(large_objects) == 0:
        return detections
    return _merge_large_objects(detections, large_objects, confident_score)


def _merge_large_objects(detections: Detections, large_objects: Detections, confident_score: float) -> Detections:
    """Add each of `large_objects` that `detections` do not cover, and remove the detections inside those."""
    large_masks = large_objects.get_masks_or_ellipses()
    small_masks = detections.get_masks_or_ellipses()
    large_indices, small_indices, _ = find_intersections(large_objects.boxes, detections.boxes)
    intersection_areas = np.zeros(len(large_indices))
    for pair_index, (large_index, small_index) in enumerate(zip(large_indices, small_indices, strict=True)):
        intersection_areas[pair_index] = large_masks[large_index].compute_intersection_area(small_masks[small_index])

    is_confident = detections.scores[small_indices] >= confident_score
    covered_areas = np.bincount(large_indices[is_confident], intersection_areas[is_confident], len(large_objects))
    large_areas = np.array([mask.area for mask in large_masks])
    is_added = covered_areas < MAX_COVERED_FRACTION * large_areas

    small_areas = np.array([small_masks[index].area for index in small_indices])
    is_marking = is_added[large_indices] & (2 * intersection_areas > small_areas)
    keep_indices = np.setdiff1d(np.arange(len(detections)), small_indices[is_marking])
    merged = Detections.concatenate([detections[keep_indices], large_objects[is_added]])
    return merged[np.argsort(-merged.scores, kind="stable")]
