"""The loading and validation of job settings."""

import pytest

from d2agri.calibration.scale import FixedScale
from d2agri.data.synthetic.scenes import SyntheticObject
from d2agri.jobs import JOBS, deserialize_job, format_job_settings, load_job

SCENES = {"a": [SyntheticObject("nut", 60, 60, 92, 54)]}


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ("strict: true", "the key `job` is required"),
        ("job: pecan\nlenght_mm: [3]", "lenght_mm: Extra inputs"),
        ("job: pecan\nlength_mm: [35, 40, 45]", "descending order"),
        ("job: pecan\nscrap_classes: [nutt]", "contains 'nutt', but the classes are nut"),
        ("job: filter_bag\ndiameters_mm: {nutt: 30}", "diameters_mm contains 'nutt'"),
        ("job: pecan\nlength_mm: [22, 20, 18,5]", "line 2: 18,5 looks like a decimal comma"),
        ("job: pecan\nlength_mm: [18,5]\nwidth_mm: [11,5]", "18,5 looks like a decimal comma"),
        ("job: rice\nlimits: {broken: 2,5}", "2,5 looks like a decimal comma"),
        ("job: filter_bag\ntolerance_mm: 1,5", "1,5 has a decimal comma"),
        ("job: pecan\nstrict: true\nstrict: false", "strict is given twice, on lines 2 and 3"),
        ("job: rice\nlimits:\n  broken: 5\n  broken: 9", "broken is given twice"),
        pytest.param("job: pecan\nlength_mm: " + "[" * 50_000, "job.yaml: nested deeper than the limit", id="deep"),
        ("job: pecan\nlength_mm: &anchor [*anchor]", "job.yaml: its aliases"),
        ("job: pecan\nviews: 3", "NAME_1"),
        ("job: rice\nlimits:\n  broken: 5,5", "limits.broken: Input should be a valid number"),
        ("job: seedling\ntray: {rows: 2}", "both rows and columns"),
        ("job: tomato\ncamera: {fx: 500}", "all of fx"),
        ("job: !!python/name:os.system", "not plain YAML"),
    ],
)
def test_measure_rejects_invalid_settings_before_writing(run_job, tmp_path, settings, expected_message):
    outputs = run_job(settings, SCENES, "--mm-per-px", 0.5)

    assert outputs.returncode == 1
    assert expected_message in outputs.stderr
    assert not (tmp_path / "out").exists()


def test_load_job_accepts_lists_without_spaces(run_job):
    assert run_job("job: pecan\nlength_mm: [45,40,9]", SCENES, "--mm-per-px", 0.5).returncode == 0

    tray_settings = "job: seedling\ntray: {rows: 1,columns: 1,corners: [[0,0], [600,0], [600,400], [0,400]]}"
    assert run_job(tray_settings, SCENES).summary["emergence_percent"] == 100


@pytest.mark.parametrize("job_name", JOBS)
def test_format_job_settings_loads_as_the_defaults(job_name, tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(format_job_settings(job_name))

    expected = load_job(job_name, ("ripe",), FixedScale(1)).settings
    actual = load_job(str(path), ("ripe",), FixedScale(1)).settings

    assert actual == expected
    assert "leave_out" in path.read_text()


@pytest.mark.parametrize("job_name", JOBS)
def test_deserialize_job_restores_serialized_settings(job_name):
    expected = load_job(job_name, ("ripe",), FixedScale(1))

    actual = deserialize_job(expected.settings.model_dump(mode="json"), expected.class_names, expected.scale)

    assert type(actual) is type(expected)
    assert actual.settings == expected.settings
