import cv2
import numpy as np
import pytest

from d2agri import Detections, Mask
from d2agri.calibration.scale import PIXEL_SCALE, ReferenceScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.measurement.color import extract_lab_pixels
from d2agri.measurement.geometry import fit_contour, measure_contour
from d2agri.measurement.morphometry import measure_objects


def rasterize_shape(kind, length, width, angle, subpixel_offset=(0.3, 0.1)):
    """Return the pixels whose centers lie inside the shape. Its center is at (7.5, 9.5) + length + subpixel_offset."""
    y, x = np.mgrid[-length : length + 1, -length : length + 1]
    offset_x, offset_y = subpixel_offset
    aligned_points = (x - offset_x + 1j * (y - offset_y)) * np.exp(-1j * np.radians(angle))
    u = np.abs(aligned_points.real)
    v = np.abs(aligned_points.imag)
    pixels_by_kind = {
        "ellipse": np.hypot(u / length, v / width) <= 0.5,
        "capsule": np.hypot((u - (length - width) / 2).clip(min=0), v) <= width / 2,
        "rectangle": (u <= length / 2) & (v <= width / 2),
    }
    return Mask(pixels_by_kind[kind], 7, 9)


def measure_mask(mask):
    return measure_contour(fit_contour(mask))


@pytest.mark.parametrize(
    ("kind", "length", "width"),
    [
        ("ellipse", 30, 30),
        ("ellipse", 44, 18),
        ("ellipse", 90, 50),
        ("ellipse", 300, 170),
        ("capsule", 70, 22),
        ("capsule", 150, 70),
        ("rectangle", 80, 40),
    ],
)
def test_measure_contour_feret_diameters_are_unbiased_and_within_half_a_pixel(kind, length, width):
    rng = np.random.default_rng(0)
    # Pixels do not determine the sub-pixel position of an axis-aligned straight edge, so those angles are avoided.
    first_angle = 0 if kind == "ellipse" else 2
    expected_length = np.hypot(length, width) if kind == "rectangle" else length

    errors = []
    for angle in range(first_angle, 180, 5):
        actual = measure_mask(rasterize_shape(kind, length, width, angle, rng.random(2)))
        errors.append((actual.length - expected_length, actual.width - width))

    assert np.abs(errors).max() < 0.5
    assert np.abs(np.mean(errors, axis=0)).max() < 0.1


def test_measure_contour_returns_area_perimeter_axes_and_centroid_of_ellipse():
    expected = {
        "area": np.pi * 50 * 30,
        "perimeter": 255.27,
        "major_axis": 100,
        "minor_axis": 60,
        "angle": 30,
        "x": 107.8,
        "y": 109.6,
    }

    actual = measure_mask(rasterize_shape("ellipse", 100, 60, 30))

    assert {name: getattr(actual, name) for name in expected} == pytest.approx(expected, rel=0.004)


@pytest.mark.parametrize("seed", range(20))
def test_fit_contour_follows_boundary_of_random_mask(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 60, 2)
    noise = cv2.GaussianBlur(rng.normal(size=shape), (0, 0), rng.uniform(0.3, 6))
    component = Mask(noise >= np.median(noise)).get_largest_component()

    contour = fit_contour(component)

    assert [*contour.min(axis=0), *contour.max(axis=0)] == pytest.approx(component.box, abs=1)
    sizes = measure_contour(contour)
    assert 0 < sizes.width <= sizes.length + 1e-6


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (1, 5)])
def test_fit_contour_preserves_area_of_tiny_mask(shape):
    assert measure_mask(Mask(np.ones(shape))).area == pytest.approx(np.prod(shape))


def test_measure_objects_handles_spurious_component_truncation_and_empty_mask():
    masks = [
        Mask.union([rasterize_shape("ellipse", 60, 30, 0), Mask(np.ones((5, 5)), 110, 60)]),
        Mask(np.ones((9, 9)), 0, 50),
        Mask(np.zeros((3, 3))),
    ]
    detections = Detections.from_masks(masks, [0, 0, 0], ["a"], 200, 200)

    complete_instance, truncated_instance, empty_instance = measure_objects(detections, PIXEL_SCALE).objects

    assert complete_instance.sizes.length == pytest.approx(60, abs=0.3)
    assert not complete_instance.is_truncated
    assert truncated_instance.is_truncated
    assert empty_instance.sizes is None


def test_extract_lab_pixels_returns_cielab_of_srgb_red():
    image, labels = draw_scene([SyntheticObject("a", 30, 30, 40, 20, 0, (0, 0, 255), "plain")], 60, 60)

    actual = extract_lab_pixels(image, labels.masks[0]).mean(axis=0)

    assert actual == pytest.approx([53.24, 80.09, 67.20], abs=0.3)


def measure_nut_with_coins(coin_specs):
    """Measure an 80 x 40 px nut, with a 23 mm coin for each (x, diameter) in `coin_specs`."""
    nut = SyntheticObject("nut", 100, 150, 80, 40)
    coins = [SyntheticObject("coin", x, 50, diameter, diameter) for x, diameter in coin_specs]
    _, labels = draw_scene([nut, *coins], 200, 200)
    return measure_objects(labels, ReferenceScale("coin", 23))


def test_measure_objects_gives_millimetres_with_consistent_references():
    measured = measure_nut_with_coins([(50, 46), (150, 46)])

    sizes = measured.objects[0].sizes
    assert (sizes.length, sizes.width) == pytest.approx((40, 20), rel=1e-3)


@pytest.mark.parametrize(
    ("coin_specs", "expected_message"),
    [([], "no coin found"), ([(50, 46), (150, 60)], "disagree"), ([(10, 46)], "cut by the edge")],
)
def test_measure_objects_gives_reason_and_no_sizes_without_valid_reference(coin_specs, expected_message):
    measured = measure_nut_with_coins(coin_specs)

    assert expected_message in measured.scale_error
    assert measured.objects[0].sizes is None
    assert measured.objects[0].flags == {"no_scale"}
