"""Automatic labels for images of separated objects, which are sorted into one directory per class.

Shape legend:
    N: number of foreground components in all images of one class.
"""

from pathlib import Path

import cv2
import numpy as np

from d2agri.data.records import Dataset, DatasetWarnings, LabeledImage
from d2agri.data.synthetic.foreground_extraction import TexturedBackgroundError, segment_foreground
from d2agri.errors import InputError
from d2agri.io.file_listing import is_image_file, list_files
from d2agri.io.images import read_image
from d2agri.structures import Detections, Mask

# A component is an outlier if a feature deviates from the class's median by more than this many standard deviations,
# and by more than that feature's tolerance.
OUTLIER_STD_COUNT = 3
SOLIDITY_TOLERANCE = 0.04
LOG_ASPECT_RATIO_TOLERANCE = 0.25
LOG_AREA_TOLERANCE = 0.9
# The standard deviation is estimated from the 1/3 quantile of the absolute deviations, since up to half of the
# components may be clusters. For a standard normal distribution, that quantile is 0.43.
DEVIATION_QUANTILE = 1 / 3
NORMAL_DEVIATION_QUANTILE = 0.43
# A convex outlier whose log area exceeds the median by this much is a foreign object, such as a coin.
MIN_FOREIGN_LOG_AREA = 0.25

EXCLUDED_WARNING = "Regions were excluded that touch each other or the image border, or have an atypical shape"
FOREIGN_OBJECT_WARNING = "Large objects that are atypical of their class were treated as background"
NO_FOREGROUND_WARNING = "No foreground was found"


def _compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, quantile: float = 0.5) -> float:
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))


def _compute_outlier_scores(deviations: np.ndarray, weights: np.ndarray, tolerance: float) -> np.ndarray:
    """Normalize (N,) `deviations` from the median, so that outliers score above 1."""
    absolute_deviations = np.abs(deviations)
    deviation_quantile = _compute_weighted_quantile(absolute_deviations, weights, DEVIATION_QUANTILE)
    return absolute_deviations / max(OUTLIER_STD_COUNT * deviation_quantile / NORMAL_DEVIATION_QUANTILE, tolerance)


def _compute_aspect_ratio(mask: Mask) -> float:
    _, side_lengths, _ = cv2.minAreaRect(cv2.findNonZero(mask.pixels.view(np.uint8)))
    return (max(side_lengths) + 1) / (min(side_lengths) + 1)  # the rectangle passes through pixel centers


def _classify_components(masks: list[Mask], image_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Classify the components of one class by their shape and size.

    Args:
        masks: N components.
        image_indices: (N,) the image that each belongs to.

    Returns:
        Two (N,) bool arrays: which components are one instance of the class, and which are one foreign object.
    """
    solidities = np.array([mask.compute_solidity() for mask in masks])
    log_aspect_ratios = np.log([_compute_aspect_ratio(mask) for mask in masks])
    log_areas = np.log([mask.area for mask in masks])

    # Weighting by diameter keeps numerous specks from determining the medians.
    weights = np.exp(log_areas / 2)
    solidity_deviations = solidities - _compute_weighted_quantile(solidities, weights)
    aspect_ratio_deviations = log_aspect_ratios - _compute_weighted_quantile(log_aspect_ratios, weights)
    shape_scores = np.maximum(
        _compute_outlier_scores(solidity_deviations, weights, SOLIDITY_TOLERANCE),
        _compute_outlier_scores(aspect_ratio_deviations, weights, LOG_ASPECT_RATIO_TOLERANCE),
    )

    # The typical area comes from the components of typical shape. It is per image, as the camera's distance varies.
    weights *= np.exp(-4 * shape_scores**2) + 1e-9
    area_deviations = np.empty(len(masks))
    for image_index in np.unique(image_indices):
        in_image = image_indices == image_index
        image_weights = weights[in_image] / np.exp(log_areas[in_image] / 4)
        area_deviations[in_image] = log_areas[in_image] - _compute_weighted_quantile(log_areas[in_image], image_weights)
    area_scores = _compute_outlier_scores(area_deviations, weights, LOG_AREA_TOLERANCE)

    is_instance = np.maximum(shape_scores, area_scores) <= 1
    is_foreign = ~is_instance & (solidity_deviations >= 0) & (area_deviations > MIN_FOREIGN_LOG_AREA)
    return is_instance, is_foreign


def _segment_image(path: Path, class_index: int, class_names: tuple[str, ...]) -> Detections:
    image = read_image(path)
    try:
        masks = segment_foreground(image)
    except TexturedBackgroundError:
        raise InputError(
            f"{path}: its background is not plain, so its objects cannot be segmented. Photograph them separated from "
            "each other on paper or smooth cloth, or label them with polygons."
        ) from None
    height, width = image.shape[:2]
    return Detections.from_masks(masks, [class_index] * len(masks), class_names, height, width)


def _label_class_images(
    paths: list[Path], root: Path, class_index: int, class_names: tuple[str, ...], warnings: DatasetWarnings
) -> list[LabeledImage]:
    """Label the images of one class, which are named relative to `root`, and add to `warnings`."""
    components_per_image = [_segment_image(path, class_index, class_names) for path in paths]
    masks = [mask for components in components_per_image for mask in components.get_masks_or_ellipses()]
    image_indices = np.arange(len(paths)).repeat([len(components) for components in components_per_image])
    is_truncated = np.concatenate([components.is_truncated() for components in components_per_image])

    is_instance = np.zeros(len(masks), bool)
    is_foreign = np.zeros(len(masks), bool)
    untruncated_indices = np.flatnonzero(~is_truncated)
    if len(untruncated_indices):
        is_instance[untruncated_indices], is_foreign[untruncated_indices] = _classify_components(
            [masks[index] for index in untruncated_indices], image_indices[untruncated_indices]
        )
    is_crowd = ~(is_instance | is_foreign)

    samples = []
    for image_index, (path, components) in enumerate(zip(paths, components_per_image, strict=True)):
        name = path.relative_to(root).as_posix()
        in_image = image_indices == image_index
        crowds = components[is_crowd[in_image]]
        samples.append(LabeledImage(name, path, components[is_instance[in_image]], crowds))
        warnings.add(EXCLUDED_WARNING, name, count=len(crowds))
        warnings.add(FOREIGN_OBJECT_WARNING, name, count=int(np.count_nonzero(is_foreign[in_image])))
        if not len(components):
            warnings.add(NO_FOREGROUND_WARNING, name)
    return samples


def _infer_class_name(path: Path, root: Path) -> str:
    subdirectories = path.relative_to(root).parts[:-1]
    class_name = subdirectories[0] if subdirectories else root.resolve().name
    return class_name.strip()


def label_class_directories(root: Path) -> Dataset:
    """Segment all images below a directory, and assign each its top-level subdirectory as the class.

    Args:
        root: contains one subdirectory per class. Images directly in it belong to a class with its own name.

    Returns:
        The dataset. A component that may contain objects of the class, but is not exactly one whole instance, is a
        crowd region. A foreign object is background.

    Raises:
        InputError: if the background of an image is not plain.
    """
    paths = [path for path in list_files(root) if is_image_file(path)]
    class_name_by_path = {path: _infer_class_name(path, root) for path in paths}
    class_names = tuple(sorted(set(class_name_by_path.values())))
    warnings = DatasetWarnings()
    samples = []
    for class_index, class_name in enumerate(class_names):
        class_paths = [path for path in paths if class_name_by_path[path] == class_name]
        samples += _label_class_images(class_paths, root, class_index, class_names, warnings)
    return Dataset(samples, class_names, warnings, paths)
