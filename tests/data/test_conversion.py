from itertools import permutations

import numpy as np
import pytest

from d2agri import InputError, Mask
from d2agri.data.dataset import read_dataset
from d2agri.data.formats.coco import to_coco
from d2agri.data.records import LabeledImage
from d2agri.io.images import write_image
from d2agri.structures import Detections
from d2agri.structures.polygons import box_to_ellipse
from d2agri.utils.filesystem import to_json
from d2agri.workflows.conversion import convert

# Names that YAML, spreadsheets or a wrong encoding would alter.
CLASS_NAMES = ("0.10", "no", "碎米", "half ripe", "=1+1", "a: b")
FORMAT_ORDERS = list(permutations(["coco", "labelme", "yolo"]))


def generate_polygons(rng, box):
    """Return one ellipse that fills `box` or, with probability 0.3, two disjoint ones."""
    if rng.random() >= 0.3:
        return [box_to_ellipse(box)]
    x1, y1, x2, y2 = box
    center_x = (x1 + x2) / 2
    return [box_to_ellipse([x1, y1, center_x - 2, y2]), box_to_ellipse([center_x + 2, y1, x2, y2])]


def generate_labels(rng, annotation_type, height, width):
    """Return up to 4 instances. `annotation_type` is "boxes", "polygons" or "bitmasks"."""
    boxes = []
    masks = []
    for _ in range(rng.integers(0, 5)):
        top_left = rng.uniform(0, (width - 45, height - 45))
        box = np.concatenate([top_left, top_left + rng.uniform(18, 44, 2)])
        mask = Mask.from_polygons(generate_polygons(rng, box), height, width)
        if annotation_type == "boxes":
            mask = None
        elif annotation_type == "bitmasks":
            mask = Mask(mask.pixels, mask.x, mask.y)
            box = mask.box
        boxes.append(box)
        masks.append(mask)
    classes = rng.integers(len(CLASS_NAMES), size=len(boxes))
    return Detections.from_arrays(boxes, classes, CLASS_NAMES, height, width, masks=masks)


def write_coco_dataset(directory, seed, annotation_type):
    """Write four images and labels.json to `directory`, and return the samples."""
    rng = np.random.default_rng(seed)
    samples = []
    for index, split in enumerate(["train", "train", "val", "test"]):
        height, width = rng.integers(60, 140, 2).tolist()
        labels = generate_labels(rng, annotation_type, height, width)
        path = directory / f"盘 {index}.v2.png"
        write_image(path, np.full((height, width, 3), index, np.uint8))
        samples.append(LabeledImage(path.name, path, labels, labels[:0], split))
    (directory / "labels.json").write_text(to_json(to_coco(samples, CLASS_NAMES)), encoding="utf-8")
    return samples


def assert_labels_close(actual, expected, box_tolerance_px, min_mask_iou):
    assert actual.names == expected.names
    assert actual.boxes == pytest.approx(expected.boxes, abs=box_tolerance_px)
    assert [mask is None for mask in actual.masks] == [mask is None for mask in expected.masks]
    intersection_areas = (actual.full_masks() & expected.full_masks()).sum(axis=(1, 2))
    union_areas = (actual.full_masks() | expected.full_masks()).sum(axis=(1, 2))
    assert (intersection_areas >= min_mask_iou * union_areas).all()


@pytest.mark.parametrize(
    ("annotation_type", "box_tolerance_px", "min_mask_iou"),
    [("boxes", 0.02, 0.98), ("polygons", 0.02, 0.98), ("bitmasks", 0.7, 0.93)],
)
@pytest.mark.parametrize(("seed", "output_formats"), list(enumerate(FORMAT_ORDERS)))
def test_convert_preserves_labels_through_every_order_of_formats(
    tmp_path, seed, output_formats, annotation_type, box_tolerance_px, min_mask_iou
):
    input_directory = tmp_path / "input"
    expected_samples = write_coco_dataset(input_directory, seed, annotation_type)

    for output_format in output_formats:
        output_directory = tmp_path / output_format
        convert(input_directory, output_format, output_directory)

        actual_samples = sorted(read_dataset(output_directory).samples, key=lambda sample: sample.image_source.name)
        for actual, expected in zip(actual_samples, expected_samples, strict=True):
            assert actual.image_source.name == expected.name
            assert actual.split == expected.split
            assert_labels_close(actual.labels, expected.labels, box_tolerance_px, min_mask_iou)
        input_directory = output_directory


@pytest.fixture
def ring_labels(tmp_path):
    """The labels of one mask with a hole, written as a COCO dataset to `tmp_path / "input"`."""
    mask = Mask(np.pad(np.zeros((5, 5)), 4, constant_values=1), 3, 2)
    labels = Detections.from_arrays([mask.box], [0], ["ring"], 20, 20, masks=[mask])
    sample = LabeledImage("a.png", tmp_path / "input/a.png", labels, labels[:0])
    write_image(sample.image_source, np.zeros((20, 20, 3), np.uint8))
    (tmp_path / "input/a.json").write_text(to_json(to_coco([sample], ["ring"])))
    return labels


def test_convert_to_labelme_preserves_holes(tmp_path, ring_labels):
    convert(tmp_path / "input", "labelme", tmp_path / "output")

    (sample,) = read_dataset(tmp_path / "output").samples
    assert np.array_equal(sample.labels.full_masks(), ring_labels.full_masks())


@pytest.mark.usefixtures("ring_labels")
def test_convert_to_yolo_warns_about_holes(tmp_path):
    dataset = convert(tmp_path / "input", "yolo", tmp_path / "output")

    assert "Holes" in dataset.warnings.format_lines()[0]


@pytest.fixture
def input_directory(tmp_path):
    write_coco_dataset(tmp_path / "input", 0, "polygons")
    return tmp_path / "input"


def test_convert_does_not_overwrite_its_input_file(input_directory):
    with pytest.raises(InputError, match="own input"):
        convert(input_directory, "coco", input_directory / "labels.json")


def test_convert_does_not_overwrite_json_file_of_another_tool(tmp_path, input_directory):
    output_path = tmp_path / "other.json"
    output_path.write_text("{}")

    with pytest.raises(InputError, match="would be overwritten"):
        convert(input_directory, "coco", output_path)
    assert output_path.read_text() == "{}"


def test_convert_replaces_its_earlier_output_unless_it_is_input_or_edited(tmp_path, input_directory):
    output_directory = tmp_path / "output"
    convert(input_directory, "labelme", output_directory)
    convert(input_directory, "labelme", output_directory)

    with pytest.raises(InputError, match="own input"):
        convert(output_directory, "yolo", output_directory)

    edited_path = next(output_directory.rglob("盘*.json"))
    edited_path.write_text("edited")
    with pytest.raises(InputError, match="would be overwritten"):
        convert(input_directory, "labelme", output_directory)
    assert edited_path.read_text() == "edited"
    assert len(list(output_directory.rglob("*.png"))) == 4
