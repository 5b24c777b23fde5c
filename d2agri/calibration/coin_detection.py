"""Detection of a reference coin for a model without a coin class.

The coin is assumed to be the only disc in the image that differs from all other instances in size and color.
"""

import re
from dataclasses import replace

import cv2
import numpy as np

from d2agri.calibration.reference_object import NoScaleError, compute_ellipse_residuals
from d2agri.data.resize import scale_image_size
from d2agri.inference.contour_refinement import refine_contours
from d2agri.io.images import resize_image
from d2agri.measurement.color import extract_lab_pixels
from d2agri.measurement.contours import MeasuredInstance, extract_contours
from d2agri.structures import Detections, Mask
from d2agri.structures.duplicates import find_duplicates, find_overlapping_pairs
from d2agri.structures.polygons import box_to_ellipse

# Reference names that cannot be a disc, and therefore require a trained class.
NON_DISC_NAME_PATTERN = re.compile("ruler|card|strip|tape|bar|square|paper|marker", re.IGNORECASE)

# The Hough transform runs on the image downscaled to this long side. The minimum radius refers to that resolution.
MAX_HOUGH_IMAGE_SIZE = 1000
MIN_HOUGH_RADIUS_PX = 8
# Each Hough circle is stretched in x and compressed in y by this fraction of its diameter at each end. It then passes
# the shape test only if contour refinement finds a circular edge in the image.
INITIAL_DISTORTION = 0.025

MIN_COIN_DIAMETER_PX = 24
MIN_COIN_AXIS_RATIO = 0.95  # minor axis over major axis
# The limit on the mean deviation of a coin's contour from its ellipse: a fraction of the radius, plus some pixels.
# Seeds are less regular.
MAX_MEAN_RESIDUAL = 0.004
MAX_MEAN_RESIDUAL_PX = 0.1
# A disc of which other instances cover more than this fraction is a dish.
MAX_COVERED_FRACTION = 0.02

MIN_ROUND_AXIS_RATIO = 0.85  # above this, another instance counts as round
SIMILAR_DIAMETER_RATIO = 1.3
SIMILAR_COLOR_DISTANCE = 10  # in CIELAB
# Two masks are the same instance if their intersection exceeds this fraction of the larger one.
SAME_INSTANCE_OVERLAP = 0.6


class AmbiguousCoinError(NoScaleError):
    """The image has discs, but not exactly one of them differs from the other instances."""


def _detect_circles(image: np.ndarray, class_names: tuple[str, ...]) -> Detections:
    """Detect circles with the Hough transform, since a trained model may have learned to ignore coins."""
    height, width = image.shape[:2]
    scale_factor = min(MAX_HOUGH_IMAGE_SIZE / max(height, width), 1)
    resized_image = resize_image(image, *scale_image_size(height, width, scale_factor))
    gray_image = cv2.cvtColor(cv2.GaussianBlur(resized_image, (0, 0), 1), cv2.COLOR_BGR2GRAY)
    circles = cv2.HoughCircles(
        gray_image, cv2.HOUGH_GRADIENT_ALT, dp=1.5, minDist=10, param1=120, param2=0.8, minRadius=MIN_HOUGH_RADIUS_PX
    )
    if circles is None:
        circles = np.empty((0, 3))

    boxes = []
    masks = []
    for x, y, radius in circles.reshape(-1, 3):
        # OpenCV's integer coordinates lie on pixel centers.
        box = (np.array([x - radius, y - radius, x + radius, y + radius]) + 0.5) / scale_factor
        distorted_box = box + np.array([-1, 1, 1, -1]) * INITIAL_DISTORTION * (box[2] - box[0])
        boxes.append(box)
        masks.append(Mask.from_polygons([box_to_ellipse(distorted_box)], height, width))
    detections = Detections.from_arrays(boxes, np.zeros(len(boxes)), class_names, height, width, masks=masks)
    return refine_contours(image, replace(detections, input_scale=scale_factor))


def _is_coin_shaped(instance: MeasuredInstance) -> bool:
    sizes = instance.pixel_sizes
    if not sizes or instance.flags:
        return False
    if sizes.minor_axis < max(MIN_COIN_DIAMETER_PX, MIN_COIN_AXIS_RATIO * sizes.major_axis):
        return False
    mean_residual = compute_ellipse_residuals(instance.contour_set.contours[0], sizes).mean()
    return mean_residual < MAX_MEAN_RESIDUAL + 2 * MAX_MEAN_RESIDUAL_PX / sizes.minor_axis


def _is_same_instance(mask1: Mask, mask2: Mask) -> bool:
    return mask1.compute_intersection_area(mask2) > SAME_INSTANCE_OVERLAP * max(mask1.area, mask2.area)


def _exclude_instance(instances: list[MeasuredInstance], mask: Mask) -> list[MeasuredInstance]:
    return [instance for instance in instances if not _is_same_instance(instance.mask, mask)]


def _is_dish(disc: Mask, instances: list[MeasuredInstance]) -> bool:
    covered_area = sum(other.mask.compute_intersection_area(disc) for other in _exclude_instance(instances, disc))
    return covered_area > MAX_COVERED_FRACTION * disc.area


def _find_discs(instances: list[MeasuredInstance], circles: list[MeasuredInstance]) -> list[Mask]:
    """Return the coin-shaped masks among `instances` and `circles`, without dishes and without duplicates."""
    discs = [candidate.mask for candidate in instances + circles if _is_coin_shaped(candidate)]
    discs = [disc for disc in discs if not _is_dish(disc, instances)]
    # Largest first, so that the rim of a coin suppresses the rings that are embossed on it.
    discs.sort(key=lambda disc: -disc.area)

    def is_mostly_contained(larger_index: int, smaller_index: int) -> bool:
        return 2 * discs[larger_index].compute_intersection_area(discs[smaller_index]) > discs[smaller_index].area

    pairs = find_overlapping_pairs(np.reshape([disc.box for disc in discs], (-1, 4)))
    is_duplicate = find_duplicates(pairs, is_mostly_contained, greedy=True)
    return [discs[index] for index in np.flatnonzero(~is_duplicate)]


def _is_similar_size(log_area_ratios: np.ndarray) -> np.ndarray:
    return np.abs(log_area_ratios) < 2 * np.log(SIMILAR_DIAMETER_RATIO)


def _is_distinct(image: np.ndarray, disc: Mask, other_instances: list[MeasuredInstance]) -> bool:
    """Return whether `disc` differs from the other instances.

    No round instance may have a similar size. Its color must differ from the median color of the instances that are
    round or have a similar size.
    """
    masks = []
    round_flags = []
    for instance in other_instances:
        sizes = instance.pixel_sizes
        if sizes and instance.mask.area:
            masks.append(instance.mask)
            round_flags.append(sizes.minor_axis > MIN_ROUND_AXIS_RATIO * sizes.major_axis)
    is_round = np.array(round_flags, bool)
    is_similar_size = _is_similar_size(np.log([mask.area / disc.area for mask in masks]))
    if (is_round & is_similar_size).any():
        return False

    comparable_indices = np.flatnonzero(is_round | is_similar_size)
    if not len(comparable_indices):
        return True
    colors = [extract_lab_pixels(image, masks[index]).mean(axis=0) for index in comparable_indices]
    disc_color = extract_lab_pixels(image, disc).mean(axis=0)
    return bool(np.linalg.norm(np.median(colors, axis=0) - disc_color) > SIMILAR_COLOR_DISTANCE)


def detect_coin(image: np.ndarray, detections: Detections, class_name: str) -> tuple[Detections, np.ndarray]:
    """Find the coin in an image, whether or not the model detected it.

    Args:
        image: (H, W, 3) uint8 BGR.
        detections: the model's detections in `image`. Their `class_names` must include `class_name`.
        class_name: the class to assign to the coin.

    Returns:
        The detections that are not the coin, followed by the coin; and the indices of the former in `detections`.

    Raises:
        NoScaleError: if the image has no disc.
        AmbiguousCoinError: if not exactly one disc differs from the other instances.
    """
    instances = extract_contours(detections)
    circles = extract_contours(_detect_circles(image, detections.class_names))
    discs = _find_discs(instances, circles)
    if not discs:
        raise NoScaleError(f"no {class_name} found")

    # Several discs of a similar size are seeds, so only those of a unique size need the color test.
    log_areas = np.log([disc.area for disc in discs])
    similar_counts = _is_similar_size(log_areas[:, None] - log_areas).sum(axis=1)
    unique_discs = [discs[index] for index in np.flatnonzero(similar_counts == 1)]
    coins = [disc for disc in unique_discs if _is_distinct(image, disc, _exclude_instance(instances, disc))]
    if len(coins) != 1:
        raise AmbiguousCoinError(f"the {class_name} cannot be told from other round objects")

    keep_indices = np.flatnonzero([not _is_same_instance(instance.mask, coins[0]) for instance in instances])
    class_index = detections.class_names.index(class_name)
    coin = Detections.from_masks(coins, [class_index], detections.class_names, detections.height, detections.width)
    return Detections.concatenate([detections[keep_indices], coin]), keep_indices
