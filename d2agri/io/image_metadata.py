"""The orientation and focal length in an image's tags, and access to its other tags."""

import io
import math
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from PIL import ExifTags, Image

DEFAULT_ORIENTATION = 1
# The EXIF orientations that swap width and height.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

PNG_SIGNATURE_BYTES = 8
PNG_INFO_KEY_BY_CHUNK_TYPE = {b"cICP": "cicp", b"sCAL": "scal"}
# An AVIF file's `colr` box, which is among the item properties at its start.
AVIF_NCLX_PATTERN = re.compile(rb"colrnclx\0(?P<primaries>.)\0(?P<transfer>.)", re.DOTALL)
AVIF_HEADER_BYTES = 2**16

FULL_FRAME_DIAGONAL_MM = 43.27
SENSOR_ASPECT_RATIOS = (4 / 3, 3 / 2)
ASPECT_RATIO_TOLERANCE = 0.01

# By tag number. A damaged file may have a value of any type.
type ExifTagValues = Mapping[int, Any]


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation tag as stored. Valid values are 1 to 8."""
    return image.getexif().get(ExifTags.Base.Orientation, DEFAULT_ORIENTATION)


def get_exif_tags(image: Image.Image) -> ExifTagValues:
    """Return the tags of the Exif and the main directory together, as writers put many of them into either."""
    exif = image.getexif()
    tags = {}
    # Pillow raises these errors when it decodes a damaged tag, which does not affect the pixels.
    for tag in exif:
        with suppress(IndexError, KeyError):
            tags[tag] = exif[tag]
    with suppress(IndexError, KeyError):
        tags.update(exif.get_ifd(ExifTags.IFD.Exif))
    return tags


def parse_positive_numbers(values: Any, count: int) -> tuple[float, ...] | None:
    """Convert tag `values` to floats. Return None unless they are `count` positive and finite numbers."""
    try:
        numbers = tuple(float(value) for value in values)
    except (TypeError, ValueError):  # fmt: skip
        return None
    is_valid = len(numbers) == count and all(0 < number < math.inf for number in numbers)
    return numbers if is_valid else None


def load_container_tags(image: Image.Image) -> None:
    """Add the tags that Pillow skips to `image.info`, unless the pixels are loaded and so the file is closed.

    These are "cicp" and "scal", the bytes of PNG's chunks, and AVIF's "nclx_profile", in the form of pillow-heif.
    """
    file = getattr(image, "fp", None)
    if file is None or image.format not in ("PNG", "AVIF"):
        return
    position = file.tell()
    file.seek(0)
    tags = _read_png_chunks(file) if image.format == "PNG" else _read_avif_nclx(file)
    file.seek(position)
    for key, value in tags.items():
        image.info[key] = value


def _read_png_chunks(file: IO[bytes]) -> dict[str, Any]:
    tags: dict[str, Any] = {}
    file.seek(PNG_SIGNATURE_BYTES)
    while True:
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type in (b"IDAT", b"IEND"):
            return tags
        if chunk_type in PNG_INFO_KEY_BY_CHUNK_TYPE:
            tags[PNG_INFO_KEY_BY_CHUNK_TYPE[chunk_type]] = file.read(length)
        else:
            file.seek(length, io.SEEK_CUR)
        file.seek(4, io.SEEK_CUR)  # the checksum


def _read_avif_nclx(file: IO[bytes]) -> dict[str, Any]:
    match = AVIF_NCLX_PATTERN.search(file.read(AVIF_HEADER_BYTES))
    if not match:
        return {}
    profile = {"color_primaries": ord(match["primaries"]), "transfer_characteristics": ord(match["transfer"])}
    return {"nclx_profile": profile}


def compute_focal_length_px(image: Image.Image) -> float | None:
    """Convert the 35 mm equivalent focal length in the EXIF tags to pixels.

    Returns:
        None if the tag is missing, or if the aspect ratio is not that of a sensor, which indicates a cropped image.
    """
    focal_length_mm = get_exif_tags(image).get(ExifTags.Base.FocalLengthIn35mmFilm)
    if not isinstance(focal_length_mm, int):
        return None
    aspect_ratio = max(image.size) / min(image.size)
    if not any(abs(aspect_ratio - sensor_ratio) < ASPECT_RATIO_TOLERANCE for sensor_ratio in SENSOR_ASPECT_RATIOS):
        return None
    return focal_length_mm * math.hypot(*image.size) / FULL_FRAME_DIAGONAL_MM
