"""A scale is either accurate, or rejected with a reason."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

import d2agri
from d2agri import Detections, Mask
from d2agri.calibration.scale import ReferenceScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.measurement.morphometry import measure_objects
from d2agri.structures.polygons import box_to_corners

IMAGE_SIZE = 600
NUT = SyntheticObject("nut", 300, 80, 160, 90)
NUT_LENGTH_MM = 40  # every valid reference below gives 0.25 mm per pixel


def rasterize_polygon(polygon):
    return Mask.from_polygons([polygon], IMAGE_SIZE, IMAGE_SIZE)


def measure_with_reference(reference_polygon, reference_size_mm, *occluders):
    """Measure a scene of a reference without its polygon, then NUT, then `occluders`, which cover the reference."""
    nut_masks = [rasterize_polygon(nut.polygon) for nut in (NUT, *occluders)]
    reference_mask = rasterize_polygon(reference_polygon).subtract(Mask.union(nut_masks))
    classes = [0] + [1] * len(nut_masks)
    detections = Detections.from_masks([reference_mask, *nut_masks], classes, ("ref", "nut"), IMAGE_SIZE, IMAGE_SIZE)
    return measure_objects(detections, ReferenceScale("ref", reference_size_mm))


def get_nut_length(measured):
    assert measured.scale_error is None
    return measured.objects[1].sizes.length


def make_rectangle(length, width, angle):
    axes = SyntheticObject("ref", 0, 0, length, width, angle).axes
    return box_to_corners(np.array([-length, -width, length, width]) / 2) @ axes + (300, 370)


@pytest.mark.parametrize(("width", "angle"), [(20, 0), (20, 20), (20, 45), (80, 0), (80, 20), (80, 45), (250, 0)])
def test_reference_scale_uses_length_of_rectangle(width, angle):
    measured = measure_with_reference(make_rectangle(400, width, angle), 100)

    assert get_nut_length(measured) == pytest.approx(NUT_LENGTH_MM, rel=0.005)


def test_reference_scale_accepts_ruler_occluded_in_the_middle():
    occluder = SyntheticObject("nut", 300, 370, 120, 70, 90)

    measured = measure_with_reference(make_rectangle(400, 30, 0), 100, occluder)

    assert get_nut_length(measured) == pytest.approx(NUT_LENGTH_MM, rel=0.005)


def test_reference_scale_rejects_ruler_occluded_at_an_end():
    occluder = SyntheticObject("nut", 490, 370, 200, 90, 90)

    measured = measure_with_reference(make_rectangle(400, 30, 0), 100, occluder)

    assert "may be hidden" in measured.scale_error


@pytest.mark.parametrize("overlap_px", range(0, 90, 6))
def test_reference_scale_is_accurate_or_unavailable_for_occluded_coin(overlap_px):
    coin = SyntheticObject("ref", 200, 400, 92, 92)
    occluder = SyntheticObject("nut", 326 - overlap_px, 400, 160, 100)

    measured = measure_with_reference(coin.polygon, 23, occluder)

    if overlap_px > 30 and measured.scale_error:
        assert "not a whole disc" in measured.scale_error
    else:
        assert get_nut_length(measured) == pytest.approx(NUT_LENGTH_MM, rel=0.015)


@pytest.mark.parametrize("width", [20, 36, 45, 54])
def test_reference_scale_rejects_oval_next_to_another_instance(width):
    bean = SyntheticObject("ref", 200, 400, 62, width)
    neighbor = SyntheticObject("nut", 200, 440, 90, 50)

    measured = measure_with_reference(bean.polygon, 23, neighbor)

    assert "not a whole disc" in measured.scale_error


def test_measure_reports_rejected_reference_next_to_valid_one(run_job):
    coin = SyntheticObject("coin", 100, 300, 92, 92)
    mislabeled_bean = SyntheticObject("coin", 300, 300, 62, 36)

    outputs = run_job("job: count", {"a": [NUT, coin, mislabeled_bean]}, "--reference", "coin=23")

    assert outputs.objects[0]["length_mm"].startswith("40.0")
    assert "neither counted" in outputs.photos[0]["problem"]


def test_measure_rejects_coin_that_contradicts_other_images(run_job):
    def make_scene(coin_scale, nut_scale):
        coin = SyntheticObject("coin", 100, 300, 92 * coin_scale, 92 * coin_scale)
        return [coin, replace(NUT, length=NUT.length * nut_scale, width=NUT.width * nut_scale)]

    scenes = {
        "a_other_coin": make_scene(0.7, 1),
        "b": make_scene(1, 1),
        "c": make_scene(1.02, 1),
        "d": make_scene(0.99, 1),
        "e_further_away": make_scene(0.7, 0.7),
    }

    outputs = run_job("job: pecan", scenes, "--reference", "coin=23", "--stream")

    lengths = [row["length_mm"] for row in outputs.objects]
    assert lengths[0] == ""
    assert [round(float(length), -1) for length in lengths[1:]] == [NUT_LENGTH_MM] * 4
    assert "0.71 times as large" in outputs.photos[0]["problem"]
    assert outputs.decisions[0]["decision"] == "recirculate"
    scales = [image_scale["mm_per_px"] for image_scale in outputs.summary["scale_by_photo"].values()]
    assert scales[:2] == [None, pytest.approx(0.25, rel=1e-3)]


def test_measure_applies_fixed_scale_to_cropped_but_not_to_resized_image(run_job):
    scenes = {
        "a": [NUT],
        "b": [NUT],
        "c": [NUT],
        "cropped": draw_scene([replace(NUT, x=150)], 200, 300),
        "resized": draw_scene([SyntheticObject("nut", 150, 40, 80, 45)], 200, 300),
    }

    outputs = run_job("job: count", scenes, "--mm-per-px", 0.25)

    assert [row["length_mm"] for row in outputs.objects] == ["40.0"] * 4 + [""]


@pytest.mark.parametrize(
    ("dpi", "has_camera_exif", "ignore_dpi", "expected_rejection"),
    [
        ((300, 300), False, False, False),
        ((600, 600), False, False, True),
        ((300, 600), False, False, True),
        ((600, 600), False, True, False),
        ((72, 72), False, False, False),
        ((350, 350), True, False, False),
    ],
)
def test_fixed_scale_rejects_only_contradicting_scanner_tag(
    make_threshold_predictor, tmp_path, dpi, has_camera_exif, ignore_dpi, expected_rejection
):
    image, _ = draw_scene([SyntheticObject("grain", 100, 100, 30, 16, 0, (230, 230, 230), "plain")], 256, 256)
    exif = Image.Exif()
    if has_camera_exif:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FNumber] = 2.8
    Image.fromarray(image[:, :, ::-1]).save(tmp_path / "scan.jpg", dpi=dpi, exif=exif)
    inspector = d2agri.Inspector(make_threshold_predictor(), mm_per_px=0.085, ignore_dpi=ignore_dpi)

    result = inspector(tmp_path / "scan.jpg")

    (row,) = result.rows
    assert ("600 dpi" in str(result.problem)) == expected_rejection
    assert (row["length_mm"] is None) == expected_rejection
    assert (row["flags"] == "no_scale") == expected_rejection
