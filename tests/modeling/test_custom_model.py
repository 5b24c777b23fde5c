"""Tests of the interface for adding a model, on examples/custom_model.py."""

import runpy
from pathlib import Path

import cv2
import pytest

import d2agri

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/custom_model.py"


@pytest.fixture(scope="module")
def example():
    """The globals of the example. It can be executed only once, because it registers its model."""
    return runpy.run_path(str(EXAMPLE_PATH))


def test_custom_model_trains_saves_and_predicts(example, two_image_dataset, tmp_path):
    overrides = [
        *("MODEL.DEVICE", "cpu"),
        *("MODEL.TIMM.WEIGHTS", "random"),
        *("INPUT.MIN_SIZE_TEST", "128"),
        *("INPUT.MAX_SIZE_TEST", "128"),
        *("INPUT.CROP_SIZE", "128"),
        *("SOLVER.MAX_ITER", "2"),
        *("SOLVER.IMS_PER_BATCH", "2"),
        *("TEST.VALIDATIONS", "1"),
        *("TEST.SEARCH_SCALE", "false"),
    ]

    example["train_point_detector"](two_image_dataset, tmp_path, overrides)

    predictor = d2agri.load(tmp_path, "cpu")
    assert isinstance(predictor.backend.model, example["PointDetector"])
    detections = predictor(cv2.imread(str(two_image_dataset / "0.png")))
    assert (detections.height, detections.width) == (128, 128)
