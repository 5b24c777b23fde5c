"""Detection of images whose scale the other images of the lot contradict. Sizes are compared as logarithms."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, permutations
from typing import NamedTuple, Self

import numpy as np

from d2agri.calibration.scale import DpiTagScale, FixedScale, Scale
from d2agri.errors import InputError
from d2agri.io.images import ImageSource, open_image
from d2agri.results import ImageResult

# It takes this many images that agree to overrule another.
MIN_INLIER_COUNT = 2
# The magnification of a handheld camera varies by this much.
MAGNIFICATION_TOLERANCE = 0.15
# A reference's size is an outlier beyond this many median absolute deviations.
MAX_DEVIATIONS = 4
ASPECT_RATIO_TOLERANCE = 0.005

type LogWidths = Mapping[str, float]  # the logarithm of the median width in pixels, by class
type ImageSize = Sequence[int]  # the short and the long side in pixels


class ScaleObservation(NamedTuple):
    """What the checks need of one image that has a scale. All fields are JSON values."""

    name: str
    size: ImageSize
    mm_per_px: float
    has_dpi_tag: bool
    log_widths: LogWidths

    @classmethod
    def from_result(cls, result: ImageResult) -> Self:
        assert result.mm_per_px is not None
        widths_by_class = defaultdict(list)
        for instance in result.instances:
            if instance.pixel_size and instance.pixel_size.width and not instance.is_truncated:
                widths_by_class[instance.class_name].append(instance.pixel_size.width)
        log_widths = {name: float(np.log(np.median(widths))) for name, widths in widths_by_class.items()}
        size = sorted((result.width, result.height))
        return cls(result.name, size, float(result.mm_per_px), bool(result.dpi), log_widths)

    @property
    def group_key(self) -> str:
        """Equal for the images of one size and pixel size."""
        return f"{self.size[0]}x{self.size[1]} {self.mm_per_px:.3g}"


def is_resolution_dependent(scale: Scale) -> bool:
    """Return whether `scale` gives wrong sizes for a resized image, without detecting that itself."""
    return isinstance(scale, FixedScale | DpiTagScale)


def read_image_size(source: ImageSource) -> ImageSize | None:
    """Return the short and the long side from the header of an image, or None if it is unreadable."""
    try:
        with open_image(source) as image:
            return tuple(sorted(image.size))
    except InputError:
        return None


def may_be_resized(size: ImageSize, other_size: ImageSize) -> bool:
    """Return whether two sizes have the same aspect ratio, and differ by more than the tolerance."""
    log_ratio = math.log(size[0] / other_size[0])
    long_side_log_ratio = math.log(size[1] / other_size[1])
    return abs(log_ratio - long_side_log_ratio) <= ASPECT_RATIO_TOLERANCE and abs(log_ratio) >= MAGNIFICATION_TOLERANCE


def _estimate_log_magnification(observation: ScaleObservation, others: Sequence[ScaleObservation]) -> float:
    """Compare an image's objects with those of the same classes in other images. 0 if they share no class."""
    log_ratios = [
        log_width - other.log_widths[name]
        for other in others
        for name, log_width in observation.log_widths.items()
        if name in other.log_widths
    ]
    return float(np.median(log_ratios)) if log_ratios else 0.0


def find_reference_outliers(observations: Sequence[ScaleObservation], reference_name: str) -> dict[int, str]:
    """Find the images whose reference has an unusual size, although their other objects do not.

    Returns:
        By index in `observations`, the reason for the image's `IssueCode.NO_SCALE`.
    """
    log_reference_sizes = -np.log([observation.mm_per_px for observation in observations])
    deviations = log_reference_sizes - np.median(log_reference_sizes)
    is_inlier = np.abs(deviations) <= max(MAGNIFICATION_TOLERANCE, MAX_DEVIATIONS * np.median(np.abs(deviations)))
    if is_inlier.all() or is_inlier.sum() < MIN_INLIER_COUNT:
        return {}

    inliers = [observations[index] for index in np.flatnonzero(is_inlier)]
    reasons = {}
    for index in np.flatnonzero(~is_inlier).tolist():
        log_magnification = _estimate_log_magnification(observations[index], inliers)
        if abs(log_magnification - deviations[index]) > max(abs(log_magnification), MAGNIFICATION_TOLERANCE):
            reasons[index] = (
                f"the {reference_name} is {np.exp(deviations[index]):.2f} times as large as in other photos, "
                "but the objects are not"
            )
    return reasons


def detect_resizing(observation: ScaleObservation, group: Sequence[ScaleObservation]) -> str | None:
    """Test whether an image shows the field of view of others at another resolution, but has their pixel size.

    Args:
        group: images with one `group_key`.

    Returns:
        The reason for the image's `IssueCode.NO_SCALE`, or None.
    """
    other = group[0]
    if f"{observation.mm_per_px:.3g}" != f"{other.mm_per_px:.3g}" or not may_be_resized(observation.size, other.size):
        return None
    log_ratio = math.log(observation.size[0] / other.size[0])
    # A few objects may differ in size from the others, so the nearer of "resized" and "cropped" is chosen. Scans
    # need a closer match, because paper formats have one aspect ratio.
    tolerance = MAGNIFICATION_TOLERANCE / 2 if observation.has_dpi_tag else abs(log_ratio) / 2
    if abs(_estimate_log_magnification(observation, group) - log_ratio) >= tolerance:
        return None
    return (
        f"it and its objects are {math.exp(log_ratio):.2f} times as large as {other.name}, "
        "so one of the two was resized"
    )


def _find_resized_images(results: Sequence[ImageResult]) -> dict[str, str]:
    """Of two groups that contradict each other, the smaller is blamed, or both if they are equally large."""
    if len({(result.width, result.height) for result in results}) < 2:
        return {}
    groups = defaultdict(list)
    for observation in map(ScaleObservation.from_result, results):
        groups[observation.group_key].append(observation)

    reasons = {}
    for group, other_group in permutations(groups.values(), 2):
        if len(group) > len(other_group):
            continue
        for observation in group:
            reason = detect_resizing(observation, other_group)
            if reason is not None:
                reasons[observation.name] = reason
    return reasons


def find_scale_outliers(results: Iterable[ImageResult], scale: Scale) -> dict[str, str]:
    """Find the still images whose scale the others contradict.

    Args:
        results: the results of one lot.
        scale: the lot's calibration, which determines the check.

    Returns:
        By image name, the reason for the image's `IssueCode.NO_SCALE`.
    """
    scaled_results = [result for result in results if result.is_image and result.mm_per_px]
    if scaled_results and scale.reference:
        reasons = find_reference_outliers(list(map(ScaleObservation.from_result, scaled_results)), scale.reference)
        return {scaled_results[index].name: reason for index, reason in reasons.items()}
    if is_resolution_dependent(scale):
        return _find_resized_images(scaled_results)
    return {}


def may_have_scale_outliers(scale: Scale, sources: Iterable[ImageSource], results: Iterable[ImageResult] = ()) -> bool:
    """Predict from the files' headers whether `find_scale_outliers` can reject an image of a lot.

    Args:
        scale: the lot's calibration.
        sources: the lot's still images.
        results: those that the lot has from an earlier run.
    """
    if scale.reference:
        return any(sources)
    if not is_resolution_dependent(scale):
        return False
    sizes = set(filter(None, map(read_image_size, sources)))
    sizes |= {tuple(sorted((result.width, result.height))) for result in results if result.is_image}
    return any(may_be_resized(size, other_size) for size, other_size in combinations(sizes, 2))
