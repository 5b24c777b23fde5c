"""`InspectionService`: the comparison of scales, and the vote over several views."""

import json
from itertools import permutations

import pytest

import d2agri
from d2agri.calibration.scale import ReferenceScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import ImageWithMetadata, encode_image, resize_image
from d2agri.pipeline.inspector import LabelInspector
from d2agri.service.inspection_service import InspectionService
from d2agri.service.result_log import ResultLog
from d2agri.service.scale_history import ScaleHistory
from tests.service.helpers import IMAGE, PNG_BYTES, create_nut, draw_image, encode_nuts, read_log, wait_until

CONTENTS = {
    "full": PNG_BYTES,
    "half": encode_image(resize_image(IMAGE, 64, 128), ".png"),
    "crop": encode_image(IMAGE[20:100, :160], ".png"),
    # One nut, which is a fifth narrower than the others.
    "other_half": encode_image(resize_image(draw_image([create_nut(90, 60, 40, 22, 0)]), 64, 128), ".png"),
}
# Lengths in millimeters.
GRADE_1 = 50
GRADE_2 = 42.5
GRADE_3 = 37.5


def inspect_content(service, name, content):
    return json.loads(service.inspect_bytes(content, name))


def list_bins(entry):
    return [(decision["nut"], decision["bin"] or decision["reason"]) for decision in entry["decisions"]]


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    ("names", "expected_rejected_indices"),
    [
        (["full", "half", "full"], [1]),
        (["full", "full", "half", "half", "half", "half", "full"], [2, 3, 4, 5]),
        (["half", "full", "full", "half", "full"], [1, 3]),
        (["full", "full", "crop", "other_half"], [3]),
    ],
)
def test_inspect_bytes_recirculates_nuts_of_resized_image(
    inspector, output_directory, names, expected_rejected_indices, is_restarted
):
    service = InspectionService(inspector, ResultLog(output_directory))
    for index, name in enumerate(names):
        if is_restarted:
            service = InspectionService(inspector, ResultLog(output_directory))
        entry = inspect_content(service, name, CONTENTS[name])

        assert entry["objects"]
        if index in expected_rejected_indices:
            assert "one of the two was resized" in entry["problem"]
            assert {(row["length_mm"], row["decision"]) for row in entry["objects"]} == {(None, "recirculate")}
        else:
            assert entry["problem"] is None


def test_inspect_bytes_accepts_new_resolution_with_new_scale(make_threshold_predictor, output_directory):
    for name, mm_per_px in [("full", 1), ("full", 1), ("half", 2)]:
        inspector = d2agri.Inspector(make_threshold_predictor(), "pecan", mm_per_px=mm_per_px)
        service = InspectionService(inspector, ResultLog(output_directory))
        assert inspect_content(service, name, CONTENTS[name])["problem"] is None


def test_find_contradiction_rejects_reference_of_unusual_size(output_directory):
    scale = ReferenceScale("coin", 23)
    inspector = LabelInspector(["coin", "nut"], "pecan", scale)
    history = ScaleHistory(output_directory, scale)
    is_rejected = []
    for diameter in (46, 46, 32, 46):
        objects = [SyntheticObject("coin", 50, 60, diameter, diameter), SyntheticObject("nut", 170, 60, 90, 50)]
        image, labels = draw_scene(objects, 120, 240)
        observation = history.observe_image(inspector.inspect("photo", None, ImageWithMetadata(image), labels))
        is_rejected.append(history.find_contradiction(observation) is not None)
        history.add_observation(observation)

    assert is_rejected == [False, False, True, False]


def test_inspect_bytes_votes_over_views_in_any_order_and_across_restarts(three_view_inspector, output_directory):
    contents = {
        1: encode_nuts(GRADE_1, GRADE_1, GRADE_2),
        2: encode_nuts(GRADE_2, GRADE_2, GRADE_2),
        3: encode_nuts(GRADE_1, GRADE_3),
    }
    orders = list(permutations(contents))
    entries = []
    for position in range(3):
        # `finish` is not called, as after a kill.
        service = InspectionService(three_view_inspector, ResultLog(output_directory))
        for group, order in enumerate(orders):
            entries.append(inspect_content(service, f"{group}_{order[position]}.png", contents[order[position]]))

    assert all(entry["decisions"] is None for entry in entries[: -len(orders)])
    nut_numbers = []
    for entry in entries[-len(orders) :]:
        decisions = sorted(entry["decisions"], key=lambda decision: decision["x_px"])
        assert [decision["bin"] or decision["reason"] for decision in decisions] == ["1", "views disagree", "2"]
        assert {decision["photo"] for decision in decisions} == {f"{entry['view_group']}_1.png"}
        assert all(row["decision"] for row in entry["objects"])
        nut_numbers += [decision["nut"] for decision in decisions]
    assert sorted(nut_numbers) == list(range(1, 3 * len(orders) + 1))


def test_decide_expired_groups_skips_queued_views_and_gives_late_view_no_vote(three_view_inspector, output_directory):
    service = InspectionService(three_view_inspector, ResultLog(output_directory), view_timeout=0)
    for name in ("x_1", "x_3", "y_1", "y_1"):
        inspect_content(service, name, encode_nuts(GRADE_1))
    with service.view_groups.suspend_timeouts(["y_2"]):
        service.decide_expired_groups()
        assert service.view_groups.list_pending_groups() == ["y"]
    service.decide_expired_groups()
    service = InspectionService(three_view_inspector, ResultLog(output_directory))
    inspect_content(service, "x_2", encode_nuts(GRADE_1))
    service.finish()

    actual = [(entry["photo"], entry["issue_codes"], list_bins(entry)) for entry in read_log(output_directory)[4:]]
    assert actual == [
        ("x", "views_missing", [(1, "1")]),
        ("y", "views_missing", [(2, "too few views")]),
        ("x_2", "view_late", []),
    ]


def test_inspect_bytes_decides_pending_group_when_name_is_reused(three_view_inspector, output_directory):
    service = InspectionService(three_view_inspector, ResultLog(output_directory))
    for name, length in [("x_1", GRADE_1), ("x_2", GRADE_1), ("x_1", GRADE_3), ("x_2", GRADE_3), ("x_3", GRADE_3)]:
        inspect_content(service, name, encode_nuts(length))

    assert [list_bins(entry) for entry in read_log(output_directory) if entry["decisions"]] == [[(1, "1")], [(2, "3")]]


@pytest.mark.parametrize("view_timeout", [0.01, 1000])
def test_serve_decides_incomplete_group_at_timeout_or_stop(
    run_server, three_view_inspector, output_directory, view_timeout
):
    lines = []
    with run_server(three_view_inspector, view_timeout=view_timeout, on_line=lines.append) as client:
        assert client.post("/v1/inspect", content=PNG_BYTES).status_code == 400
        assert client.post("/v1/inspect?name=x_2", content=encode_nuts(GRADE_1)).json()["decisions"] is None
        if view_timeout < 1:
            wait_until(lambda: len(lines) == 2)

    entries = read_log(output_directory)
    assert list(map(json.loads, lines)) == entries
    assert list_bins(entries[1]) == [(1, "too few views")]
