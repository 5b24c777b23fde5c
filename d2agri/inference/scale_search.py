"""Search for the input scale at which an image's objects have the size that the model was trained on.

A trial runs the network at one scale. From each initial scale, further trials adjust it by the size of the detected
objects. A scale is the factor from image pixels to input pixels, which are the pixels of the network's input.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from d2agri.data.resize import scale_image_size
from d2agri.inference.postprocess_config import MAX_UPSCALE_FACTOR, SCALE_TOLERANCE, ScaleSearchConfig
from d2agri.inference.tiling import TILE_SIZE, DetectFunction, detect_in_window
from d2agri.io.images import resize_image
from d2agri.structures import Detections
from d2agri.structures.boxes import compute_box_areas, compute_box_centers

MIN_INPUT_SIZE = 40  # in input pixels
TRIAL_WINDOW_SIZE = 640  # in input pixels
THUMBNAIL_SIZE = 640
MAX_ITERATIONS = 3
# Multiples of the default scale, which are tried if that detects nothing.
FALLBACK_SCALE_FACTORS = (3, 1 / 3, 9, 1 / 9)

# One enlarged object can be detected as several. A competing trial must therefore detect this many times as many
# objects, plus this number.
MIN_COUNT_RATIO = 1.5
MIN_ADDITIONAL_OBJECTS = 4
# A larger scale is accepted only if it retains this fraction of the object count.
MIN_RETAINED_FRACTION = 0.8
# The ratio of the square roots of a box's area and its mask's area. That of a disc is 1.13.
MAX_BOX_TO_MASK_RATIO = 1.25

# Clusters of objects that are too small to be detected separately can have the target size. Such detections are few,
# they leave most of the image's detail unexplained, and a larger scale detects many times as many objects.
MAX_CLUSTER_COUNT = 30
MAX_UNEXPLAINED_FRACTION = 0.7
CLUSTER_SCALE_FACTOR = 3
MIN_CLUSTER_COUNT_RATIO = 5


@dataclass(frozen=True, eq=False)
class ScaleTrial:
    """The result of the network at one scale.

    Attributes:
        scale: the factor by which the window was resized.
        window: (4,) x1, y1, x2, y2 of the region that the network ran on, in image pixels.
        detections: the confident detections, in image pixels.
    """

    scale: float
    window: np.ndarray
    detections: Detections

    @property
    def is_empty(self) -> bool:
        return len(self.detections) == 0

    def compute_object_size(self, config: ScaleSearchConfig) -> float:
        """Return the median object size in input pixels. It is weighted by size, to be robust to debris and dust."""
        sizes = compute_box_areas(self.detections.boxes) ** 0.5
        if config.limit_size_by_mask:
            masks = self.detections.get_masks_or_ellipses()
            max_sizes = [MAX_BOX_TO_MASK_RATIO * max(mask.area, 1) ** 0.5 for mask in masks]
            sizes = np.minimum(sizes, max_sizes)
        return float(np.quantile(sizes, 0.5, weights=sizes, method="inverted_cdf")) * self.scale

    def count_objects_in(self, window: np.ndarray) -> int:
        """Return the number of detections whose center lies in `window`."""
        centers = compute_box_centers(self.detections.boxes)
        is_inside = ((centers >= window[:2]) & (centers <= window[2:])).all(axis=1)
        return int(is_inside.sum())


def search_input_scale(
    detect: DetectFunction, image: np.ndarray, default_scale: float, config: ScaleSearchConfig
) -> float:
    """Find the scale at which the objects in an image have `config.target_object_size`.

    Args:
        detect: runs the network, and returns only confident detections.
        image: (H, W, 3) uint8, in BGR order.
        default_scale: the scale for an image with the same field of view as the training images.
        config: the parameters of the search.

    Returns:
        The factor by which to resize the image.
    """
    initial_scale = min(default_scale, config.max_initial_scale)
    best_trial = _adjust_scale(detect, image, initial_scale, config)

    # An image with many more pixels than the training images shows either the same scene at a higher resolution, or a
    # larger scene at their magnification. The first is far more common, so the second must detect many more objects.
    alternative_scale = config.alternative_scale
    if (
        alternative_scale is not None
        and _differ_beyond_tolerance(alternative_scale, best_trial.scale)
        and _differ_beyond_tolerance(alternative_scale, initial_scale)
    ):
        trial = _adjust_scale(detect, image, alternative_scale, config)
        if _is_better_trial(trial, best_trial, config, MIN_COUNT_RATIO):
            best_trial = trial

    if config.check_for_clusters and _may_contain_clusters(image, best_trial):
        trial = _adjust_scale(detect, image, CLUSTER_SCALE_FACTOR * best_trial.scale, config)
        if _is_better_trial(trial, best_trial, config, MIN_CLUSTER_COUNT_RATIO):
            best_trial = trial

    if best_trial.is_empty:
        best_trial = _try_fallback_scales(detect, image, initial_scale, config) or best_trial
    return best_trial.scale


def _run_trial(detect: DetectFunction, image: np.ndarray, scale: float) -> ScaleTrial:
    """Run on the entire image, whose result the final pass can reuse, or on the most detailed window of a large one."""
    height, width = image.shape[:2]
    if height * width * scale**2 <= TILE_SIZE**2:
        window = np.array([0, 0, width, height])
    else:
        image_size = np.array([width, height])
        window_size = TRIAL_WINDOW_SIZE / scale
        max_top_left = (image_size - window_size).clip(min=0)
        top_left = (_find_most_detailed_point(image, window_size) - window_size / 2).clip(0, max_top_left)
        bottom_right = np.minimum(top_left + window_size, image_size)
        window = np.concatenate([top_left, bottom_right]).round().astype(int)
    return ScaleTrial(scale, window, detect_in_window(detect, image, window, scale))


def _adjust_scale(detect: DetectFunction, image: np.ndarray, scale: float, config: ScaleSearchConfig) -> ScaleTrial:
    """Run trials from `scale` until the objects have the target size, and return the last accepted trial.

    It iterates because, of objects that are too small or too large, a model detects only those nearest to its range.
    """
    trial = _run_trial(detect, image, scale)
    for _ in range(MAX_ITERATIONS):
        if trial.is_empty or _has_target_size(trial, config):
            break
        next_scale = trial.scale * config.target_object_size / trial.compute_object_size(config)
        next_scale = float(np.clip(next_scale, _compute_min_scale(image), MAX_UPSCALE_FACTOR))
        if abs(np.log(next_scale / trial.scale)) < np.log(SCALE_TOLERANCE) / 2:
            break
        next_trial = _run_trial(detect, image, next_scale)
        count, next_count = _count_in_common_region(trial, next_trial)
        loses_objects = next_scale > trial.scale and next_count < MIN_RETAINED_FRACTION * count
        if next_trial.is_empty or loses_objects:
            break
        trial = next_trial
    return trial


def _try_fallback_scales(
    detect: DetectFunction, image: np.ndarray, initial_scale: float, config: ScaleSearchConfig
) -> ScaleTrial | None:
    """Return the first acceptable trial that starts from one of `FALLBACK_SCALE_FACTORS`, if there is one."""
    for factor in FALLBACK_SCALE_FACTORS:
        scale = factor * initial_scale
        if not _compute_min_scale(image) <= scale <= MAX_UPSCALE_FACTOR:
            continue
        trial = _adjust_scale(detect, image, scale, config)
        if trial.is_empty:
            continue
        if not config.fallback_requires_target_size or _has_target_size(trial, config):
            return trial
    return None


def _compute_min_scale(image: np.ndarray) -> float:
    return MIN_INPUT_SIZE / max(image.shape[:2])


def _differ_beyond_tolerance(first_scale: float, second_scale: float) -> bool:
    return bool(abs(np.log(first_scale / second_scale)) > np.log(SCALE_TOLERANCE))


def _has_target_size(trial: ScaleTrial, config: ScaleSearchConfig) -> bool:
    size_ratio = trial.compute_object_size(config) / config.target_object_size
    return bool(abs(np.log(size_ratio)) < np.log(config.size_tolerance))


def _count_in_common_region(first_trial: ScaleTrial, second_trial: ScaleTrial) -> tuple[int, int]:
    """Return each trial's object count in the intersection of their windows."""
    return first_trial.count_objects_in(second_trial.window), second_trial.count_objects_in(first_trial.window)


def _is_better_trial(
    trial: ScaleTrial, best_trial: ScaleTrial, config: ScaleSearchConfig, min_count_ratio: float
) -> bool:
    if trial.is_empty or not _has_target_size(trial, config):
        return False
    if best_trial.is_empty:
        return True
    count, best_count = _count_in_common_region(trial, best_trial)
    return count >= min_count_ratio * best_count + MIN_ADDITIONAL_OBJECTS


def _may_contain_clusters(image: np.ndarray, trial: ScaleTrial) -> bool:
    """Return whether a trial at a reduced resolution has few detections, and most detail lies outside of them."""
    if not 0 < len(trial.detections) < MAX_CLUSTER_COUNT or CLUSTER_SCALE_FACTOR * trial.scale > 1:
        return False
    corner_response, thumbnail_scale = _compute_corner_response(image)
    left, top, right, bottom = (trial.window * thumbnail_scale).astype(int)
    total_response = corner_response[top:bottom, left:right].sum()
    padded_boxes = trial.detections.boxes * thumbnail_scale + (-2, -2, 3, 3)
    for x1, y1, x2, y2 in padded_boxes.clip(min=0).astype(int).tolist():
        corner_response[y1:y2, x1:x2] = 0
    unexplained_response = corner_response[top:bottom, left:right].sum()
    return bool(unexplained_response > MAX_UNEXPLAINED_FRACTION * total_response)


def _compute_corner_response(image: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the Shi-Tomasi corner response of a thumbnail, which is 0 on straight edges, and the thumbnail's scale."""
    height, width = image.shape[:2]
    thumbnail_scale = min(THUMBNAIL_SIZE / max(height, width), 1)
    thumbnail = resize_image(image, *scale_image_size(height, width, thumbnail_scale))
    gray_thumbnail = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY)
    return cv2.cornerMinEigenVal(gray_thumbnail, 3), thumbnail_scale


def _find_most_detailed_point(image: np.ndarray, window_size: float) -> np.ndarray:
    """Return (2,) the x and y at which the central half of a window has the highest corner response."""
    corner_response, thumbnail_scale = _compute_corner_response(image)
    kernel_size = max(round(window_size * thumbnail_scale / 2), 1)
    mean_response = cv2.boxFilter(corner_response, -1, (kernel_size, kernel_size), borderType=cv2.BORDER_CONSTANT)
    _, _, _, max_location = cv2.minMaxLoc(mean_response)
    return np.array(max_location) / thumbnail_scale
