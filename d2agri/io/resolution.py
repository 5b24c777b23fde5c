"""The physical resolution that an image file states: a scanner's tags, or a calibration by ImageJ, OME or PNG."""

import re
from typing import Any, NamedTuple
from xml.etree import ElementTree

from PIL import ExifTags, Image

from d2agri.io.image_metadata import (
    TRANSPOSED_ORIENTATIONS,
    ExifTagValues,
    get_exif_tags,
    get_orientation,
    parse_positive_numbers,
)

MM_PER_INCH = 25.4
MM_BY_UNIT = {
    **dict.fromkeys(["nm", "nanometer"], 1e-6),
    **dict.fromkeys(["um", "\N{GREEK SMALL LETTER MU}m", "micron", "micrometer"], 1e-3),
    **dict.fromkeys(["mm", "millimeter"], 1.0),
    **dict.fromkeys(["cm", "centimeter"], 10.0),
    **dict.fromkeys(["in", "inch", "inche"], MM_PER_INCH),
    **dict.fromkeys(["m", "meter"], 1e3),
}
# The values of the EXIF and TIFF tag ResolutionUnit that are lengths.
EXIF_UNIT_INCH = 2
MM_BY_EXIF_UNIT = {EXIF_UNIT_INCH: MM_PER_INCH, 3: 10.0}
# The maximum relative difference between tags that agree. JFIF rounds to whole pixels per unit.
TAG_TOLERANCE = 0.01

# Software writes these resolutions, or lower ones, when the true resolution is unknown.
EXIF_UNKNOWN_DPI = 72
SCREEN_DPI = 96
RETINA_DPI = 144
# Cameras write these resolutions, which outlive their other tags in the JFIF header of an edited copy.
CAMERA_DPI = {180, 314, 350}
# Tags that a camera writes and a scanner does not.
CAMERA_TAGS = {
    ExifTags.Base.ApertureValue,
    ExifTags.Base.ExposureTime,
    ExifTags.Base.FNumber,
    ExifTags.Base.FocalLength,
    ExifTags.Base.FocalLengthIn35mmFilm,
    ExifTags.Base.ISOSpeedRatings,
    ExifTags.Base.LensModel,
    ExifTags.Base.ShutterSpeedValue,
}
CAMERA_XMP_PATTERN = re.compile(r"exif:(ExposureTime|FNumber|FocalLength)|aux:Lens")
# These match the text of the tags Make, Model and Software. Canon and Samsung also make scanners.
CAMERA_NAME_PATTERN = re.compile(
    r"\b(apple|casio|dji|eos|fujifilm|galaxy|google|gopro|huawei|ixus|lightroom|nikon|olympus|om digital|oneplus|oppo"
    r"|panasonic|pentax|powershot|sm-\w+|sony|vivo|xiaomi)\b",
    re.IGNORECASE,
)
SCANNER_NAME_PATTERN = re.compile("scan|epson|perfection|silverfast|twain|plustek|microtek|mustek", re.IGNORECASE)

# The (horizontal, vertical) resolution in pixels per inch.
type Dpi = tuple[float, float]


class RejectedResolution(NamedTuple):
    """Resolution tags that cannot serve as a scale.

    Attributes:
        reason: a clause for the `problem` column.
        candidates: if the true resolution is one of several that contradict each other, these.
    """

    reason: str
    candidates: tuple[Dpi, ...] = ()


def format_dpi(dpi: Dpi) -> str:
    """Return "600" for square pixels, and "600 x 1200" otherwise."""
    return " x ".join(dict.fromkeys(f"{value:.0f}" for value in dpi))


def is_dpi_close(actual: Dpi, expected: Dpi, tolerance: float) -> bool:
    """Return whether the relative difference is at most `tolerance` along both axes."""
    return all(abs(actual[axis] / expected[axis] - 1) <= tolerance for axis in (0, 1))


def read_resolution(image: Image.Image) -> tuple[Dpi | None, RejectedResolution | None]:
    """Read the resolution of the upright image from all of its tags. `image` must not have been drafted or loaded.

    Returns:
        The resolution, or else why its tags are rejected. Both are None if there is no tag but a software default.
    """
    tags = get_exif_tags(image)
    try:
        calibrations = _read_calibrations(image, tags)
    except ValueError as error:
        return None, RejectedResolution(f"its calibration cannot be read: {error}")
    print_resolutions = _read_print_resolutions(image, tags)
    scan_resolutions = {source: dpi for source, dpi in print_resolutions.items() if not _is_default(dpi)}
    if not calibrations and not scan_resolutions:
        return None, None

    if scan_resolutions and _is_from_camera(image, tags, scan_resolutions):
        if not calibrations:
            dpi_text = format_dpi(next(iter(scan_resolutions.values())))
            reason = f"it has no scanner's resolution tag, as {dpi_text} dpi is a camera's print resolution"
            return None, RejectedResolution(f"{reason} (if it is a scan, give --dpi N)")
        scan_resolutions = {}

    # A default beside a scanner's tag shows that an editor wrote the file, and may have resized it.
    dpi_by_source = (calibrations | scan_resolutions) if calibrations else print_resolutions
    if get_orientation(image) in TRANSPOSED_ORIENTATIONS:
        dpi_by_source = {source: (dpi[1], dpi[0]) for source, dpi in dpi_by_source.items()}
    dpi = next(iter(dpi_by_source.values()))
    scale_factor = _get_resize_factor(image, tags)
    if not calibrations and scale_factor != 1:
        dpi_by_source["its size relative to the EXIF size"] = (dpi[0] * scale_factor, dpi[1] * scale_factor)
    if all(is_dpi_close(other_dpi, dpi, TAG_TOLERANCE) for other_dpi in dpi_by_source.values()):
        return dpi, None

    descriptions = ", ".join(f"{format_dpi(dpi)} dpi by {source}" for source, dpi in dpi_by_source.items())
    reason = f"its resolution tags contradict each other: {descriptions} (give the right one as --dpi N)"
    candidates = () if any(map(_is_default, dpi_by_source.values())) else tuple(dpi_by_source.values())
    return None, RejectedResolution(reason, candidates)


def _is_default(dpi: Dpi) -> bool:
    return min(dpi) < SCREEN_DPI + 1 or round(dpi[0]) == round(dpi[1]) == RETINA_DPI


def _parse_pair(horizontal: Any, vertical: Any) -> tuple[float, float] | None:
    numbers = parse_positive_numbers((horizontal, vertical), count=2)
    return (numbers[0], numbers[1]) if numbers else None


def _get_pixels_per_unit(tags: ExifTagValues) -> tuple[float, float] | None:
    horizontal = tags.get(ExifTags.Base.XResolution)
    return _parse_pair(horizontal, tags.get(ExifTags.Base.YResolution, horizontal))


def _read_print_resolutions(image: Image.Image, tags: ExifTagValues) -> dict[str, Dpi]:
    """Return the resolutions in the file's header and in its EXIF tags, by the name of their source."""
    dpi_by_source = {}
    # Pillow derives info["dpi"] from the EXIF tags for a TIFF, and for a JPEG whose JFIF header has no unit.
    is_jpeg = image.format in ("JPEG", "MPO")
    has_header_resolution = image.info.get("jfif_unit") in (1, 2) if is_jpeg else image.format != "TIFF"
    header_dpi = _parse_pair(*image.info.get("dpi", (0, 0)))
    if has_header_resolution and header_dpi:
        dpi_by_source["the file header"] = header_dpi

    pixels_per_unit = _get_pixels_per_unit(tags)
    mm_per_unit = MM_BY_EXIF_UNIT.get(tags.get(ExifTags.Base.ResolutionUnit, EXIF_UNIT_INCH))
    if pixels_per_unit and mm_per_unit:
        exif_dpi = _convert_to_dpi(pixels_per_unit, mm_per_unit, mm_per_unit)
        if round(exif_dpi[0]) != EXIF_UNKNOWN_DPI:
            dpi_by_source["the EXIF tags"] = exif_dpi
    return {source: (round(dpi[0], 2), round(dpi[1], 2)) for source, dpi in dpi_by_source.items() if min(dpi) > 1}


def _convert_to_dpi(pixels_per_unit: tuple[float, float], mm_per_x_unit: float, mm_per_y_unit: float) -> Dpi:
    return pixels_per_unit[0] * MM_PER_INCH / mm_per_x_unit, pixels_per_unit[1] * MM_PER_INCH / mm_per_y_unit


def _is_from_camera(image: Image.Image, tags: ExifTagValues, dpi_by_source: dict[str, Dpi]) -> bool:
    """A camera's resolution tags only set the print size."""
    if any(tag in tags for tag in CAMERA_TAGS) or CAMERA_XMP_PATTERN.search(str(image.info.get("xmp"))):
        return True
    name_tags = (ExifTags.Base.Make, ExifTags.Base.Model, ExifTags.Base.Software)
    device_name = " ".join(str(tags.get(tag, "")) for tag in name_tags)
    if SCANNER_NAME_PATTERN.search(device_name):
        return False
    has_camera_dpi = any(round(dpi[0]) in CAMERA_DPI for dpi in dpi_by_source.values())
    return has_camera_dpi or bool(CAMERA_NAME_PATTERN.search(device_name))


def _get_resize_factor(image: Image.Image, tags: ExifTagValues) -> float:
    """Return the size of `image` divided by the size in its EXIF tags, or 1 if their aspect ratios differ."""
    tagged_size = _parse_pair(tags.get(ExifTags.Base.ExifImageWidth), tags.get(ExifTags.Base.ExifImageHeight))
    if tagged_size is None:
        return 1
    scale_factor = max(image.size) / max(tagged_size)
    return scale_factor if abs(scale_factor * min(tagged_size) - min(image.size)) <= 1 else 1


def _read_calibrations(image: Image.Image, tags: ExifTagValues) -> dict[str, Dpi]:
    """Return the stated sizes of a pixel on the object, as resolutions, by the name of their source.

    Raises:
        ValueError: a calibration is malformed, or has an unknown unit.
    """
    description = str(tags.get(ExifTags.Base.ImageDescription, ""))
    if "scal" in image.info:
        return _read_png_calibration(image.info["scal"])
    if description.startswith("ImageJ="):
        return _read_imagej_calibration(description, tags)
    if "PhysicalSizeX" in description:
        return _read_ome_calibration(description, image.size)
    return {}


def _get_mm_per_unit(unit: str) -> float:
    # ImageJ escapes the micro sign, and Pillow decodes its UTF-8 form as Latin-1.
    name = re.sub(r"\\u00b5|\xc2\xb5|\xce\xbc", "u", unit.strip(), flags=re.IGNORECASE)
    name = name.casefold().removesuffix("s").replace("metre", "meter")
    if name not in MM_BY_UNIT:
        raise ValueError(f"the unit {unit!r} is unknown")
    return MM_BY_UNIT[name]


def _read_imagej_calibration(description: str, tags: ExifTagValues) -> dict[str, Dpi]:
    """ImageJ stores the unit in the description, and the pixels per that unit in the resolution tags."""
    properties = dict(re.findall(r"^(\w+)=(.*)$", description, re.MULTILINE))
    unit = properties.get("unit", "pixel").strip()
    pixels_per_unit = _get_pixels_per_unit(tags)
    if unit in ("", "pixel", "pixels") or pixels_per_unit is None:
        return {}
    mm_per_unit = _get_mm_per_unit(unit)
    tagged_mm_per_unit = MM_BY_EXIF_UNIT.get(tags.get(ExifTags.Base.ResolutionUnit, 0), mm_per_unit)
    if tagged_mm_per_unit != mm_per_unit:
        raise ValueError(f"ImageJ's unit {unit!r} contradicts the tag ResolutionUnit")
    dpi = _convert_to_dpi(pixels_per_unit, mm_per_unit, _get_mm_per_unit(properties.get("yunit", unit)))
    # ImageJ adopts the default tag of a file that it opens as a calibration in inches.
    if mm_per_unit == MM_PER_INCH and round(dpi[0]) in (EXIF_UNKNOWN_DPI, SCREEN_DPI, RETINA_DPI):
        return {}
    return {"ImageJ's calibration": dpi}


def _read_ome_calibration(description: str, image_size: tuple[int, int]) -> dict[str, Dpi]:
    """OME-TIFF stores the size of a pixel in an XML description, by default in micrometers."""
    try:
        pixels_element = ElementTree.fromstring(description).find("{*}Image/{*}Pixels")
    except ElementTree.ParseError as error:
        raise ValueError(f"its OME description is malformed ({error})") from error
    attributes = {} if pixels_element is None else pixels_element.attrib
    pixel_width = attributes.get("PhysicalSizeX")
    pixel_size = _parse_pair(pixel_width, attributes.get("PhysicalSizeY", pixel_width))
    if pixel_size is None:
        raise ValueError("its OME description has no positive PhysicalSizeX")
    declared_width = int(attributes.get("SizeX", image_size[0]))
    if declared_width not in image_size:
        raise ValueError(f"its OME description is that of an image {declared_width} px wide")
    x_unit = attributes.get("PhysicalSizeXUnit", "um")
    y_unit = attributes.get("PhysicalSizeYUnit", x_unit)
    pixels_per_unit = (1 / pixel_size[0], 1 / pixel_size[1])
    return {"the OME description": _convert_to_dpi(pixels_per_unit, _get_mm_per_unit(x_unit), _get_mm_per_unit(y_unit))}


def _read_png_calibration(chunk: bytes) -> dict[str, Dpi]:
    """An sCAL chunk has a byte for the unit, which is 1 for meters, and the width and height of a pixel as text."""
    pixel_width, _, pixel_height = chunk[1:].partition(b"\0")
    pixel_size = _parse_pair(pixel_width, pixel_height)
    if chunk[:1] != b"\1" or pixel_size is None:
        return {}
    pixels_per_meter = (1 / pixel_size[0], 1 / pixel_size[1])
    return {"the sCAL chunk": _convert_to_dpi(pixels_per_meter, MM_BY_UNIT["m"], MM_BY_UNIT["m"])}
