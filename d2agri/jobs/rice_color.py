"""Chalkiness and yellowness of rice grains, invariant to exposure.

The method assumes front-lit grains on a darker background, and flags the grains for which that does not hold.

"Brightness" is L* + 16. Like a* and b*, it is proportional to the cube root of the exposure, so ratios between the
three do not depend on the exposure.
"""

from typing import NamedTuple

import cv2
import numpy as np

from d2agri.measurement.color import bgr_to_lab
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.results.image_result import ImageContent
from d2agri.structures import Mask

BRIGHTNESS_OFFSET = 16
# The usable range of brightness.
MIN_BRIGHTNESS = 28.0
MAX_BRIGHTNESS = 115.0
# Yellowness is b* at this brightness, which is L* 75.
STANDARD_BRIGHTNESS = 91.0
# This fraction of a grain's half width, plus one pixel, is shaded and mixed with the background.
BORDER_FRACTION = 0.1
# Chalk is this many times as bright as the translucent part of a grain, plus the grains' typical unevenness.
MIN_CHALK_CONTRAST = 1.08
# A grain is bimodal if two brightness levels explain this fraction of its variance. Smooth shading stays below 0.75.
MIN_BIMODAL_VARIANCE_FRACTION = 0.8
# The width of the narrowest chalky patch, as a fraction of the grain's. Specular highlights and the bright edge of a
# translucent grain are narrower.
MIN_PATCH_FRACTION = 0.3
# A fully chalky grain is this many times as bright as the more translucent of its nearest neighbors.
MIN_NEIGHBOR_CONTRAST = 1.16
NEIGHBOR_COUNT = 12
# At the standard brightness. Rice is never this green or blue, and a background this yellow suggests yellow light.
MIN_GRAIN_A = -8
MIN_GRAIN_B = -6
MAX_BACKGROUND_B = 15
# The background is sampled on a grid with about this many points along the image's longer side.
BACKGROUND_GRID_SIZE = 200


class GrainColor(NamedTuple):
    """A value is None where one of `quality_flags` makes it unreliable."""

    chalky_fraction: float | None
    yellowness: float | None
    quality_flags: frozenset[QualityFlag]


class _GrainStatistics(NamedTuple):
    brightness: np.ndarray  # (h, w) over its box, and 0 outside its mask
    half_width: float
    base_level: float  # the median brightness of its darker mode, or of the whole grain if it is unimodal
    unevenness: float  # of the same pixels: the upper quartile over the median, minus 1
    mean_color: np.ndarray  # (3,) brightness, a*, b*


def _select_darker_mode(sorted_brightness: np.ndarray) -> np.ndarray:
    """Return the lower of Otsu's two classes if the values are bimodal, and otherwise all values."""
    count = len(sorted_brightness)
    if count < 2:
        return sorted_brightness
    centered_sums = np.cumsum(sorted_brightness - sorted_brightness.mean())[:-1]
    lower_counts = np.arange(1, count)
    between_class_variances = centered_sums**2 / (lower_counts * (count - lower_counts))
    if between_class_variances.max() > MIN_BIMODAL_VARIANCE_FRACTION * sorted_brightness.var():
        return sorted_brightness[: between_class_variances.argmax() + 1]
    return sorted_brightness


def _compute_grain_statistics(pixels: np.ndarray, mask: Mask) -> _GrainStatistics:
    is_inside = mask.pixels
    border_distances = cv2.distanceTransform(np.pad(is_inside.view(np.uint8), 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    half_width = float(border_distances.max())
    lab = bgr_to_lab(pixels[mask.window].reshape(-1, 3)).reshape(*is_inside.shape, 3)
    colors = lab + np.array([BRIGHTNESS_OFFSET, 0, 0], np.float32)
    interior_colors = colors[border_distances >= min(1 + BORDER_FRACTION * half_width, half_width)]
    darker_mode = _select_darker_mode(np.sort(interior_colors[:, 0]))
    median = float(darker_mode[len(darker_mode) // 2])
    upper_quartile = float(darker_mode[3 * len(darker_mode) // 4])
    return _GrainStatistics(
        brightness=colors[:, :, 0] * is_inside,
        half_width=half_width,
        base_level=median,
        unevenness=upper_quartile / median - 1,
        mean_color=interior_colors.mean(0),
    )


def _compute_chalky_fraction(grain: _GrainStatistics, threshold: float) -> float:
    kernel_size = 2 * round(MIN_PATCH_FRACTION * grain.half_width) + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_size, kernel_size))
    is_bright = (grain.brightness > threshold).view(np.uint8)
    is_chalky = cv2.morphologyEx(is_bright, cv2.MORPH_OPEN, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    return cv2.countNonZero(is_chalky) / np.count_nonzero(grain.brightness)


def _estimate_background(image: ImageContent) -> tuple[np.ndarray, bool]:
    """Return the background's (3,) median brightness, a* and b*, and whether the image is grayscale."""
    stride = max(max(image.pixels.shape) // BACKGROUND_GRID_SIZE, 1)
    grid_pixels = image.pixels[::stride, ::stride]
    is_background = np.ones(grid_pixels.shape[:2], bool)
    for instance in image.counted_instances:
        x1, y1, x2, y2 = np.ceil(np.array(instance.mask.box) / stride).astype(int)
        is_background[y1:y2, x1:x2] = False
    lab = np.median(bgr_to_lab(grid_pixels[is_background]), axis=0) if is_background.any() else np.zeros(3)
    is_grayscale = not np.ptp(grid_pixels, axis=2).any()
    return lab + np.array([BRIGHTNESS_OFFSET, 0, 0]), is_grayscale


def _estimate_translucent_levels(base_levels: np.ndarray, centers: np.ndarray, contrast: float) -> np.ndarray:
    """Return the (N,) brightness that each grain has, or would have, where it is translucent.

    That is the grain's base level. A fully chalky or a stained grain takes the level of its neighbors, whose
    illumination is similar.
    """
    points = centers.astype(np.float32)
    _, neighbor_indices = cv2.batchDistance(points, points, cv2.CV_32F, K=min(NEIGHBOR_COUNT, len(points)))
    neighbor_levels = np.quantile(base_levels[neighbor_indices], 1 / 3, axis=1)
    is_fully_chalky = base_levels > max(contrast, MIN_NEIGHBOR_CONTRAST) * neighbor_levels
    return np.where(is_fully_chalky, neighbor_levels, np.maximum(base_levels, neighbor_levels))


def _has_color_cast(mean_colors: np.ndarray, background: np.ndarray, yellow_threshold: float) -> bool:
    _, median_a, median_b = np.median(mean_colors, axis=0) * STANDARD_BRIGHTNESS / np.median(mean_colors[:, 0])
    if median_a < MIN_GRAIN_A or median_b < MIN_GRAIN_B:
        return True
    background_brightness, _, background_b = background
    if median_b <= yellow_threshold or background_brightness <= MIN_BRIGHTNESS:
        return False
    return bool(background_b * STANDARD_BRIGHTNESS / background_brightness > MAX_BACKGROUND_B)


def grade_colors(image: ImageContent, chalky_lightness: float | None, yellow_threshold: float) -> dict[int, GrainColor]:
    """Measure the chalkiness and yellowness of the counted instances that have a contour.

    Args:
        chalky_lightness: a fixed L* threshold for chalk, calibrated by the user for constant lighting. By default,
            each grain's threshold is relative to its translucent part.
        yellow_threshold: the yellowness above which a grain is yellow.

    Returns:
        The colors, by index into `image.counted_instances`.
    """
    instances = {
        index: instance
        for index, instance in enumerate(image.counted_instances)
        if instance.pixel_sizes and QualityFlag.BOX_ONLY not in instance.flags
    }
    if not instances:
        return {}
    grains = [_compute_grain_statistics(image.pixels, instance.mask) for instance in instances.values()]
    contrast = MIN_CHALK_CONTRAST + float(np.median([grain.unevenness for grain in grains]))
    base_levels = np.array([grain.base_level for grain in grains])
    centers = np.array([instance.center for instance in instances.values()])
    levels = _estimate_translucent_levels(base_levels, centers, contrast)

    background, is_grayscale = _estimate_background(image)
    has_light_background = background[0] > np.median(levels)
    has_color_cast = _has_color_cast(np.array([grain.mean_color for grain in grains]), background, yellow_threshold)

    colors = {}
    for index, grain, level in zip(instances, grains, levels, strict=True):
        if chalky_lightness is None:
            chalk_threshold = contrast * level
            chalk_conditions = {
                QualityFlag.OVEREXPOSED: chalk_threshold > MAX_BRIGHTNESS,
                QualityFlag.TOO_DARK: level < MIN_BRIGHTNESS,
                QualityFlag.LIGHT_GROUND: has_light_background,
            }
        else:
            chalk_threshold = chalky_lightness + BRIGHTNESS_OFFSET
            chalk_conditions = {}
        yellowness_conditions = {
            QualityFlag.OVEREXPOSED: level > MAX_BRIGHTNESS - 2,
            QualityFlag.TOO_DARK: level < MIN_BRIGHTNESS,
            QualityFlag.COLOUR_CAST: has_color_cast,
            QualityFlag.NO_COLOUR: is_grayscale,
        }
        chalk_flags = frozenset(flag for flag, applies in chalk_conditions.items() if applies)
        yellowness_flags = frozenset(flag for flag, applies in yellowness_conditions.items() if applies)
        brightness, _, b = grain.mean_color
        colors[index] = GrainColor(
            chalky_fraction=None if chalk_flags else _compute_chalky_fraction(grain, chalk_threshold),
            yellowness=None if yellowness_flags else float(b * STANDARD_BRIGHTNESS / brightness),
            quality_flags=chalk_flags | yellowness_flags,
        )
    return colors
