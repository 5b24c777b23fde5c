"""Contour refinement on the full-resolution image."""

from dataclasses import replace

import numpy as np
import pytest

from d2agri import Detections, Mask
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.inference.contour_refinement import refine_contours
from d2agri.io.images import write_image
from d2agri.measurement.contours import extract_contours
from d2agri.measurement.geometry import measure_contour
from d2agri.structures.polygons import box_to_corners
from tests.synthetic.measurement_targets import TARGET_KINDS, generate_target_scene


def rasterize_polygons(polygons, image):
    """Return detections whose masks have pixels but no polygons, as a network's do."""
    height, width = image.shape[:2]
    polygon_masks = [Mask.from_polygons([polygon], height, width) for polygon in polygons]
    masks = [Mask(mask.pixels, mask.x, mask.y) for mask in polygon_masks]
    return Detections.from_arrays([mask.box for mask in masks], [0] * len(masks), ["a"], height, width, masks=masks)


def scale_polygon(polygon, factor):
    center = polygon.mean(axis=0)
    return center + factor * (polygon - center)


def measure_lengths(detections):
    return np.array([instance.pixel_sizes.length for instance in extract_contours(detections)])


@pytest.mark.parametrize("scale_error", [0.95, 1.05])
@pytest.mark.parametrize(("length", "tolerance"), [(70, 0.015), (180, 0.007), (520, 0.003)])
@pytest.mark.parametrize("kind", TARGET_KINDS)
def test_refine_contours_corrects_a_scale_error_of_five_percent(kind, length, tolerance, scale_error):
    image, gt_polygons = generate_target_scene(kind, length, 7, grid_size=3 if length < 500 else 2)
    detections = rasterize_polygons([scale_polygon(polygon, scale_error) for polygon in gt_polygons], image)
    expected = np.array([measure_contour(polygon).length for polygon in gt_polygons])

    actual = measure_lengths(refine_contours(image, detections))

    assert np.median(np.abs(actual / expected - 1)) < tolerance


def test_refine_contours_keeps_a_contour_without_a_nearby_edge():
    image, labels = draw_scene([SyntheticObject("a", 60, 60, 70, 40, 30)], 120, 120)
    detections = rasterize_polygons(labels.masks[0].polygons, image)
    blank_image, _ = draw_scene([], 120, 120)

    actual = measure_lengths(refine_contours(blank_image, detections))

    assert actual == pytest.approx(measure_lengths(detections), abs=0.1)


def test_refine_contours_preserves_truncation_and_holes():
    image, labels = draw_scene([SyntheticObject("a", 10, 40, 70, 40), SyntheticObject("a", 90, 90, 50, 50)], 130, 130)
    hole = Mask.from_polygons([box_to_corners((85, 85, 95, 95))], 130, 130)
    detections = replace(labels, masks=[labels.masks[0], labels.masks[1].subtract(hole)])

    actual = refine_contours(image, detections)

    assert actual.is_truncated().tolist() == [True, False]
    assert actual.masks[1].find_holes().area == 100


def test_refine_contours_keeps_random_masks_within_image_bounds():
    rng = np.random.default_rng(0)
    for _ in range(200):
        height, width = rng.integers(1, 40, 2)
        mask = Mask(rng.random((height, width)) < rng.random())
        detections = Detections.from_arrays([mask.box], [0], ["a"], height, width, masks=[mask])
        image = rng.integers(0, 255, (height, width, 3), np.uint8)

        (refined_mask,) = refine_contours(image, detections).masks

        x1, y1, x2, y2 = refined_mask.box
        assert 0 <= x1 <= x2 <= width
        assert 0 <= y1 <= y2 <= height


def test_measure_reproduces_the_sizes_of_converted_predictions(run_cli, read_output, tmp_path):
    def read_sizes(output_directory):
        rows = read_output(output_directory / "objects.csv")
        return np.array([[row["length_px"], row["width_px"], row["area_px2"]] for row in rows], float)

    image, _ = generate_target_scene("lumpy", 70, 0)
    write_image(tmp_path / "images/a.png", image)
    assert run_cli("predict", "grains", tmp_path / "images", "--out", tmp_path / "predicted").returncode == 0
    run_cli("convert", tmp_path / "predicted/predictions.json", "--to", "labelme", "--out", tmp_path / "labels")
    assert run_cli("measure", tmp_path / "labels", "--out", tmp_path / "measured").returncode == 0

    expected = read_sizes(tmp_path / "predicted")
    assert len(expected) == 9
    assert read_sizes(tmp_path / "measured") == pytest.approx(expected, rel=0.0001)
