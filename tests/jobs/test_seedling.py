"""The seedling job, on labeled synthetic scenes."""

import numpy as np
import pytest

from d2agri.data.synthetic.scenes import SyntheticObject


def make_plant(stage, x, y, diameter):
    return SyntheticObject(stage, x, y, diameter, diameter)


def test_seedling_job_maps_tray_in_perspective(run_job):
    plants = [
        make_plant("cotyledon", 160, 110, 40),
        make_plant("true_leaf", 300, 110, 80),
        make_plant("cotyledon", 460, 280, 40),
        make_plant("cotyledon", 460, 280, 30),  # inside the previous one
        make_plant("cotyledon", 30, 30, 20),  # outside the tray
    ]
    tray = "{rows: 2, columns: 3, corners: [[100, 50], [500, 50], [550, 350], [50, 350]]}"

    outputs = run_job(f"job: seedling\ntray: {tray}", {"a": plants}, "--mm-per-px", 0.5)

    assert [cell["stage"] for cell in outputs.cells] == ["cotyledon", "true_leaf", "", "", "", "cotyledon"]
    actual_areas = [float(cell["canopy_area_mm2"]) for cell in outputs.cells if cell["stage"]]
    assert actual_areas == pytest.approx(np.pi * np.array([100, 400, 100]), rel=0.01)
    assert [outputs.summary[key] for key in ("emergence_percent", "empty_cells", "outside_tray")] == [50, 3, 1]
    assert outputs.summary["uniformity_percent"] == pytest.approx(100 * (1 - 3**0.5 / 2), abs=0.5)


def test_seedling_job_reports_tray_corners_for_another_resolution(run_job):
    tray = "{rows: 2, columns: 2, corners: [[0, 0], [1200, 0], [1200, 800], [0, 800]]}"

    outputs = run_job(f"job: seedling\ntray: {tray}", {"a": [make_plant("cotyledon", 60, 60, 40)]})

    assert outputs.photos[0]["issue_codes"] == "tray_outside_image"
    assert "outside the photo" in outputs.photos[0]["problem"]
    assert "emergence_percent" not in outputs.summary
