import io

import pytest
from PIL import Image, PngImagePlugin
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from d2agri.calibration.factory import build_scale
from d2agri.io.images import EmbeddedImage, read_image_with_metadata
from d2agri.measurement.morphometry import measure_objects
from d2agri.structures import Detections

OME_TEMPLATE = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image><Pixels {}/></Image></OME>'


def read_tagged_image(image_format, tags=None, exif_ifd_tags=None, **options):
    """Encode a 40 x 20 image with `tags` in its main EXIF directory, and read it."""
    exif = Image.Exif()
    exif.update(tags or {})
    if exif_ifd_tags:
        exif[IFD.Exif] = exif_ifd_tags
    buffer = io.BytesIO()
    Image.new("RGB", (40, 20)).save(buffer, image_format, exif=exif, **options)
    return read_image_with_metadata(EmbeddedImage("test", buffer.getvalue()))


def make_resolution_tags(horizontal, vertical=None, unit=2):
    return {Tag.XResolution: horizontal, Tag.YResolution: vertical or horizontal, Tag.ResolutionUnit: unit}


def make_imagej_tags(unit_name, pixels_per_unit, unit=1):
    description = f"ImageJ=1.54f\nunit={unit_name}\n".encode()
    return make_resolution_tags(pixels_per_unit, unit=unit) | {Tag.ImageDescription: description}


def make_ome_tags(attributes):
    return {Tag.ImageDescription: OME_TEMPLATE.format(attributes).encode()}


@pytest.mark.parametrize(
    ("tags", "expected_mm_per_px"),
    [
        (make_imagej_tags("mm", 12), (1 / 12, 1 / 12)),
        (make_imagej_tags("cm", 3, unit=3), (10 / 3, 10 / 3)),
        (make_imagej_tags("inch", 350, unit=2), (25.4 / 350, 25.4 / 350)),
        (make_imagej_tags("\\u00B5m", 0.5), (0.002, 0.002)),
        (make_imagej_tags("\u00b5m", 0.5), (0.002, 0.002)),
        (make_imagej_tags("microns", 0.5), (0.002, 0.002)),
        (make_imagej_tags("mm\nyunit=cm", 10), (0.1, 1)),
        (make_imagej_tags("mm", 10) | {Tag.Make: "SONY"}, (0.1, 0.1)),
        (make_ome_tags('PhysicalSizeX="50" PhysicalSizeY="25" SizeX="40"'), (0.05, 0.025)),
        (make_ome_tags('PhysicalSizeX="50" PhysicalSizeXUnit="\u00b5m"') | make_resolution_tags(72), (0.05, 0.05)),
        (make_ome_tags('PhysicalSizeX="0.5" PhysicalSizeXUnit="mm"'), (0.5, 0.5)),
    ],
)
def test_read_resolution_converts_stated_calibration_of_tiff(tags, expected_mm_per_px):
    actual_dpi = read_tagged_image("TIFF", tags).dpi

    assert [25.4 / dpi for dpi in actual_dpi] == pytest.approx(expected_mm_per_px)


def test_read_resolution_converts_png_scal_chunk():
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "PNG")
    content = buffer.getvalue()
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"sCAL", b"\x011e-4\x005e-5")
    header_end = content.index(b"IDAT") - 4

    image = read_image_with_metadata(
        EmbeddedImage("test", content[:header_end] + chunk.getvalue() + content[header_end:])
    )

    assert image.dpi == pytest.approx((254, 508))


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "expected_dpi"), [(1, (600, 1200)), (6, (1200, 600))])
def test_read_resolution_reads_non_square_exif_resolution(image_format, orientation, expected_dpi):
    tags = make_resolution_tags(600, 1200) | {Tag.Orientation: orientation}

    assert read_tagged_image(image_format, tags).dpi == expected_dpi


@pytest.mark.parametrize(
    ("tags", "header_dpi", "expected_dpi"),
    [
        (make_resolution_tags(118, unit=3), 300, (300, 300)),
        (make_resolution_tags(72), 300, (300, 300)),
        ({Tag.Make: "Canon", Tag.Model: "CanoScan LiDE 400"}, 300, (300, 300)),
        ({Tag.Make: "EPSON", Tag.Model: "Perfection V600"}, 350, (350, 350)),
        (make_resolution_tags(300, unit=1), 0, None),
        (make_resolution_tags(96), 72, None),
    ],
)
def test_read_resolution_accepts_consistent_scanner_tags(tags, header_dpi, expected_dpi):
    image = read_tagged_image("JPEG", tags, dpi=(header_dpi, header_dpi))

    assert image.dpi == expected_dpi
    assert image.rejected_resolution is None


def measure_image(image, **scale_options):
    """Return the millimetres per pixel of `image`, or the reason why it has none."""
    _, calibration = build_scale(**scale_options).calibrate_image(image)
    detections = Detections.from_arrays([], [], ["seed"], 20, 40)
    _, mm_per_px, reason = vars(measure_objects(detections, calibration.scale, image.dpi)).values()
    return mm_per_px or reason


@pytest.mark.parametrize(
    ("image_format", "tags", "options", "expected_message"),
    [
        ("JPEG", make_resolution_tags(600), {"dpi": (300, 300)}, "300 dpi by the file header, 600 dpi by the EXIF"),
        ("PNG", make_resolution_tags(600), {"dpi": (300, 300)}, "contradict"),
        ("JPEG", make_resolution_tags(600), {"dpi": (72, 72)}, "contradict"),
        (
            "JPEG",
            make_resolution_tags(600),
            {"exif_ifd_tags": {Tag.ExifImageWidth: 80, Tag.ExifImageHeight: 40}},
            "300 dpi by its size",
        ),
        ("JPEG", {}, {"dpi": (350, 350)}, "350 dpi is a camera's"),
        ("JPEG", make_resolution_tags(300) | {Tag.Make: "NIKON CORPORATION"}, {}, "camera's"),
        ("JPEG", make_resolution_tags(300), {"exif_ifd_tags": {Tag.ISOSpeedRatings: 100}}, "camera's"),
        ("JPEG", {}, {"dpi": (300, 300), "xmp": b'<x exif:FNumber="8/1"/>'}, "camera's"),
        ("TIFF", make_resolution_tags(300) | {Tag.ExposureTime: 0.01}, {}, "camera's"),
        ("TIFF", make_imagej_tags("furlong", 12), {}, "'furlong' is unknown"),
        ("TIFF", make_imagej_tags("mm", 300, unit=2), {}, "contradicts"),
        ("TIFF", make_imagej_tags("inch", 72, unit=2), {}, "no scanner's resolution tag"),
        ("TIFF", make_imagej_tags("pixel", 1), {}, "no scanner's resolution tag"),
        ("TIFF", make_ome_tags('PhysicalSizeX="50" SizeX="80"'), {}, "80 px wide"),
    ],
)
def test_dpi_tag_scale_names_cause_of_unusable_tags(image_format, tags, options, expected_message):
    image = read_tagged_image(image_format, tags, **options)

    assert expected_message in measure_image(image, dpi="file")


def test_fixed_scale_must_agree_with_one_of_contradictory_tags():
    image = read_tagged_image("JPEG", make_resolution_tags(600), dpi=(300, 300))

    assert measure_image(image, dpi=600) == pytest.approx(25.4 / 600)
    assert "tagged 300 and 600 dpi, but the scale is 150 dpi" in measure_image(image, dpi=150)
    assert measure_image(image, dpi=150, ignore_dpi=True) == pytest.approx(25.4 / 150)


def test_fixed_scale_is_not_contradicted_by_camera_tag():
    image = read_tagged_image("JPEG", make_resolution_tags(350) | {Tag.Make: "SONY"})

    assert measure_image(image, mm_per_px=0.2) == pytest.approx(0.2)
