"""Files of format 1, which every later version must be able to read. They are never regenerated.

The models are small versions of the configs that they are named after, with random weights.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import yaml
from safetensors.torch import load_file, save_file

import d2agri
from d2agri.calibration.charuco import CameraCalibration
from d2agri.checkpoint.metadata import ModelMetadata, RelativeSizes, TrainingSizes
from d2agri.config.loading import read_config
from d2agri.workflows.training import train

FORMAT_1_DIRECTORY = Path(__file__).parent / "format1"
DATASET_DIRECTORY = FORMAT_1_DIRECTORY / "photos"
EXPECTED_DETECTIONS = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("filename", [*(f"{name}.safetensors" for name in EXPECTED_DETECTIONS), "pecan.onnx"])
def test_load_reproduces_detections_of_format_1_model(filename):
    model_path = FORMAT_1_DIRECTORY / filename
    expected = EXPECTED_DETECTIONS[model_path.stem]
    model = d2agri.load(model_path, "cpu", min_score=0, exact=True, refine=False)
    actual = model(DATASET_DIRECTORY / "0.png")[:3]
    assert actual.names == expected["names"]
    assert actual.scores == pytest.approx(expected["scores"], abs=1e-4)
    assert actual.boxes == pytest.approx(np.array(expected["boxes"]), abs=0.05)
    assert [mask.area for mask in actual.get_masks_or_ellipses()] == pytest.approx(expected["areas"], abs=5)


def test_train_resumes_format_1_checkpoint(tmp_path):
    shutil.copy(FORMAT_1_DIRECTORY / "checkpoint.pt", tmp_path)
    train(DATASET_DIRECTORY, tmp_path, DATASET_DIRECTORY, resume=True)
    history = json.loads((tmp_path / "metrics.json").read_text())
    assert [validation["step"] for validation in history["validations"]] == [2, 4]


@pytest.fixture
def format_1_header():
    with safetensors.safe_open(FORMAT_1_DIRECTORY / "pecan.safetensors", "pt") as file:
        return file.metadata()


@pytest.fixture
def config_with_metadata(format_1_header):
    """A format 1 config with non-default values for all metadata keys."""
    config = json.loads(format_1_header["config"])
    config["TEST"]["WORKING_SCORE"] = 0.37
    config["MODEL"]["MASK_GROWTH"] = 1.02
    config["MODEL"]["RELATIVE_SIZES"] = {"LEARN": True, "OFFSETS": [0.1, -0.1], "SPREAD": 0.02}
    config["INPUT"]["ANY_SCALE"] = True
    config["INPUT"]["SEEN"] = {"SCALE": 0.5, "MEDIAN_OBJECT": 31, "SMALL_OBJECT": 12, "LARGEST_OBJECT": 77}
    return config


def test_load_reads_metadata_from_format_1_config(format_1_header, config_with_metadata, tmp_path):
    weights = load_file(FORMAT_1_DIRECTORY / "pecan.safetensors")
    save_file(weights, tmp_path / "model.safetensors", format_1_header | {"config": json.dumps(config_with_metadata)})
    expected = ModelMetadata(
        min_score=0.37,
        sizes=TrainingSizes(0.5, 31, 12, 77),
        relative_sizes=RelativeSizes((0.1, -0.1), 0.02),
        any_magnification=True,
    )
    assert d2agri.load(tmp_path).metadata == expected


def test_read_config_drops_format_1_metadata_keys(config_with_metadata, tmp_path):
    del config_with_metadata["MODEL"]["YOLACT"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_with_metadata))
    assert read_config(tmp_path / "config.yaml").MODEL.RELATIVE_SIZES == {"LEARN": True}


def test_camera_calibration_load_reproduces_format_1_measurement():
    calibration = CameraCalibration.load(FORMAT_1_DIRECTORY / "calibration.json")
    (actual_mm,) = calibration.to_mm(np.array([[100.5, 200.5]]))
    assert actual_mm == pytest.approx([-10.0022, 17.3205], abs=1e-3)
