"""Geometric and photometric augmentation of a labeled image.

The number and order of the draws from `rng` determine the training batches of a seed, which resumed runs rely on.

Shapes:
    N: number of instances
    H, W: image height and width
"""

from statistics import NormalDist
from typing import Any

import cv2
import numpy as np

from d2agri.structures import Detections, Mask
from d2agri.structures.boxes import compute_bounding_box, compute_box_areas, compute_box_centers
from d2agri.structures.polygons import apply_affine

# Most crops are centered near an instance. Otherwise sparse images would yield mostly background.
INSTANCE_CROP_PROBABILITY = 0.75
# The maximum offset of a crop's center from that instance, as a fraction of the crop size.
MAX_CENTER_JITTER = 0.35
# The crop's center stays away from the image border by the smaller of these fractions, of the crop size and of the
# image size. Both are below 0.5, so a crop can extend beyond the border, and instances there are sampled too.
CROP_MARGIN_FRACTION = 0.4
IMAGE_MARGIN_FRACTION = 0.45
# An instance stays labeled if more than this fraction of its area is inside the crop.
MIN_VISIBLE_FRACTION = 0.15

# The factors for x and y, by the value of INPUT.RANDOM_FLIP.
FLIP_FACTORS = {"none": (1, 1), "horizontal": (-1, 1), "vertical": (1, -1)}

BLUR_SIGMA_RANGE_PX = (0.4, 1.2)
NOISE_STD_RANGE = (2, 10)  # In 8-bit levels.
NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)], np.float32)


def sample_crop_transform(
    labels: Detections,
    resized_size: tuple[int, int],
    crop_size: int,
    augment_cfg: Any,
    rng: np.random.Generator,
    flip_direction: str = "horizontal",
) -> np.ndarray:
    """Sample a random scale, rotation, flip and position for a square crop.

    Args:
        labels: the image's instances, which also give its size.
        resized_size: the (height, width) to which the image is resized before the random scale is applied.
        crop_size: the crop's side length in pixels.
        augment_cfg: the config node `INPUT.AUGMENT`.
        flip_direction: a key of `FLIP_FACTORS`.

    Returns:
        The (2, 3) affine matrix from image pixels to crop pixels.
    """
    image_extent = np.array([labels.width, labels.height])
    resized_height, resized_width = resized_size
    resize_factors = np.array([resized_width, resized_height]) / image_extent

    scale = np.exp(rng.uniform(*np.log(augment_cfg.SCALE)))
    angle = np.radians(rng.uniform(-1, 1) * augment_cfg.ROTATION)
    is_flipped = augment_cfg.MIRROR and rng.random() < 0.5
    flip_factors = FLIP_FACTORS[flip_direction if is_flipped else "none"]
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear_part = rotation * flip_factors * scale * resize_factors

    center = _sample_crop_center(labels, crop_size, scale * resize_factors, rng)
    translation = crop_size / 2 - linear_part @ center
    return np.column_stack([linear_part, translation])


def _sample_crop_center(
    labels: Detections, crop_size: int, scale_factors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return (2,) x, y in image pixels. `scale_factors` is (2,) crop pixels per image pixel, along x and y."""
    image_extent = np.array([labels.width, labels.height])
    center = rng.random(2) * image_extent
    if len(labels) and rng.random() < INSTANCE_CROP_PROBABILITY:
        # Inverse class frequency makes each class of the image equally likely.
        weights = 1 / np.bincount(labels.classes)[labels.classes]
        instance_center = rng.choice(compute_box_centers(labels.boxes), p=weights / weights.sum())
        jitter = rng.uniform(-MAX_CENTER_JITTER, MAX_CENTER_JITTER, 2) * crop_size / scale_factors
        center = instance_center + jitter
    margin = np.minimum(CROP_MARGIN_FRACTION * crop_size / scale_factors, IMAGE_MARGIN_FRACTION * image_extent)
    return center.clip(margin, image_extent - margin)


def warp_labels(labels: Detections, matrix: np.ndarray, crop_size: int) -> Detections:
    """Map `labels` into a square crop.

    Args:
        labels: instances in image pixels. One without a mask is treated as the ellipse inscribed in its box.
        matrix: (2, 3) affine matrix from image pixels to crop pixels.
        crop_size: the crop's side length in pixels.

    Returns:
        The sufficiently visible instances in crop pixels, each with a mask and that mask's bounding box.
    """
    warped_boxes = warp_boxes(labels.boxes, matrix)
    intersects_crop = ((warped_boxes[:, 2:] > 0) & (warped_boxes[:, :2] < crop_size)).all(axis=1)
    candidates = labels[intersects_crop]
    area_scale = abs(np.linalg.det(matrix[:, :2]))

    classes = []
    masks = []
    for class_index, mask in zip(candidates.classes, candidates.get_masks_or_ellipses(), strict=True):
        warped_mask = mask.warp_affine(matrix, crop_size, crop_size)
        if warped_mask.area > MIN_VISIBLE_FRACTION * area_scale * mask.area:
            classes.append(class_index)
            masks.append(warped_mask)
    boxes = [_compute_subpixel_box(mask, crop_size) for mask in masks]
    instances = Detections.from_arrays(boxes, classes, labels.class_names, crop_size, crop_size, masks=masks)
    return instances[compute_box_areas(instances.boxes) > 1]


def _compute_subpixel_box(mask: Mask, crop_size: int) -> np.ndarray:
    """Return the (4,) box of the polygons of `mask`, or of its pixels on sides where the crop truncates it."""
    pixel_box = np.array(mask.box, float)
    if not mask.polygons:
        return pixel_box
    polygon_box = np.array(compute_bounding_box(np.concatenate(mask.polygons)))
    is_consistent = np.abs(polygon_box - pixel_box) < 1
    return np.where(is_consistent, polygon_box.clip(0, crop_size), pixel_box)


def warp_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the (N, 4) bounding boxes of (N, 4) `boxes` under the (2, 3) affine `matrix`, all as x1, y1, x2, y2."""
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]  # (N, 4, 2)
    warped_corners = apply_affine(corners, matrix)
    return np.concatenate([warped_corners.min(axis=1), warped_corners.max(axis=1)], axis=1)


def apply_photometric_distortion(image: np.ndarray, augment_cfg: Any, rng: np.random.Generator) -> np.ndarray:
    """Apply random color jitter, blur and noise.

    Args:
        image: (H, W, 3) uint8. It is not modified.
        augment_cfg: the config node `INPUT.AUGMENT`.

    Returns:
        (H, W, 3) uint8.
    """
    image = cv2.transform(image, _sample_color_matrix(augment_cfg, rng))
    if rng.random() < augment_cfg.BLUR:
        sigma = rng.uniform(*BLUR_SIGMA_RANGE_PX)
        image = cv2.GaussianBlur(image, (0, 0), sigma)
    if rng.random() < augment_cfg.NOISE:
        image = _add_gaussian_noise(image, rng)
    return image


def _sample_color_matrix(augment_cfg: Any, rng: np.random.Generator) -> np.ndarray:
    """Return one (3, 4) affine color matrix that changes brightness, contrast, saturation and hue."""
    brightness_draw, contrast_draw, saturation_draw, hue_draw = rng.uniform(-1, 1, 4)
    is_grayscale = rng.random() < augment_cfg.GREY
    brightness_offset = brightness_draw * augment_cfg.BRIGHTNESS
    contrast_factor = 1 + contrast_draw * augment_cfg.CONTRAST
    saturation_factor = 0 if is_grayscale else 1 + saturation_draw * augment_cfg.SATURATION
    hue_angle = np.radians(hue_draw * augment_cfg.HUE)

    # A hue shift is a rotation about the gray axis, (1, 1, 1) / sqrt(3).
    hue_rotation, _ = cv2.Rodrigues(np.full(3, hue_angle / 3**0.5))
    gray_projection = np.full((3, 3), 1 / 3)
    linear_part = contrast_factor * (gray_projection + saturation_factor * (hue_rotation - gray_projection))
    return np.column_stack([linear_part, np.full(3, brightness_offset)])


def _add_gaussian_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    # Looking up random bytes in a table of normal quantiles is five times as fast as sampling the normal distribution.
    quantile_indices = rng.integers(256, size=image.shape, dtype=np.uint8)
    std = np.float32(rng.uniform(*NOISE_STD_RANGE))
    noise = cv2.LUT(quantile_indices, NORMAL_QUANTILES * std)
    return cv2.add(image, noise, dtype=cv2.CV_8U)
