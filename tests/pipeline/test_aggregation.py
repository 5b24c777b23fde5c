"""Samples, their weights, and the verdict on a lot whose inputs are incomplete."""

import openpyxl
import pytest

from d2agri import issues
from d2agri.data.synthetic.scenes import SyntheticObject


def make_seeds(*lengths):
    return [
        SyntheticObject("seed", 50 + index % 6 * 100, 50 + index // 6 * 100, length, 14)
        for index, length in enumerate(lengths)
    ]


SCENES = {
    "007/a": make_seeds(40, 60),
    "007/b": make_seeds(50, 50),
    "=B2/a": make_seeds(30),
    "loose": make_seeds(20, 20),
}


@pytest.fixture
def write_sample_table(tmp_path):
    def write(text):
        path = tmp_path / "weights.csv"
        path.write_text(text)
        return path

    return write


def test_aggregate_lot_gives_each_sample_a_row_in_csv_and_workbook(run_job, write_sample_table, tmp_path):
    table_path = write_sample_table("sample,weight_g,variety\n7,0.1,Nipponbare\n=B2,0.03,\nLOOSE.png,,\n")

    outputs = run_job("job: count", SCENES, "--dpi", 254, "--samples", table_path)

    assert [row["sample"] for row in outputs.samples] == ["007", "'=B2", "LOOSE.png"]
    assert outputs.summary["notes"] == []
    workbook = openpyxl.load_workbook(tmp_path / "out/results.xlsx")
    assert workbook.sheetnames == ["samples", "photos", "objects", "method"]
    header, *value_rows = workbook["samples"].values
    rows = [dict(zip(header, values, strict=True)) for values in value_rows]
    expected_first_row = {
        "sample": "007",
        "photos": 2,
        "objects": 4,
        "length_mm_mean": 5,
        "length_mm_sd": 0.816497,
        "thousand_weight_g": 25,
        "issue_codes": None,
        "variety": "Nipponbare",
    }
    assert rows[0].items() >= expected_first_row.items()
    assert [(row["sample"], row["thousand_weight_g"]) for row in rows[1:]] == [("=B2", 30), ("LOOSE.png", None)]
    # No cell is a formula.
    assert {cell.data_type for sheet in workbook for row in sheet for cell in row} <= {"s", "n", "b"}
    method = dict(workbook["method"].values)
    assert method["scale: mm_per_px"] == pytest.approx(0.1)
    assert method["settings: job"] == "count"
    assert method["date"]


def test_aggregate_lot_withholds_thousand_weight_of_incomplete_count(run_job, write_sample_table, tmp_path):
    run_job("job: count", SCENES)
    (tmp_path / "photos/007/b.png").write_bytes(b"")
    table_path = write_sample_table("sample,photo,weight_g\nA,007/a.png,2\nA,007/b.png,2\nB,loose,1\nB,typo.png,\nC,,3")

    outputs = run_job("job: count", {}, "--samples", table_path)

    assert [(row["sample"], row["thousand_weight_g"]) for row in outputs.samples[:3]] == [
        ("A", ""),
        ("B", ""),
        ("C", ""),
    ]
    assert [row["issue_codes"] for row in outputs.samples] == ["unreadable", "image_missing", "sample_empty", ""]
    assert [row["problem"][:9] for row in outputs.samples] == ["007/b.png", "typo.png:", "no photo ", ""]
    assert "1 of 4 samples have no photo" in outputs.summary["verdict"]
    assert "table of samples: =B2" in outputs.stderr


def test_aggregate_lot_decides_thousand_weight_by_issue_code_and_not_message(run_job, write_sample_table, monkeypatch):
    monkeypatch.setitem(issues._MESSAGE_TEMPLATES, issues.IssueCode.NO_SCALE, "reworded; {reason}")
    table_path = write_sample_table("sample,weight_g\na,0.1")

    # The image has no resolution tag.
    outputs = run_job("job: count", {"a": make_seeds(40, 60)}, "--dpi", "file", "--samples", table_path)

    (row,) = outputs.samples
    assert row["problem"].startswith("a.png: reworded; ")
    assert row["issue_codes"] == "no_scale"
    assert row["thousand_weight_g"] == "50.0"


def test_sample_plan_rejects_ambiguous_image_name_before_writing(run_job, write_sample_table, tmp_path):
    outputs = run_job("job: count", SCENES, "--samples", write_sample_table("sample,photo\nA,a.png"))

    assert "matches both 007/a.png and =B2/a.png" in outputs.stderr
    assert not (tmp_path / "out").exists()


def test_aggregate_lot_grades_each_variety_by_its_own_grains(run_job):
    scenes = {"long/a": make_seeds(*[70] * 11, 35), "short/a": make_seeds(*[40] * 6, *[20] * 3)}

    outputs = run_job("job: rice\nlimits: {broken: 15}", scenes, "--dpi", 300)

    assert [(row["passed"], row["broken_percent"]) for row in outputs.samples] == [
        ("true", "8.333"),
        ("false", "33.333"),
    ]
    assert sum(row["broken"] == "true" for row in outputs.objects) == 4
    assert outputs.summary["passed"] is False
    assert "1 of 2 samples do not pass" in outputs.summary["verdict"]


def test_aggregate_lot_does_not_pass_with_unscaled_image(run_job):
    bag = SyntheticObject("bag", 100, 100, 130, 130)
    coin = SyntheticObject("coin", 300, 100, 23, 23)
    scenes = {"a": [bag, coin], "b": [bag]}

    summary = run_job("job: filter_bag\ndiameters_mm: {bag: 130}", scenes, "--reference", "coin=23").summary

    assert summary["passed"] is False
    assert summary["verdict"].startswith("1 of 2 inputs got no millimetres")


def test_measure_continues_and_does_not_pass_without_labels_or_image(run_job, tmp_path):
    settings = "job: filter_bag\nmin_roundness: 0.9"
    scenes = {name: [SyntheticObject("bag", 100, 100, 60, 60)] for name in "abc"}
    assert run_job(settings, scenes).summary["passed"] is True

    (tmp_path / "photos/b.json").unlink()
    summary = run_job(settings, {}).summary
    assert summary["passed"] is False
    assert summary["verdict"].startswith("1 of 3 inputs had no labels")

    (tmp_path / "photos/a.png").write_bytes(b"")
    outputs = run_job(settings, {})
    assert outputs.returncode == 1
    assert outputs.summary["failed"] == ["a.png"]
    assert len(outputs.objects) == 1


REGION_SETTINGS = """job: count
regions:
  left: {box: [0, 0, 200, 400]}
  07: {circle: [300, 50, 90]}
  empty: {polygon: [[0, 300], [90, 300], [9, 390]]}
leave_out: [{circle: [150, 50, 20]}]
size_limits: {length_mm: {min: 2.5}}
"""


def test_aggregate_lot_makes_each_named_region_a_sample(run_job, write_sample_table):
    table_path = write_sample_table("sample,region,weight_g\ndish,07,0.05")

    outputs = run_job(REGION_SETTINGS, {"a": make_seeds(*[40] * 7, 20)}, "--dpi", 254, "--samples", table_path)

    expected = [("dish", "2"), ("a/left", "2"), ("a/empty", "0")]
    assert [(row["sample"], row["objects"]) for row in outputs.samples] == expected
    assert outputs.samples[0]["thousand_weight_g"] == "25.0"
    assert outputs.photos[0]["outside_regions"] == "3"
    assert outputs.photos[0]["outside_size_limits"] == "1"
    assert "3 objects are not counted" in outputs.stderr


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("keep: [{box: [5, 5, 1, 9]}]", "left, top, right, bottom"),
        ("keep: [{}]", "one of box"),
        ("size_limits: {length_mm: {min: 2}}", "requires a scale"),
        ("size_limits: {length_px: {min: 9, max: 2}}", "min must not exceed max"),
        ("keep: [{circle: [3000, 3000, 50]}]", "a region lies outside its 600 x 400 px"),
    ],
)
def test_measure_reports_invalid_regions_and_size_limits(run_job, setting, expected_message):
    assert expected_message in run_job(f"job: count\n{setting}", {"a": make_seeds(40)}).stderr
