import shutil

import numpy as np
import pytest
from PIL import Image

from d2agri import InputError
from d2agri.data.dataset import read_dataset
from d2agri.data.formats.coco import to_coco

# Three instances, of which the first two touch.
LABEL_MAP = np.zeros((40, 60), np.uint16)
LABEL_MAP[5:15, 10:30] = 3
LABEL_MAP[15:25, 10:20] = 7
LABEL_MAP[30:, 50:] = 200
EXPECTED_BOXES = [[10, 5, 30, 15], [10, 15, 20, 25], [50, 30, 60, 40]]
EXPECTED_AREAS = [200, 100, 100]


@pytest.fixture
def read_label_map(tmp_path):
    """Return a function that writes a 60 x 40 image and its label image, and reads them as a dataset."""

    def write_and_read(label_map, label_name="a_masks.png", image_name="a.jpg"):
        pixels_by_name = {image_name: np.zeros((40, 60, 3), np.uint8), label_name: label_map}
        for name, pixels in pixels_by_name.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / name)
        return read_dataset(tmp_path)

    return write_and_read


@pytest.mark.parametrize(
    ("label_name", "image_name", "label_map"),
    [
        ("a_masks.png", "a.png", LABEL_MAP * 300),
        ("a_cp_masks.png", "a.jpg", LABEL_MAP.astype(np.uint8)),
        ("a_mask.tif", "a.tif", LABEL_MAP.astype(np.int32) * 10**7),
        ("A_Labels.TIFF", "a.jpg", LABEL_MAP.astype(np.float32)),
        ("masks/a.png", "images/a.png", np.dstack([LABEL_MAP.astype(np.uint8)] * 3)),
    ],
)
def test_read_dataset_reads_one_instance_per_label_value(read_label_map, label_name, image_name, label_map):
    dataset = read_label_map(label_map, label_name, image_name)

    (sample,) = dataset.samples
    assert dataset.class_names == ("object",)
    assert sample.name == image_name
    assert sample.labels.boxes.tolist() == EXPECTED_BOXES
    assert [mask.area for mask in sample.labels.masks] == EXPECTED_AREAS
    assert dataset.warnings.format_lines() == []


def test_read_dataset_splits_binary_mask_into_connected_components(read_label_map):
    dataset = read_label_map(LABEL_MAP > 0)

    assert len(dataset.samples[0].labels) == 2
    assert "separate pieces" in dataset.warnings.format_lines()[0]


def test_read_dataset_reads_zero_label_map_as_image_without_instances(read_label_map):
    dataset = read_label_map(np.zeros_like(LABEL_MAP))

    assert len(dataset.samples[0].labels) == 0


@pytest.mark.parametrize(
    ("label_map", "expected_message"),
    [
        (np.dstack([LABEL_MAP, LABEL_MAP, np.zeros_like(LABEL_MAP)]).astype(np.uint8), "color image"),
        (LABEL_MAP.astype(np.float32) / 255, "positive integers"),
        (LABEL_MAP[:, :30], "cropped or rotated"),
    ],
)
def test_read_dataset_rejects_invalid_label_image(read_label_map, label_map, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_label_map(label_map, "a_masks.tif")


def test_read_dataset_prefers_other_formats_to_label_images(two_image_dataset, tmp_path):
    directory = shutil.copytree(two_image_dataset, tmp_path / "dataset")
    Image.fromarray(LABEL_MAP).save(directory / "0_mask.png")

    dataset = read_dataset(directory)

    assert dataset.class_names == ("coin", "nut")
    assert "have another label file" in dataset.warnings.format_lines()[0]


def test_to_coco_writes_empty_segmentation_for_instance_without_mask(read_label_map):
    (sample,) = read_label_map(LABEL_MAP).samples
    sample.labels.masks[:] = [None, None, None]

    annotations = to_coco([sample], ["object"])["annotations"]

    assert [annotation["segmentation"] for annotation in annotations] == [[], [], []]
