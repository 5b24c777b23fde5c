"""The ICC profile of an image: the embedded one, or one that is built from the color space that other tags declare.

Primaries and transfer functions are numbered as in ITU-T H.273, which HEIF's and AVIF's nclx and PNG's cICP use.
"""

import struct
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image

from d2agri.io.image_metadata import get_exif_tags, parse_positive_numbers

# The CIE x and y of the white point, and of the red, green and blue primary.
type Chromaticities = tuple[float, ...]

D65 = (0.3127, 0.3290)
ILLUMINANT_C = (0.310, 0.316)
P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB_CHROMATICITIES = (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
CHROMATICITIES_BY_CODE = {
    **dict.fromkeys([0, 1, 2], SRGB_CHROMATICITIES),  # reserved, BT.709, unspecified
    4: (*ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),  # BT.470 M
    5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),  # BT.601, 625 lines
    **dict.fromkeys([6, 7], (*D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)),  # BT.601, 525 lines
    8: (*ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),  # film
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, *P3_PRIMARIES),  # DCI-P3
    12: (*D65, *P3_PRIMARIES),  # Display P3
    22: (*D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),  # EBU 3213
}

SRGB_TRANSFER = 13
SRGB_TRANSFERS = {0, 2, SRGB_TRANSFER}  # reserved, unspecified, sRGB
BT709_TRANSFERS = {1, 6, 11, 12, 14, 15}
GAMMA_BY_TRANSFER = {4: 2.2, 5: 2.8, 8: 1.0}
PQ_TRANSFER = 16
HLG_TRANSFER = 18
# The signal levels of diffuse white in high dynamic range images, from ITU-R BT.2408. Brighter values are clipped.
PQ_WHITE_SIGNAL = 0.58
HLG_WHITE_SIGNAL = 0.75
# Writers approximate the sRGB curve by this gamma.
SRGB_GAMMA = 2.2

EXIF_SRGB = 1
# Some cameras write this ColorSpace for Adobe RGB. The standard is "uncalibrated" with the interoperability index R03.
EXIF_ADOBE_RGB = 2
ADOBE_RGB_INTEROP_INDEX = "R03"

# The white of ICC's profile connection space as XYZ, and the cone responses with which colors are adapted to it.
D50_XYZ = np.array([0.9642, 1.0, 0.8249])
BRADFORD_MATRIX = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
ICC_HEADER_BYTES = 128


class ColorSpace(NamedTuple):
    """An RGB color space. The defaults are sRGB.

    Attributes:
        chromaticities: of the white point and the primaries.
        transfer: the code of the transfer function.
        gamma: if given, the transfer function is this power instead.
        is_full_range: False if black and white are the levels 16 and 235.
    """

    chromaticities: Chromaticities = SRGB_CHROMATICITIES
    transfer: int = SRGB_TRANSFER
    gamma: float | None = None
    is_full_range: bool = True


SRGB = ColorSpace()
ADOBE_RGB = ColorSpace((*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), gamma=563 / 256)


def get_icc_profile(image: Image.Image) -> bytes | None:
    """Return the profile of the pixels of `image`, or None if no tag declares another color space than sRGB.

    The precedence is that of the PNG specification: cICP, the embedded profile, sRGB, and then gAMA with cHRM. EXIF
    tags come last.

    Raises:
        ValueError: the declared color space is invalid or unsupported.
    """
    embedded_profile = image.info.get("icc_profile")
    if "cicp" in image.info:
        primaries, transfer, _, is_full_range = image.info["cicp"]
        color_space = _decode_code_points(primaries, transfer)._replace(is_full_range=bool(is_full_range))
    elif embedded_profile:
        return bytes(embedded_profile)
    else:
        color_space = _read_color_space(image)
    if color_space == SRGB:
        return None
    return _build_icc_profile(color_space, is_grayscale=image.mode.startswith(("L", "I")))


def _read_color_space(image: Image.Image) -> ColorSpace:
    info = image.info
    if "srgb" in info:
        return SRGB
    if info.get("gamma") or "chromaticity" in info:
        gamma = 1 / info["gamma"] if info.get("gamma") else None
        return _build_color_space(parse_positive_numbers(info.get("chromaticity"), count=8), gamma)
    # Encoders write sRGB into nclx by default, also when the EXIF tags declare another color space.
    if nclx := info.get("nclx_profile"):
        color_space = _decode_code_points(nclx["color_primaries"], nclx["transfer_characteristics"])
        if color_space != SRGB:
            return color_space

    tags = get_exif_tags(image)
    exif_color_space = tags.get(ExifTags.Base.ColorSpace)
    if exif_color_space == EXIF_SRGB:
        return SRGB
    if exif_color_space == EXIF_ADOBE_RGB or _get_interop_index(image) == ADOBE_RGB_INTEROP_INDEX:
        return ADOBE_RGB
    white_point = parse_positive_numbers(tags.get(ExifTags.Base.WhitePoint), count=2) or D65
    primaries = parse_positive_numbers(tags.get(ExifTags.Base.PrimaryChromaticities), count=6)
    gammas = parse_positive_numbers([tags.get(ExifTags.Base.Gamma)], count=1)
    return _build_color_space(white_point + primaries if primaries else None, gammas[0] if gammas else None)


def _get_interop_index(image: Image.Image) -> str | None:
    # Pillow raises these errors if the directory is missing, or if an editor has invalidated its offset.
    with suppress(IndexError, KeyError):
        return image.getexif().get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
    return None


def _decode_code_points(primaries: int, transfer: int) -> ColorSpace:
    if primaries not in CHROMATICITIES_BY_CODE:
        raise ValueError(f"its color primaries (code {primaries}) are not supported; save it again as sRGB")
    return ColorSpace(CHROMATICITIES_BY_CODE[primaries], SRGB_TRANSFER if transfer in SRGB_TRANSFERS else transfer)


def _build_color_space(chromaticities: Chromaticities | None, gamma: float | None) -> ColorSpace:
    """Build a color space from tag values. One that is missing or a rounded form of sRGB's is that of sRGB."""
    color_space = SRGB
    if chromaticities and not np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=0.002):
        color_space = ColorSpace(chromaticities)
    if gamma is None or (color_space == SRGB and abs(gamma - SRGB_GAMMA) < 0.03):
        return color_space
    return color_space._replace(gamma=gamma)


def srgb_to_linear(levels: ArrayLike) -> np.ndarray:
    """Convert sRGB `levels` in [0, 255] to linear intensities in [0, 1], of the same shape."""
    encoded = np.asarray(levels) / 255
    return np.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)


def _decode_pq(signal: ArrayLike) -> np.ndarray:
    power = np.asarray(signal) ** (1 / 78.84375)
    return (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _decode_hlg(signal: ArrayLike) -> np.ndarray:
    signal = np.asarray(signal)
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


def _compute_tone_curve(color_space: ColorSpace) -> np.ndarray:
    """Return the (256,) linear intensities of the 8-bit levels, where diffuse white is 1."""
    levels = np.arange(256)
    signal = levels / 255 if color_space.is_full_range else ((levels - 16) / 219).clip(0, 1)
    transfer = color_space.transfer
    gamma = color_space.gamma or GAMMA_BY_TRANSFER.get(transfer)
    if gamma:
        return signal**gamma
    if transfer == SRGB_TRANSFER:
        return srgb_to_linear(255 * signal)
    if transfer in BT709_TRANSFERS:
        return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))
    if transfer == PQ_TRANSFER:
        return _decode_pq(signal) / _decode_pq(PQ_WHITE_SIGNAL)
    if transfer == HLG_TRANSFER:
        return _decode_hlg(signal) / _decode_hlg(HLG_WHITE_SIGNAL)
    raise ValueError(f"its transfer function (code {transfer}) is not supported; save it again as sRGB")


def _compute_colorants(chromaticities: Chromaticities) -> np.ndarray:
    """Return the (3, 3) XYZ of the red, green and blue primary, one per row, adapted to D50."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.stack([x, y, 1 - x - y])  # (3, 4)
    primaries = xyz[:, 1:]
    if abs(np.linalg.det(primaries)) < 1e-6:
        raise ValueError("its chromaticity tags are corrupt; save it again as sRGB")
    white = xyz[:, 0] / y[0]
    rgb_to_xyz = primaries * np.linalg.solve(primaries, white)
    cone_gains = (BRADFORD_MATRIX @ D50_XYZ) / (BRADFORD_MATRIX @ white)
    adaptation = np.linalg.solve(BRADFORD_MATRIX, cone_gains[:, None] * BRADFORD_MATRIX)
    return (adaptation @ rgb_to_xyz).T


def _encode_xyz(xyz: np.ndarray) -> bytes:
    return (xyz * 2**16).round().astype(">i4").tobytes()


@lru_cache(maxsize=16)
def _build_icc_profile(color_space: ColorSpace, is_grayscale: bool) -> bytes:
    """Encode `color_space` as a matrix and tone curve profile of ICC version 2. Pillow can only create sRGB's."""
    intensities = _compute_tone_curve(color_space).clip(0, 1)
    curve = struct.pack(">4s4xI", b"curv", len(intensities)) + (intensities * 65535).round().astype(">u2").tobytes()
    xyz_type = struct.pack("4s4x", b"XYZ ")
    tags = {b"wtpt": xyz_type + _encode_xyz(D50_XYZ)}
    if is_grayscale:
        tags[b"kTRC"] = curve
    else:
        for channel, colorant in zip((b"r", b"g", b"b"), _compute_colorants(color_space.chromaticities), strict=True):
            tags[channel + b"XYZ"] = xyz_type + _encode_xyz(colorant)
            tags[channel + b"TRC"] = curve

    tag_table = struct.pack(">I", len(tags))
    offset = ICC_HEADER_BYTES + 4 + 12 * len(tags)
    for signature, content in tags.items():
        tag_table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    data_space = b"GRAY" if is_grayscale else b"RGB "
    # Profile size, version, device class, data space, connection space, file signature and illuminant.
    header_fields = (offset, 0x02100000, b"mntr", data_space, b"XYZ ", b"acsp", _encode_xyz(D50_XYZ))
    header = struct.pack(">I4xI4s4s4s12x4s28x12s48x", *header_fields)
    return header + tag_table + b"".join(tags.values())
