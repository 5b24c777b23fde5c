"""One color is encoded in several color spaces with published matrices, and must be decoded to the same sRGB."""

import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import IFD, Interop
from PIL.ExifTags import Base as Tag

from d2agri import InputError
from d2agri.io.color_profiles import srgb_to_linear
from d2agri.io.images import read_image, to_image_with_metadata

EXPECTED_RGB = (220, 180, 70)
LINEAR_SRGB = srgb_to_linear(EXPECTED_RGB)
LINEAR_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]) @ LINEAR_SRGB
LINEAR_ADOBE_RGB = np.array([[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]]) @ LINEAR_SRGB
LINEAR_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]) @ LINEAR_SRGB
P3_SIGNAL = 1.055 * LINEAR_P3 ** (1 / 2.4) - 0.055
ADOBE_RGB_SIGNAL = LINEAR_ADOBE_RGB ** (1 / 2.2)
ADOBE_RGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
SRGB_SIGNAL = np.array(EXPECTED_RGB) / 255


def encode_pq(linear):
    power = (linear * 203 / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_hlg(linear):
    scene_light = 12 * 0.265 * linear
    return np.where(scene_light <= 1, np.sqrt(scene_light) / 2, 0.17883277 * np.log(scene_light - 0.28466892) + 0.55991)


def create_image(signal):
    return Image.new("RGB", (16, 16), tuple(round(255 * value) for value in signal))


def create_png_info(chunks):
    png_info = PngImagePlugin.PngInfo()
    for chunk_type, values in chunks.items():
        if not isinstance(values, bytes):
            values = b"".join(struct.pack(">I", round(value * 100_000)) for value in values)
        png_info.add(chunk_type.encode(), values)
    return png_info


def assert_reads_expected_color(path, tolerance=2):
    actual_bgr = read_image(path)[8, 8]
    assert actual_bgr[::-1].tolist() == pytest.approx(EXPECTED_RGB, abs=tolerance)
    with Image.open(path) as image:
        assert np.array_equal(to_image_with_metadata(image).pixels[8, 8], actual_bgr)


PNG_CASES = {
    "linear gamma": (LINEAR_SRGB, {"gAMA": [1]}),
    "gamma 1.8": (LINEAR_SRGB ** (1 / 1.8), {"gAMA": [1 / 1.8]}),
    "gamma and chromaticities": (ADOBE_RGB_SIGNAL, {"gAMA": [1 / 2.2], "cHRM": ADOBE_RGB_CHROMATICITIES}),
    "sRGB overrides gamma": (SRGB_SIGNAL, {"gAMA": [1], "sRGB": b"\0"}),
    "cICP overrides gamma": (P3_SIGNAL, {"gAMA": [1], "cICP": bytes([12, 13, 0, 1])}),
    "narrow range": ((16 + 219 * SRGB_SIGNAL) / 255, {"cICP": bytes([1, 13, 0, 0])}),
    "BT.2020": (1.099 * LINEAR_BT2020**0.45 - 0.099, {"cICP": bytes([9, 14, 0, 1])}),
    "PQ": (encode_pq(LINEAR_BT2020), {"cICP": bytes([9, 16, 0, 1])}),
    "HLG": (encode_hlg(LINEAR_BT2020), {"cICP": bytes([9, 18, 0, 1])}),
}


@pytest.mark.parametrize(("signal", "chunks"), PNG_CASES.values(), ids=PNG_CASES)
def test_read_image_applies_png_color_chunks(tmp_path, signal, chunks):
    create_image(signal).save(tmp_path / "a.png", pnginfo=create_png_info(chunks))

    assert_reads_expected_color(tmp_path / "a.png", tolerance=3)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA"])
@pytest.mark.parametrize(("gamma", "expected_level"), [(1, 123.6), (0.45455, 51)])
def test_read_image_applies_png_gamma_to_every_mode(tmp_path, mode, gamma, expected_level):
    image = Image.new("RGB", (4, 4), (51, 51, 51)).convert(mode)
    image.save(tmp_path / "a.png", pnginfo=create_png_info({"gAMA": [gamma]}))

    assert read_image(tmp_path / "a.png")[0, 0].tolist() == pytest.approx([expected_level] * 3, abs=0.9)


def test_read_image_rejects_unsupported_color_space(tmp_path):
    create_image(SRGB_SIGNAL).save(tmp_path / "a.png", pnginfo=create_png_info({"cICP": bytes([10, 17, 0, 1])}))

    with pytest.raises(InputError, match=r"color primaries .*not supported"):
        read_image(tmp_path / "a.png")


def test_read_image_applies_nclx_of_heic(tmp_path):
    heif_file = pillow_heif.from_pillow(create_image(P3_SIGNAL))
    heif_file.save(tmp_path / "a.heic", quality=-1, chroma=444, color_primaries=12, transfer_characteristics=13)

    assert_reads_expected_color(tmp_path / "a.heic", tolerance=3)


def test_read_image_applies_nclx_of_avif(tmp_path):
    path = tmp_path / "a.avif"
    create_image(P3_SIGNAL).save(path, quality=100, subsampling="4:4:4")
    path.write_bytes(path.read_bytes().replace(b"colrnclx\0\1", b"colrnclx\0\x0c"))

    assert_reads_expected_color(path, tolerance=3)


UNCALIBRATED_ADOBE_RGB_TAGS = {IFD.Exif: {Tag.ColorSpace: 0xFFFF, IFD.Interop: {Interop.InteropIndex: "R03"}}}
CHROMATICITY_TAGS = {
    Tag.WhitePoint: ADOBE_RGB_CHROMATICITIES[:2],
    Tag.PrimaryChromaticities: ADOBE_RGB_CHROMATICITIES[2:],
    IFD.Exif: {Tag.ColorSpace: 0xFFFF, Tag.Gamma: 2.2},
}


@pytest.mark.parametrize(
    ("signal", "tags", "has_srgb_profile"),
    [
        (ADOBE_RGB_SIGNAL, UNCALIBRATED_ADOBE_RGB_TAGS, False),
        (ADOBE_RGB_SIGNAL, {IFD.Exif: {Tag.ColorSpace: 2}}, False),
        (ADOBE_RGB_SIGNAL, CHROMATICITY_TAGS, False),
        (SRGB_SIGNAL, UNCALIBRATED_ADOBE_RGB_TAGS, True),
        (SRGB_SIGNAL, {IFD.Exif: {Tag.ColorSpace: 0xFFFF}}, False),
        (SRGB_SIGNAL, {IFD.Exif: {IFD.Interop: 9999}, Tag.PrimaryChromaticities: (0.5, 0.5)}, False),
    ],
)
@pytest.mark.parametrize("file_name", ["a.jpg", "a.png"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
def test_read_image_applies_exif_color_space_without_icc_profile(tmp_path, file_name, signal, tags, has_srgb_profile):
    exif = Image.Exif()
    exif.update(tags)
    icc_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() if has_srgb_profile else None
    create_image(signal).save(tmp_path / file_name, exif=exif.tobytes(), icc_profile=icc_profile)

    assert_reads_expected_color(tmp_path / file_name, tolerance=3)
