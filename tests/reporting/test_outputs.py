"""The files that `measure` and `predict` write."""

import codecs
import hashlib

import openpyxl
import pytest
from pycocotools.coco import COCO

from d2agri import InputError
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene
from d2agri.reporting import workbook
from d2agri.workflows.inspection import measure, predict

CHINESE_CLASS_NAME = "碎米"
# Both a spreadsheet formula and HTML markup.
UNSAFE_CLASS_NAME = "=1+1</script><img src=x onerror=alert(1)>"
UNSAFE_IMAGE_NAME = "-番茄 #1.png"
OBJECT_COUNT = 122


@pytest.fixture
def input_directory(tmp_path):
    """Two labeled images, with 2 and 120 objects."""
    directory = tmp_path / "input"
    large_objects = [
        SyntheticObject(CHINESE_CLASS_NAME, 60, 60, 50, 30),
        SyntheticObject(UNSAFE_CLASS_NAME, 200, 60, 90, 40),
    ]
    save_scene(directory / UNSAFE_IMAGE_NAME, *draw_scene(large_objects, 200, 300))
    small_objects = [
        SyntheticObject(CHINESE_CLASS_NAME, 10 + 19 * column, 10 + 19 * row, 9, 6)
        for row in range(8)
        for column in range(15)
    ]
    save_scene(directory / "b.png", *draw_scene(small_objects, 200, 300))
    return directory


@pytest.fixture
def output_directory(input_directory, tmp_path):
    """The outputs of `measure` for `input_directory`."""
    directory = tmp_path / "output"
    measure(input_directory, directory)
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_measure_writes_csv_with_byte_order_mark_and_escaped_formulas(output_directory, read_output):
    assert (output_directory / "objects.csv").read_bytes().startswith(codecs.BOM_UTF8)

    rows = read_output(output_directory / "objects.csv")
    actual = [(row["photo"], row["class"]) for row in rows[:2]]
    expected = [(f"'{UNSAFE_IMAGE_NAME}", CHINESE_CLASS_NAME), (f"'{UNSAFE_IMAGE_NAME}", f"'{UNSAFE_CLASS_NAME}")]
    assert actual == expected
    assert "length_px" in rows[0]
    assert "length_mm" not in rows[0]


def test_write_workbook_continues_rows_beyond_limit_on_next_sheet(run_job, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS_PER_SHEET", 5)
    seeds = [SyntheticObject("seed", 50 + 80 * index, 50, 40, 14) for index in range(7)]

    run_job("job: count", {"seeds": seeds})

    sheets = openpyxl.load_workbook(tmp_path / "out/results.xlsx")
    # Each sheet has a header row.
    assert sheets["objects"].max_row == 6
    assert sheets["objects 2"].max_row == 3


def test_predict_writes_coco_predictions_and_model_checksum(trained_run_directory, two_image_dataset, tmp_path):
    summary = predict(trained_run_directory, [two_image_dataset], tmp_path)

    coco = COCO(tmp_path / "predictions.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["0.png", "1.png"]
    assert len(coco.anns) == 5
    for annotation in coco.anns.values():
        assert coco.annToMask(annotation).sum() == annotation["area"]
        assert annotation["score"] > 0.1

    expected_checksum = hashlib.sha256((trained_run_directory / "model.safetensors").read_bytes()).hexdigest()
    assert summary["model"]["sha256"] == expected_checksum


def test_measure_into_input_directory_preserves_inputs(input_directory):
    original_files = read_files(input_directory)

    for _ in range(2):
        summary = measure(input_directory, input_directory)
        assert summary["objects"] == OBJECT_COUNT

    assert original_files.items() <= read_files(input_directory).items()


def test_measure_rejects_input_that_it_would_overwrite(output_directory):
    with pytest.raises(InputError, match="own input"):
        measure(output_directory / "predictions.json", output_directory)


def test_measure_removes_stale_overlays_and_preserves_user_files(input_directory, output_directory):
    overlay_directory = output_directory / "overlays"
    (overlay_directory / "user_notes.txt").write_text("notes")
    (input_directory / "b.json").unlink()

    measure(input_directory, output_directory)

    actual = {path.name for path in overlay_directory.iterdir()}
    assert actual == {"user_notes.txt", f"{UNSAFE_IMAGE_NAME}.jpg"}
