"""The tomato job, on labeled synthetic scenes."""

import numpy as np
import pytest
from PIL import Image

from d2agri.data.synthetic.scenes import SyntheticObject

RED = (40, 50, 200)
GREEN = (70, 170, 120)


def test_tomato_job_locates_ripe_fruit_and_orders_it_by_distance(run_job, tmp_path):
    classes_by_x = {100: "ripe", 400: "ripe", 500: "ripe", 250: "green"}
    fruit = [SyntheticObject(class_name, x, 100, 60, 60) for x, class_name in classes_by_x.items()]
    depth_mm = np.zeros((400, 600), np.uint16)
    depth_mm[:, :200] = 800
    depth_mm[:, 350:450] = 500
    depth_mm[95:100] = 0  # invalid pixels inside each fruit
    (tmp_path / "photos").mkdir()
    Image.fromarray(depth_mm).save(tmp_path / "photos/a_depth.png")

    outputs = run_job("job: tomato\ncamera: {fx: 500, fy: 500, cx: 300, cy: 200}", {"a": fruit, "b": fruit[:1]})

    columns = ("pick_order", "x_mm", "y_mm", "z_mm", "diameter_mm")
    actual = [[float(row[column]) if row[column] else None for column in columns] for row in outputs.objects]
    assert actual == [[2, -320, -160, 800, 96], [1, 100, -100, 500, 60], [None] * 5, [None] * 5]
    assert outputs.summary["located"] == 2
    assert outputs.photos[1]["issue_codes"] == "no_depth"
    assert "b_depth.png" in outputs.photos[1]["problem"]


@pytest.mark.parametrize(("class_name", "ripe_count"), [("tomato", 1), ("Ripe", 1), ("green", 0)])
def test_includes_instance_never_counts_green_fruit_as_ripe(run_job, class_name, ripe_count):
    fruit = [
        SyntheticObject(class_name, 100, 100, 60, 60, 0, RED),
        SyntheticObject(class_name, 300, 100, 60, 60, 0, GREEN),
    ]

    outputs = run_job("job: tomato", {"a": fruit})

    assert [row["x_px"] for row in outputs.objects] == ["100.0"] * ripe_count
    assert outputs.summary["unripe"] == 2 - ripe_count
    # An image with only unripe fruit is not empty.
    assert outputs.summary["verdict"].startswith(f"{ripe_count} ripe fruit")


def test_tomato_job_reports_intrinsics_for_another_resolution(run_job):
    fruit = SyntheticObject("ripe", 100, 100, 60, 60, 0, RED)

    outputs = run_job("job: tomato\ncamera: {fx: 900, fy: 900, cx: 640, cy: 360}", {"a": [fruit]})

    assert outputs.photos[0]["issue_codes"] == "no_depth"
    assert "another resolution" in outputs.photos[0]["problem"]
