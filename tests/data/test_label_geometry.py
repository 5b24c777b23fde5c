"""Measurements of oriented boxes and bridged polygons, from label files to sizes."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from d2agri.data.dataset import read_dataset
from d2agri.measurement.contours import extract_contours
from d2agri.structures.polygons import box_to_corners, box_to_ellipse
from d2agri.workflows.conversion import convert

IMAGE_SIZE = (200, 100)  # width, height
# A box of 60 x 20 pixels at (100, 50), rotated clockwise by 30 degrees.
CORNERS = cv2.boxPoints(((100, 50), (60, 20), 30)).astype(float)


def format_yolo(*polygons):
    lines = [" ".join(f"{value:.6f}" for value in (np.array(polygon) / IMAGE_SIZE).ravel()) for polygon in polygons]
    return "".join(f"0 {line}\n" for line in lines)


def format_voc(geometry_xml):
    return f"<annotation><object><name>seed</name>{geometry_xml}</object></annotation>"


def format_labelme(shape_type):
    return json.dumps({"shapes": [{"label": "seed", "shape_type": shape_type, "points": CORNERS.tolist()}]})


def format_coco(**fields):
    annotation = {"image_id": 1, "category_id": 1, "bbox": [70, 40, 60, 20], "segmentation": []} | fields
    images = [{"id": 1, "file_name": "a.png"}]
    return json.dumps({"images": images, "categories": [{"id": 1, "name": "seed"}], "annotations": [annotation]})


def measure_dataset(directory):
    (sample,) = read_dataset(directory).samples
    return extract_contours(sample.labels, keep_small_components=True)


@pytest.fixture
def measure_labels(tmp_path):
    """Return a function that writes a label file and its image to `tmp_path / "input"`, and measures the instances."""

    def write_and_measure(file_name, content):
        directory = tmp_path / "input"
        directory.mkdir()
        Image.new("RGB", IMAGE_SIZE).save(directory / "a.png")
        (directory / file_name).write_text(content)
        return measure_dataset(directory)

    return write_and_measure


def assert_is_oriented_box(instance, tolerance=0.05):
    sizes = instance.pixel_sizes
    assert (sizes.length, sizes.width, sizes.angle) == pytest.approx((60, 20, 30), abs=tolerance)
    assert instance.center == pytest.approx((100, 50), abs=tolerance)
    assert instance.flags == {"box_only"}


ORIENTED_BOX_FILES = {
    "yolo": ("a.txt", format_yolo(CORNERS)),
    "yolo closed and reversed": ("a.txt", format_yolo(CORNERS[[3, 2, 1, 0, 3]])),
    "roLabelImg": (
        "a.xml",
        format_voc("<robndbox><cx>100</cx><cy>50</cy><w>60</w><h>20</h><angle>0.5236</angle></robndbox>"),
    ),
    "voc from CVAT": (
        "a.xml",
        format_voc(
            "<bndbox><xmin>70</xmin><ymin>40</ymin><xmax>130</xmax><ymax>60</ymax></bndbox>"
            "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
        ),
    ),
    "coco from CVAT": ("labels.json", format_coco(attributes={"occluded": False, "rotation": 30.0})),
    "labelme": ("a.json", format_labelme("oriented_rectangle")),
    "X-AnyLabeling": ("a.json", format_labelme("rotation")),
}


@pytest.mark.parametrize(("file_name", "content"), ORIENTED_BOX_FILES.values(), ids=ORIENTED_BOX_FILES)
def test_oriented_box_measures_its_sides_and_is_flagged(measure_labels, file_name, content):
    (instance,) = measure_labels(file_name, content)

    assert_is_oriented_box(instance)


def test_yolo_oriented_box_may_have_corners_rounded_to_pixels(measure_labels):
    (instance,) = measure_labels("a.txt", format_yolo(CORNERS.round()))

    assert_is_oriented_box(instance, tolerance=1)


@pytest.mark.parametrize("output_format", ["coco", "labelme", "yolo"])
def test_convert_preserves_oriented_box(measure_labels, tmp_path, output_format):
    measure_labels(*ORIENTED_BOX_FILES["roLabelImg"])

    convert(tmp_path / "input", output_format, tmp_path / "output")

    assert_is_oriented_box(*measure_dataset(tmp_path / "output"))


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.json", format_labelme("polygon")),
        ("a.txt", format_yolo([(70, 50), (100, 30), (130, 50), (100, 70)])),
        ("a.txt", format_yolo(CORNERS.round(), box_to_ellipse((10, 10, 30, 30)))),
    ],
    ids=["declared polygon", "rhombus", "inexact rectangle among outlines"],
)
def test_quadrilateral_outline_is_measured_as_drawn(measure_labels, file_name, content):
    instance = measure_labels(file_name, content)[0]

    assert instance.pixel_sizes.area == pytest.approx(1200, rel=0.03)
    assert not instance.flags


def close_polygon(polygon):
    return np.concatenate([polygon, polygon[:1]])


@pytest.mark.parametrize("hole_direction", [1, -1])
def test_bridges_to_holes_are_not_perimeter(measure_labels, hole_direction):
    outline = close_polygon(box_to_corners((20, 20, 120, 80)))
    first_hole = close_polygon(box_to_corners((40, 30, 60, 50)))[::hole_direction]
    second_hole = close_polygon(box_to_corners((80, 60, 90, 70)))[::hole_direction]
    polygon = np.concatenate([outline, first_hole, outline[:1], second_hole])

    (instance,) = measure_labels("a.txt", format_yolo(polygon))

    assert instance.pixel_sizes.perimeter == pytest.approx(320)
    assert instance.pixel_sizes.area == pytest.approx(6000 - 400 - 100, rel=1e-5)
    assert not instance.flags


def test_bridges_between_components_are_not_perimeter(measure_labels):
    left, center, right = (box_to_corners((x, 20, x + 20, 40)) for x in (20, 60, 100))
    # The path passes one half of the center square on its way out, and the other half on its way back.
    polygon = np.concatenate([close_polygon(left), center[:3], close_polygon(right), center[[2, 3, 0]]])

    (instance,) = measure_labels("labels.json", format_coco(segmentation=[polygon.ravel().tolist()]))

    assert instance.pixel_sizes.perimeter == pytest.approx(3 * 80)
    assert instance.pixel_sizes.area == pytest.approx(3 * 400)
    assert instance.flags == {"in_pieces"}


@pytest.mark.parametrize(("fields", "expected_score"), [({"score": 0}, 0), ({"score": None}, 1), ({}, 1)])
def test_coco_score_defaults_to_one_only_if_missing(measure_labels, fields, expected_score):
    (instance,) = measure_labels("labels.json", format_coco(**fields))

    assert instance.score == expected_score
