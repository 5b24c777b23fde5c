"""Segmentation of objects on a plain background without a model, and inpainting of that background.

Shape legend:
    H, W: image height and width.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage

from d2agri.data.resize import scale_image_size
from d2agri.io.images import resize_image
from d2agri.structures import Mask
from d2agri.structures.mask import extract_components, label_components

# Larger images are downscaled to this long side. The limits in pixels below refer to that resolution.
MAX_WORKING_SIZE = 1024
MIN_AREA_PX = 64
MIN_EDGE_GRADIENT = 0.45  # CIELAB units per pixel
MIN_CONTRAST = 4.0  # CIELAB units
# A shadow changes only the lightness, so the chroma channels have more weight in the contrast.
LAB_CHANNEL_WEIGHTS = (1, 2, 2)
# A hole below this fraction of the mask's area is a specular highlight, and is filled.
MAX_HIGHLIGHT_FRACTION = 0.1
# The median difference of the background from its local mean, in CIELAB units. Tables and paper have less than 1.5,
# creased cloth about 4, and foliage more.
MAX_BACKGROUND_VARIATION = 2.5
MIN_BACKGROUND_FRACTION = 0.1


class TexturedBackgroundError(Exception):
    """The background is not uniform enough for `segment_foreground`."""


def _inpaint_image(image: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Fill gaps of any size by pull-push interpolation on a Gaussian pyramid.

    Args:
        image: (H, W, 3) float32.
        valid_mask: (H, W) bool, True on the pixels to keep.

    Returns:
        (H, W, 3) float32.
    """
    if valid_mask.all() or min(valid_mask.shape) < 2:
        return image
    height, width = valid_mask.shape
    weights = valid_mask.astype(np.float32)
    coarse_weights = cv2.pyrDown(weights)
    coarse_image = cv2.pyrDown(image * weights[..., None]) / coarse_weights.clip(min=1e-6)[..., None]
    coarse_image = _inpaint_image(coarse_image, coarse_weights > 0.05)
    return np.where(valid_mask[..., None], image, cv2.pyrUp(coarse_image, dstsize=(width, height)))


def erase_objects(image: np.ndarray, masks: Sequence[Mask]) -> np.ndarray:
    """Replace objects, and a margin that covers their shadows, with the inpainted background.

    Args:
        image: (H, W, 3) uint8; not modified.
        masks: the non-empty masks of the objects.

    Returns:
        (H, W, 3) uint8.
    """
    erase_mask = np.zeros(image.shape[:2], np.uint8)
    for mask in masks:
        margin_px = 3 + round(0.3 * min(mask.area**0.5, 0.1 * max(erase_mask.shape)))
        contours, _ = cv2.findContours(mask.pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(erase_mask, contours, -1, (1,), 2 * margin_px, offset=(mask.x, mask.y))
        cv2.drawContours(erase_mask, contours, -1, (1,), cv2.FILLED, offset=(mask.x, mask.y))
    return _inpaint_image(image.astype(np.float32), erase_mask == 0).round().astype(np.uint8)


def _find_enclosed_pixels(lab_image: np.ndarray) -> np.ndarray:
    """Return (H, W) bool: the edges and what they enclose. Non-uniform illumination is too smooth to produce edges."""
    smoothed_image = cv2.GaussianBlur(lab_image, (0, 0), 1.5)
    gradient_x = cv2.Sobel(smoothed_image, -1, 1, 0, scale=1 / 8)
    gradient_y = cv2.Sobel(smoothed_image, -1, 0, 1, scale=1 / 8)
    gradient_magnitude = np.linalg.norm(np.dstack([gradient_y, gradient_x]), axis=2)
    edges = gradient_magnitude > max(3.5 * np.median(gradient_magnitude), MIN_EDGE_GRADIENT)
    return ndimage.binary_fill_holes(cv2.dilate(edges.view(np.uint8), np.ones((5, 5))))


def _is_plain_background(background: np.ndarray, is_enclosed: np.ndarray) -> bool:
    """Test the inpainted (H, W, 3) CIELAB `background`, which is visible where the (H, W) `is_enclosed` is False."""
    if is_enclosed.mean() > 1 - MIN_BACKGROUND_FRACTION:
        return False
    band_pass = cv2.GaussianBlur(background, (0, 0), 3) - cv2.blur(background, (83, 83))
    variation = np.linalg.norm(band_pass, axis=2)
    return bool(np.median(variation[~is_enclosed]) <= MAX_BACKGROUND_VARIATION)


def _fill_small_holes(mask: Mask) -> Mask:
    pixels = mask.pixels
    is_hole = ndimage.binary_fill_holes(pixels) & ~pixels
    _, hole_labels = label_components(is_hole)
    is_small = np.bincount(hole_labels.ravel()) < MAX_HIGHLIGHT_FRACTION * mask.area
    return Mask(pixels | (is_hole & is_small[hole_labels]), mask.x, mask.y)


def _threshold_region(contrast: np.ndarray, region: Mask) -> list[Mask]:
    """Return the components of `region` whose (H, W) `contrast` exceeds half of its 80th percentile in the region."""
    region_contrast = contrast[region.window] * region.pixels
    threshold = max(0.5 * np.quantile(region_contrast[region.pixels], 0.8), MIN_CONTRAST)
    foreground = (region_contrast > threshold).view(np.uint8)
    foreground = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((3, 3)), borderValue=(0,))
    components = extract_components(foreground, region.x, region.y, min_area=MIN_AREA_PX)
    return [_fill_small_holes(component) for component in components]


def segment_foreground(image: np.ndarray) -> list[Mask]:
    """Segment the regions that differ from a plain background.

    Args:
        image: (H, W, 3) uint8 BGR.

    Returns:
        One mask per connected component, so objects that touch share a mask.

    Raises:
        TexturedBackgroundError: if the background is not plain, or if too little of it is visible.
    """
    height, width = image.shape[:2]
    working_height, working_width = scale_image_size(height, width, min(MAX_WORKING_SIZE / max(height, width), 1))
    resized_image = resize_image(image, working_height, working_width)
    lab_image = cv2.cvtColor(resized_image.astype(np.float32) / 255, cv2.COLOR_BGR2Lab)

    is_enclosed = _find_enclosed_pixels(lab_image)
    background = _inpaint_image(lab_image, ~is_enclosed)
    if not _is_plain_background(background, is_enclosed):
        raise TexturedBackgroundError

    difference = cv2.GaussianBlur(lab_image - background, (0, 0), 0.8)
    contrast = np.linalg.norm(difference * LAB_CHANNEL_WEIGHTS, axis=2)
    masks = []
    for region in extract_components(is_enclosed, min_area=MIN_AREA_PX):
        masks += _threshold_region(contrast, region)

    working_to_image = np.array([[width / working_width, 0, 0], [0, height / working_height, 0]])
    return [mask.warp_affine(working_to_image, height, width) for mask in masks]
