"""The filter bag job, on labeled synthetic scenes at 1 mm per pixel."""

import pytest

from d2agri.data.synthetic.scenes import SyntheticObject


def test_grade_instances_checks_openings_against_nominal_diameter(run_job):
    bags = [
        SyntheticObject("0.10", 100, 100, 130, 128),
        SyntheticObject("0.10", 300, 100, 140, 139),
        SyntheticObject("oval", 300, 280, 160, 90, 30),
    ]

    outputs = run_job("job: filter_bag\ndiameters_mm: {0.10: 130}", {"a": bags}, "--mm-per-px", 1)

    expected = [("0.10", "true"), ("0.10", "false"), ("oval", "")]
    assert [(row["type"], row["within_tolerance"]) for row in outputs.objects] == expected
    ellipse_columns = ("x_px", "y_px", "major_axis_mm", "minor_axis_mm", "angle_deg")
    actual_ellipse = [float(outputs.objects[2][column]) for column in ellipse_columns]
    assert actual_ellipse == pytest.approx([300, 280, 160, 90, 30], abs=0.1)
    assert outputs.summary["passed"] is False


def test_aggregate_sample_does_not_pass_with_unchecked_bag(run_job):
    bags = [SyntheticObject("dn130", 100, 100, 130, 130), SyntheticObject("dn160", 300, 100, 140, 140)]

    outputs = run_job("job: filter_bag\ndiameters_mm: {DN130: 130}", {"a": bags}, "--mm-per-px", 1)

    assert outputs.summary["passed"] is False
    assert "1 not checked" in outputs.summary["verdict"]
