"""Conversion of any bit depth, mode and ICC profile to 8-bit BGR in sRGB, and operations in linear light."""

import io
from functools import lru_cache
from itertools import product

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageCms, ImageOps

from d2agri.io.color_profiles import srgb_to_linear
from d2agri.io.image_metadata import DEFAULT_ORIENTATION, get_orientation
from d2agri.io.transparency import select_background_color

# Cameras store data of these bit depths in 16-bit files without declaring it. The depth can be inferred from the
# maximum value, because a true 16-bit image that stays below 2**12 would be almost black.
PACKED_BIT_DEPTHS = (8, 10, 12)
ICC_COLOR_SPACE_BY_MODE = {"RGB": "RGB ", "CMYK": "CMYK", "L": "GRAY", "LAB": "Lab "}
# An RGB profile is treated as sRGB if converting from it changes no channel by more than this many 8-bit levels.
SRGB_TOLERANCE = 2


def convert_to_bgr(image: Image.Image, icc_profile: bytes | None) -> np.ndarray:
    """Apply the EXIF orientation of `image` and `icc_profile`, and composite it onto a contrasting background.

    Returns:
        (H, W, 3) uint8 BGR pixels in sRGB.

    Raises:
        ValueError: the pixels are floating-point, or the ICC profile is corrupt.
    """
    if get_orientation(image) != DEFAULT_ORIENTATION:
        image = ImageOps.exif_transpose(image)

    if image.mode == "F":
        raise ValueError("floating-point pixels have no defined white level; save it with 8 or 16 bits per channel")
    if image.mode.startswith("I"):
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))

    transform = _build_srgb_transform(icc_profile, image.mode) if icc_profile else None
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if transform:
        image = transform.apply(image.convert(transform.input_mode))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None and alpha.getextrema() != (255, 255):
        foreground = Image.merge("RGBA", (*image.split(), alpha))
        background = Image.new("RGBA", image.size, select_background_color(foreground))
        image = Image.alpha_composite(background, foreground).convert("RGB")
    return cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)


def convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Keep the 8 most significant bits of integer `pixels`, whose bit depth is inferred from their maximum."""
    max_value = pixels.max()
    sufficient_depths = [depth for depth in PACKED_BIT_DEPTHS if max_value < 2**depth]
    bit_depth = min(sufficient_depths, default=16)
    return (pixels.clip(0, 2**16 - 1) >> (bit_depth - 8)).astype(np.uint8)


@lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from `icc_profile` to sRGB for an image of the PIL mode `mode`.

    Returns:
        None if the profile is equivalent to sRGB, or describes another color space than `mode`. Editors leave such a
        profile on an image that they convert to grayscale.
    """
    input_mode = mode.removesuffix("A") if mode in ("CMYK", "L", "LA", "LAB") else "RGB"
    try:
        input_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if input_profile.profile.xcolor_space != ICC_COLOR_SPACE_BY_MODE[input_mode]:
            return None
        transform = ImageCms.buildTransform(input_profile, ImageCms.createProfile("sRGB"), input_mode, "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError("its ICC color profile is corrupt; save it again as sRGB") from error
    if input_mode == "RGB" and _is_identity_transform(transform):
        return None
    return transform


def _is_identity_transform(transform: ImageCms.ImageCmsTransform) -> bool:
    """Test an RGB-to-RGB transform on a 6 x 6 x 6 grid of colors."""
    channel_levels = range(0, 256, 51)
    colors = np.array([list(product(channel_levels, repeat=3))], np.uint8)
    transformed_colors = np.asarray(transform.apply(Image.fromarray(colors)), int)
    return bool(np.abs(transformed_colors - colors).max() <= SRGB_TOLERANCE)


def apply_channel_gains(image: np.ndarray, gains: ArrayLike) -> np.ndarray:
    """Multiply each channel in linear light, as a change of illumination does.

    Args:
        image: (H, W, 3) uint8 in sRGB.
        gains: (3,) factors, in the channel order of `image`.

    Returns:
        (H, W, 3) uint8 in sRGB, saturated at 255.
    """
    levels = np.arange(256)
    intensities = srgb_to_linear(levels)
    scaled_levels = np.interp(np.outer(intensities, gains), intensities, levels)  # (256, 3)
    lookup_table = scaled_levels.round().astype(np.uint8)
    return cv2.LUT(image, lookup_table[None])
