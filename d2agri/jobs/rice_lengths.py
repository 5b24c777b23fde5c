"""Estimation of the length of a whole rice grain.

The longest grains are assumed to be whole. Their number and the shape of their ends test that assumption.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from d2agri.measurement.contours import MeasuredInstance

MIN_GRAIN_COUNT = 3
# An image with at least this many grains gets an estimate of its own.
MIN_GRAINS_PER_IMAGE = 8
# Whole grains have an asymmetry of about 0.01, and a cleanly broken half has 0.08.
MAX_WHOLE_ASYMMETRY = 0.03
# Length over width. Halves of long grains stay below this, as do whole round grains.
MIN_SLENDER_ASPECT_RATIO = 2.0
MAX_ASPECT_RATIO = 8.0
# Merged grains and foreign seeds are at most this fraction of a lot. The limit is lower among grains that are not
# slender, because those may be halves.
MAX_OVERLONG_FRACTION = 0.03
MAX_OVERLONG_FRACTION_NOT_SLENDER = 0.008
# Widths within this ratio are equal. Images whose median widths differ by more have different magnifications.
MAX_WIDTH_RATIO = 1.25


class WholeLengthError(Exception):
    """The grains do not determine the length of a whole grain. The message is part of the verdict."""


class GrainSizes(NamedTuple):
    """(N,) arrays. Lengths and widths are in one unit."""

    lengths: np.ndarray
    widths: np.ndarray
    asymmetries: np.ndarray

    def select_grains(self, indices: Sequence[int]) -> GrainSizes:
        return GrainSizes(self.lengths[indices], self.widths[indices], self.asymmetries[indices])


def compute_asymmetry(instance: MeasuredInstance) -> float | None:
    """Return the distance of the centroid from the midpoint of the major axis, as a fraction of the extent along it."""
    sizes = instance.pixel_sizes
    if sizes is None:
        return None
    angle = np.radians(sizes.angle)
    projections = (instance.contour_set.points - (sizes.x, sizes.y)) @ (np.cos(angle), np.sin(angle))
    return float(abs(projections.max() + projections.min()) / 2 / np.ptp(projections))


def _estimate_whole_length(grains: GrainSizes, broken_fraction: float) -> float:
    """Return the mean of the lengths that reach 0.9 times the 90th percentile, without outliers."""
    lengths = grains.lengths
    if len(lengths) < MIN_GRAIN_COUNT:
        raise WholeLengthError("there are too few grains to tell a whole one's length")
    median_width = np.median(grains.widths)
    is_long = lengths >= 0.9 * np.quantile(lengths, 0.9)
    typical_length = np.median(lengths[is_long])
    is_overlong = lengths * broken_fraction > typical_length

    # Two merged grains or a foreign seed are also wider. Overlong grains of normal width may be the only whole ones.
    suspect_count = np.count_nonzero(is_overlong & (grains.widths < MAX_WIDTH_RATIO * median_width))
    if typical_length < MIN_SLENDER_ASPECT_RATIO * median_width:
        max_suspect_count = MAX_OVERLONG_FRACTION_NOT_SLENDER * len(lengths)
    else:
        max_suspect_count = max(MAX_OVERLONG_FRACTION * len(lengths), 1)
    if suspect_count > max_suspect_count:
        raise WholeLengthError(
            f"{suspect_count} grains are much longer than the rest, and too few to be taken as whole"
        )
    if np.median(grains.asymmetries[is_long]) > MAX_WHOLE_ASYMMETRY:
        raise WholeLengthError("even the longest grains have a blunt end, so too few are whole")
    return float(lengths[is_long & ~is_overlong].mean())


def _estimate_per_image(
    grains: GrainSizes, indices_by_image: Sequence[list[int]], reference_widths: np.ndarray, broken_fraction: float
) -> np.ndarray:
    """Use each image's own estimate, unless grains of that length would be broken by the lot's estimate.

    Args:
        reference_widths: (N,) the median width in each grain's image. Breaking does not change a grain's width, so
            this measures the magnification.
    """
    normalized_grains = GrainSizes(
        grains.lengths / reference_widths, grains.widths / reference_widths, grains.asymmetries
    )
    image_ratios = np.zeros(len(indices_by_image))
    for image_index, indices in enumerate(indices_by_image):
        if len(indices) >= MIN_GRAINS_PER_IMAGE:
            with suppress(WholeLengthError):
                image_grains = normalized_grains.select_grains(indices)
                image_ratios[image_index] = _estimate_whole_length(image_grains, broken_fraction)

    slender_ratios = image_ratios[image_ratios >= MIN_SLENDER_ASPECT_RATIO]
    if len(slender_ratios):
        lot_ratio = np.median(slender_ratios)
    else:
        lot_ratio = _estimate_whole_length(normalized_grains, broken_fraction)

    whole_lengths = np.empty(len(reference_widths))
    for indices, image_ratio in zip(indices_by_image, image_ratios, strict=True):
        ratio = image_ratio if image_ratio >= broken_fraction * lot_ratio else lot_ratio
        whole_lengths[indices] = reference_widths[indices] * ratio
    return whole_lengths


def estimate_whole_lengths(
    grains: GrainSizes,
    image_names: Sequence[str],
    is_metric: bool,
    configured_length: float | None,
    broken_fraction: float,
) -> np.ndarray:
    """Estimate, for each grain, the length of a whole grain in its image.

    Args:
        image_names: the image of each grain.
        is_metric: whether the sizes are in millimeters, and not in pixels.
        configured_length: the setting `whole_length`, which is checked and then used for all grains.
        broken_fraction: a grain is broken if it is shorter than this fraction of a whole one.

    Returns:
        (N,) lengths, in the unit of `grains`.

    Raises:
        WholeLengthError: if the grains do not determine it, or contradict `configured_length`.
    """
    indices_by_name = defaultdict(list)
    for index, name in enumerate(image_names):
        indices_by_name[name].append(index)
    indices_by_image = list(indices_by_name.values())

    reference_widths = np.empty(len(image_names))
    reliable_widths = []
    for indices in indices_by_image:
        median_width = np.median(grains.widths[indices])
        reference_widths[indices] = median_width
        if len(indices) >= MIN_GRAINS_PER_IMAGE:
            reliable_widths.append(median_width)
    has_one_magnification = not reliable_widths or max(reliable_widths) <= MAX_WIDTH_RATIO * min(reliable_widths)

    if configured_length:
        min_length = broken_fraction * np.median(grains.lengths)
        max_length = MAX_ASPECT_RATIO * np.median(grains.widths)
        if not min_length < configured_length < max_length:
            raise WholeLengthError(f"whole_length is {configured_length:g}, which does not fit grains of this size")
        if not is_metric and not has_one_magnification:
            raise WholeLengthError("whole_length is in pixels, but the photos differ in magnification")
        return np.full(len(image_names), configured_length)

    if is_metric and has_one_magnification:
        reference_widths[:] = np.median(grains.widths)
    return _estimate_per_image(grains, indices_by_image, reference_widths, broken_fraction)
