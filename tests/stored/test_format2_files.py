"""Files in format 2, written before 0.2.0, which every later version must open. They are never regenerated.

The models are small networks, one for each meta-architecture, that were briefly trained on generated images.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import d2agri

DIRECTORY = Path(__file__).parent / "format2"
IMAGE_PATH = DIRECTORY / "images/0.png"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("file_name", EXPECTED["models"])
def test_load_reproduces_stored_detections(file_name):
    expected = EXPECTED["models"][file_name]["detections"]

    model = d2agri.load(DIRECTORY / file_name, "cpu", min_score=0, exact=True)
    actual = model(IMAGE_PATH)[: len(expected["names"])]

    assert actual.names == expected["names"]
    assert actual.scores == pytest.approx(expected["scores"], abs=1e-4)
    assert actual.boxes == pytest.approx(np.array(expected["boxes"]), abs=0.05)
    actual_areas = [None if mask is None else mask.area for mask in actual.masks]
    assert actual_areas == pytest.approx(expected["areas"], abs=5)


@pytest.mark.parametrize("file_name", EXPECTED["models"])
def test_predict_applies_stored_model_metadata(file_name, run_cli, tmp_path):
    expected = EXPECTED["models"][file_name]

    result = run_cli("predict", DIRECTORY / file_name, IMAGE_PATH, "--device", "cpu", "--exact", "--out", tmp_path)

    assert result.returncode == 0, result.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    for key in ("min_score", "classes", "flags"):
        assert summary[key] == expected[key], key
    for key, expected_value in expected["learned"].items():
        assert summary["learned"][key] == expected_value, key


def test_train_resumes_stored_checkpoint(run_cli, tmp_path):
    shutil.copy(DIRECTORY / "checkpoint.pt", tmp_path)

    result = run_cli("train", IMAGE_PATH.parent, "--val", IMAGE_PATH.parent, "--out", tmp_path, "--resume")

    assert result.returncode == 0, result.stderr
    history = json.loads((tmp_path / "metrics.json").read_text())
    assert [validation["step"] for validation in history["validations"]] == EXPECTED["checkpoint"]["validation_steps"]
    # The checkpoint is from step 3 of 6, so these losses are restored and not computed.
    assert history["losses"][0] == EXPECTED["checkpoint"]["first_losses"]
    assert (tmp_path / "model.safetensors").is_file()


def test_measure_applies_stored_calibration_and_camera_position(run_cli, tmp_path):
    expected = EXPECTED["calibration"]
    label_directory = tmp_path / "labels"
    label_directory.mkdir()
    Image.new("RGB", (1280, 960)).save(label_directory / "0.png")
    shape = {"label": "nut", "shape_type": "polygon", "points": expected["polygon"]}
    (label_directory / "0.json").write_text(json.dumps({"imagePath": "0.png", "shapes": [shape]}))

    result = run_cli(
        "measure", label_directory, "--calibration", DIRECTORY / "calibration.json", "--out", tmp_path / "out"
    )

    assert result.returncode == 0, result.stderr
    for file_name, expected_row in expected["tables"].items():
        with (tmp_path / "out" / file_name).open(encoding="utf-8-sig", newline="") as file:
            (row,) = csv.DictReader(file)
        actual_row = {column: float(row[column]) for column in expected_row}
        assert actual_row == pytest.approx(expected_row, abs=2e-3)
