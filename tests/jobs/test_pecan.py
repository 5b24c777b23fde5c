"""The pecan job, on labeled synthetic scenes at 0.5 mm per pixel."""

import json
from dataclasses import replace

import pytest

from d2agri import Mask
from d2agri.calibration.scale import FixedScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import ImageWithMetadata
from d2agri.jobs.decisions import DecisionState
from d2agri.pipeline.inspector import LabelInspector

SCALE_OPTIONS = ("--mm-per-px", 0.5)
# Lengths and widths in millimeters.
GRADE_1 = (46, 27)
GRADE_2 = (42, 23)
GRADE_3 = (37, 18)


def make_nuts(*sizes_mm):
    return [
        SyntheticObject("nut", 60 + 110 * index, 60, 2 * length, 2 * width)
        for index, (length, width) in enumerate(sizes_mm)
    ]


@pytest.mark.parametrize(("strict", "mismatch_grade"), [("false", "3"), ("true", "recirculate")])
def test_grade_instances_assigns_bins_and_streams_decisions(run_job, strict, mismatch_grade):
    graded_nuts = make_nuts(GRADE_1, (45, 26), GRADE_3, (35, 15), (48, 20))
    other_classes = [SyntheticObject("scrap", 60, 200, 80, 40), SyntheticObject("backflow", 200, 200, 80, 40)]
    truncated_nut = SyntheticObject("nut", 590, 200, 80, 40)
    stacked_nuts = [SyntheticObject("nut", 100, 320, 80, 40), SyntheticObject("nut", 160, 335, 80, 40)]
    scene = [*graded_nuts, *other_classes, truncated_nut, *stacked_nuts]

    outputs = run_job(f"job: pecan\nstrict: {strict}", {"a": scene}, *SCALE_OPTIONS, "--stream")

    expected_grades = ["1", "2", "3", "4", mismatch_grade, "scrap", "uncracked", *["recirculate"] * 3]
    assert [row["grade"] for row in outputs.objects] == expected_grades
    assert [row["reason"] for row in outputs.objects[7:]] == ["cut by the edge", "stacked", "stacked"]
    assert [json.loads(line) for line in outputs.stdout.splitlines()] == outputs.decisions
    assert (outputs.decisions[0]["decision"], outputs.decisions[0]["bin"]) == ("bin", "1")
    assert (outputs.decisions[9]["decision"], outputs.decisions[9]["bin"]) == ("recirculate", None)


def test_make_decisions_takes_majority_of_three_views(run_job):
    scenes = {
        "x_1": make_nuts(GRADE_1, GRADE_1, GRADE_2),
        "x_2": make_nuts(GRADE_2, GRADE_2, GRADE_2),
        "x_3": make_nuts(GRADE_1, GRADE_3),
        "y_1": make_nuts(GRADE_1),
    }

    outputs = run_job("job: pecan\nviews: 3", scenes, *SCALE_OPTIONS, "--stream")

    expected = [("1", None), (None, "views disagree"), ("2", None), (None, "too few views")]
    assert [(decision["bin"], decision["reason"]) for decision in outputs.decisions] == expected
    assert [row["decision"] for row in outputs.objects if row["nut"] == "1"] == ["bin 1"] * 3
    assert [json.loads(line) for line in outputs.stdout.splitlines()] == outputs.decisions


def test_make_decisions_depends_only_on_its_arguments(tmp_path):
    settings_path = tmp_path / "job.yaml"
    settings_path.write_text("job: pecan\nviews: 2")
    inspector = LabelInspector(["nut"], settings_path, FixedScale(0.5))
    image, labels = draw_scene(make_nuts(GRADE_1, GRADE_3), 120, 240)
    first_view = inspector.inspect("x_1.png", None, ImageWithMetadata(image), labels)
    second_view = inspector.inspect("x_2.png", None, ImageWithMetadata(image), labels)

    state, decisions = inspector.job.make_decisions(DecisionState(decision_count=7), first_view)
    assert decisions == []

    for _ in range(2):
        final_state, decisions = inspector.job.make_decisions(state, second_view)
        assert [(decision.number, decision.message["bin"]) for decision in decisions] == [(8, "1"), (9, "3")]
        assert final_state == DecisionState(decision_count=9)
    assert [row["nut"] for row in first_view.rows] == [None, None]


def test_pecan_job_requires_scale_and_recirculates_unscaled_nuts(run_job):
    scenes = {"a": [*make_nuts(GRADE_1), SyntheticObject("coin", 300, 300, 46, 46)], "b": make_nuts(GRADE_1)}
    assert "requires a scale in millimeters" in run_job("job: pecan", scenes).stderr

    outputs = run_job("job: pecan", scenes, "--reference", "coin=23")

    assert [(row["grade"], row["length_mm"][:2]) for row in outputs.objects] == [("1", "46"), ("recirculate", "")]
    assert outputs.photos[1]["problem"] == "no millimetres: no coin found"
    assert [row["issue_codes"] for row in outputs.photos] == ["", "no_scale"]


def test_grade_instances_recirculates_unlisted_class(run_job):
    class_names = ["NUT", "Scrap", "uncracked", "rotten"]
    scene = [replace(nut, name=name) for nut, name in zip(make_nuts(*[GRADE_1] * 4), class_names, strict=True)]

    outputs = run_job("job: pecan", {"a": scene}, *SCALE_OPTIONS)

    assert [row["grade"] for row in outputs.objects] == ["1", "scrap", "uncracked", "recirculate"]
    assert "Class Scrap: sent to the bin scrap" in outputs.stderr
    assert "Class rotten: recirculated" in outputs.stderr
    assert run_job("job: pecan\ngraded_classes: [Rotten]", {}, *SCALE_OPTIONS).objects[3]["grade"] == "1"


@pytest.mark.parametrize(("stacked_by", "adjacent_reason"), [("outlines", ""), ("boxes", "stacked")])
def test_grade_instances_distinguishes_stacked_from_adjacent_nuts(run_job, stacked_by, adjacent_reason):
    centers = [(100, 140), (142, 98), (400, 140), (425, 115)]
    image, labels = draw_scene([SyntheticObject("nut", x, y, 90, 50, 45) for x, y in centers], 400, 600)
    lower_mask, upper_mask = labels.full_masks()[2:]
    labels = replace(labels, masks=[*labels.masks[:2], Mask(lower_mask & ~upper_mask), Mask(upper_mask)])

    outputs = run_job(f"job: pecan\nstacked_by: {stacked_by}", {"a": (image, labels)}, *SCALE_OPTIONS)

    assert [row["reason"] for row in outputs.objects] == [adjacent_reason, adjacent_reason, "stacked", "stacked"]


@pytest.mark.parametrize("resized_name", ["a", "d"])
def test_stream_recirculates_nuts_of_resized_image_at_any_position(run_job, resized_name):
    scenes = {name: [SyntheticObject("nut", 100, 60, 92, 54)] for name in "abcd"}
    scenes[resized_name] = draw_scene([SyntheticObject("nut", 50, 30, 46, 27)], 200, 300)

    outputs = run_job("job: pecan", scenes, *SCALE_OPTIONS, "--stream")

    streamed_decisions = [json.loads(line) for line in outputs.stdout.splitlines()]
    assert [decision["bin"] for decision in streamed_decisions] == [
        None if name == resized_name else "1" for name in "abcd"
    ]
    assert streamed_decisions == outputs.decisions
