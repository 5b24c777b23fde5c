"""`load` and `Predictor`, with a small trained model."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import d2agri
from d2agri.data.dataset import read_dataset
from d2agri.evaluation.matching import match_detections
from d2agri.inference.postprocess_config import PostprocessConfig
from d2agri.inference.predictor import Predictor

EXIF_ROTATE_90_COUNTERCLOCKWISE = 8


@pytest.fixture
def predictor(trained_run_directory):
    return d2agri.load(trained_run_directory)


@pytest.fixture
def image(two_image_dataset):
    """An image of 128 x 128 pixels with two nuts and a coin."""
    return cv2.imread(str(two_image_dataset / "0.png"))


def test_predictor_gives_equal_results_for_path_pil_image_and_array(trained_run_directory, two_image_dataset, tmp_path):
    predictor = d2agri.load(trained_run_directory / "model.safetensors")
    upright_image = Image.open(two_image_dataset / "0.png").crop((0, 0, 128, 116)).resize((160, 145))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_COUNTERCLOCKWISE
    rotated_path = tmp_path / "rotated.png"
    upright_image.rotate(-90, expand=True).save(rotated_path, exif=exif)
    labels = read_dataset(two_image_dataset).samples[0].labels

    actual = predictor(str(rotated_path))

    assert np.array_equal(actual.boxes, predictor(Image.open(rotated_path)).boxes)
    assert np.array_equal(actual.boxes, predictor(np.asarray(upright_image)[:, :, ::-1]).boxes)
    assert sorted(match_detections(actual, replace(labels, boxes=labels.boxes * 1.25))) == [0, 1, 2]
    assert np.array([mask.box for mask in actual.masks]) == pytest.approx(actual.boxes, abs=6)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 500), (128, 128)])
def test_predictor_detects_nothing_in_a_blank_image(predictor, height, width):
    assert len(predictor(np.full((height, width, 3), (95, 80, 55), np.uint8))) == 0


def test_predictor_raises_the_detection_limit_and_sets_reached_limit(predictor, image):
    expected = predictor(image)
    predictor.backend.max_detections = 1

    actual = predictor(image)

    assert not expected.reached_limit
    assert actual.reached_limit
    assert len(actual) == 3
    assert np.array_equal(actual.boxes, expected.boxes)


def test_predictor_detects_every_object_in_a_mosaic(predictor, image):
    actual = predictor(np.tile(image, (12, 13, 1)))
    assert np.bincount(actual.classes).tolist() == [156, 312]


def pad_image(image, top, bottom, left, right, background_color):
    return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=background_color)


@pytest.mark.parametrize("transform", ["padded", "upscaled", "downscaled"])
def test_predictor_detects_the_same_objects_at_another_field_of_view(predictor, image, transform):
    background_color = np.median(image, axis=(0, 1)).tolist()
    downscaled_image = cv2.resize(image, (72, 72), interpolation=cv2.INTER_AREA)
    transformed_images = {
        "padded": pad_image(image, 128, 256, 300, 84, background_color),
        "upscaled": cv2.resize(image, None, fx=4, fy=4),
        "downscaled": pad_image(downscaled_image, 28, 28, 28, 28, background_color),
    }
    assert sorted(predictor(transformed_images[transform]).names) == ["coin", "nut", "nut"]


@pytest.mark.parametrize("max_detections", [1, 100])
@pytest.mark.parametrize("repeat_count", [1, 2])
def test_predictor_returns_the_network_output_with_every_step_off(predictor, image, max_detections, repeat_count):
    image = np.tile(image, (repeat_count, repeat_count, 1))
    backend = predictor.backend
    backend.max_detections = max_detections
    expected = backend(image, (128, 128), 0, 1)

    actual = Predictor(backend, min_score=0, postprocess_config=PostprocessConfig())(image)

    assert 0 < len(actual) <= max_detections
    assert actual.names == expected.names
    assert np.array_equal(actual.object_scores, expected.scores)
    assert np.array_equal(actual.boxes, expected.boxes)
    assert np.array_equal(actual.full_masks(), expected.full_masks())


def test_load_without_refine_changes_only_the_masks(predictor, trained_run_directory, image):
    refined = predictor(image)

    unrefined = d2agri.load(trained_run_directory, refine=False)(image)

    assert np.array_equal(unrefined.boxes, refined.boxes)
    assert np.array_equal(unrefined.scores, refined.scores)
    assert [len(mask.polygons) for mask in refined.masks] == [1, 1, 1]
    assert [len(mask.polygons) for mask in unrefined.masks] == [0, 0, 0]


@pytest.mark.parametrize("min_score", [-0.1, 3, float("nan")])
def test_load_rejects_min_score_out_of_range(min_score):
    with pytest.raises(d2agri.InputError, match=rf"min_score must be in \[0, 1\], got {min_score}"):
        d2agri.load("grains", min_score=min_score)
