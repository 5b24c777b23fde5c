"""The server of `d2agri review`, through its HTTP API."""

import json
import os
import queue
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
import webbrowser
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pytest

from d2agri import InputError
from d2agri.calibration.aruco_sheet import PX_PER_MM, SHEET_LAYOUTS, draw_sheet
from d2agri.calibration.factory import build_scale
from d2agri.data.synthetic.scenes import SyntheticObject
from d2agri.io.images import write_image
from d2agri.pipeline.corrections import CorrectionStore
from d2agri.review.server import open_in_browser, open_review_server
from d2agri.utils.output_protection import lock_directory
from d2agri.workflows.inspection import measure, predict
from tests.synthetic.perspective_scenes import PinholeCamera, render_perspective_scene

WORKER_TIMEOUT_SECONDS = 300


class HttpResponse(NamedTuple):
    status: int
    body: Any  # parsed if it is JSON, and otherwise bytes
    headers: Any


def send_request(url, json_body=None, headers=None):
    """Send a GET request, or a POST request if there is a `json_body`."""
    data = None if json_body is None else json.dumps(json_body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        is_json = response.headers["Content-Type"] == "application/json"
        return HttpResponse(response.status, json.load(response) if is_json else response.read(), response.headers)


def get_summaries(url):
    """Return the summary of each image, by name."""
    return {summary["name"]: summary for summary in send_request(f"{url}/api/status").body["images"]}


def get_image_url(url, name="a.png"):
    return f"{url}/api/photos/{get_summaries(url)[name]['id']}"


def get_version(url, name="a.png"):
    return get_summaries(url)[name]["version"]


def send_edit(url, name="a.png", version=None, **edit):
    """Edit an image, by default at its current version."""
    return send_request(
        f"{get_image_url(url, name)}/edits", {"version": version or get_version(url, name), "edit": edit}
    )


def wait_for_outputs_state(url, is_expected):
    """Poll the state of the outputs until `is_expected` accepts it, and return it."""
    deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
    while not is_expected(outputs := send_request(f"{url}/api/status").body["outputs"]):
        assert time.monotonic() < deadline, outputs
        time.sleep(0.05)
    return outputs


def read_file_states(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def read_server_url(log_lines):
    for line in log_lines:
        if match := re.search(r"http://\S+", line):
            return match[0].removesuffix("/")
    pytest.fail("The server exited before it logged its URL.")


@pytest.fixture
def image_directory(results_directory):
    """The inputs of `results_directory`."""
    return results_directory.with_name("images")


def test_review_of_image_directory_keeps_corrections_after_kill_and_later_runs(
    image_directory, serve_review, read_output
):
    output_directory = image_directory / "results"
    original_contents = {path: path.read_bytes() for path in image_directory.iterdir()}

    def read_reclassified_rows():
        rows = read_output(output_directory / "objects.csv")
        return [(row["photo"], row["class"], row["corrected"]) for row in rows if row["class"] != "grain"]

    command = [sys.executable, "-m", "d2agri", "review", image_directory, "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = read_server_url(server.stderr)
            with pytest.raises(InputError, match="open in another"), open_review_server(image_directory):
                pass
            assert send_edit(url, kind="reclassify", ids=[0], class_name="shell").status == 200
        finally:
            server.kill()

    # The next server predicts the new image, and writes the outputs that the kill prevented.
    shutil.copy(image_directory / "b.png", image_directory / "c.png")
    with serve_review(image_directory) as url:
        summaries = send_request(f"{url}/api/status").body["images"]
        assert [summary["name"] for summary in summaries] == ["a.png", "b.png", "c.png"]
    assert read_reclassified_rows() == [("a.png", "shell", "reclassified")]
    assert all(path.read_bytes() == content for path, content in original_contents.items())

    # Corrections follow their image into a subdirectory, and do not apply to another image with its name.
    (image_directory / "lot").mkdir()
    (image_directory / "a.png").rename(image_directory / "lot/a.png")
    (image_directory / "c.png").rename(image_directory / "a.png")
    predict("grains", [image_directory], output_directory)
    assert read_reclassified_rows() == [("lot/a.png", "shell", "reclassified")]

    summary = predict("grains", [image_directory / "a.png"], output_directory)
    assert read_reclassified_rows() == []
    assert "a.png: its corrections are not used" in summary["notes"][0]


@pytest.mark.parametrize("scale_options", [{"reference": "coin=23"}, {"sheet": True}], ids=["reference", "sheet"])
def test_remove_edit_preserves_scale_and_grades_of_other_objects(tmp_path, serve_review, read_output, scale_options):
    objects = []
    for index in range(5):
        row, column = divmod(index, 3)
        objects.append(SyntheticObject("", 60 + 45 * column, 70 + 60 * row, 38, 23, 80, (60, 90, 150)))
    if "sheet" in scale_options:
        background = draw_sheet(SHEET_LAYOUTS[0])
    else:
        background = np.full((2970, 2100), 230, np.uint8)
        coin = SyntheticObject("", 100, 220, 23, 23, 0, (190, 120, 40))
        objects.append(coin)
    camera = PinholeCamera(0, 0, 420, 1200, (700, 900))
    write_image(tmp_path / "in/a.png", render_perspective_scene(background, PX_PER_MM, objects, camera))
    predict("grains", [tmp_path / "in"], tmp_path / "out", "pecan", build_scale(**scale_options))

    def read_graded_rows():
        return [(row["length_mm"], row["lab_l"], row["decision"]) for row in read_output(tmp_path / "out/objects.csv")]

    expected_rows = read_graded_rows()[1:]
    with serve_review(tmp_path / "out") as url:
        assert send_edit(url, kind="remove", ids=[0]).status == 200

    assert read_graded_rows() == expected_rows
    decisions = read_output(tmp_path / "out/decisions.jsonl")
    assert [(decision["nut"], decision["bin"]) for decision in decisions] == [(1, "3"), (2, "3"), (3, "3"), (4, "3")]


def test_server_serves_only_allowed_outputs_and_existing_images(results_directory, image_directory, serve_review):
    (results_directory / "private.txt").write_text("not an output")
    (results_directory / "photos.csv").unlink()
    (results_directory / "photos.csv").symlink_to(image_directory / "a.json")
    rejected_paths = [
        "private.txt",
        "photos.csv",
        "..%2Fimages%2Fa.json",
        ".d2agri-journal.jsonl",
        "trained_models/1/report.html",
    ]

    with serve_review(results_directory) as url:
        assert send_request(f"{url}/files/overlays/a.png.jpg").status == 200
        for path in rejected_paths:
            assert send_request(f"{url}/files/{path}").status == 404, path
        image_urls = [get_image_url(url), f"{url}/api/photos/0", f"{url}/api/photos/a.png"]
        actual_statuses = [send_request(f"{image_url}/pixels").status for image_url in image_urls]
        assert actual_statuses == [200, 404, 404]
    assert not CorrectionStore.read(results_directory).by_name


def test_every_route_requires_token_of_current_server(results_directory, serve_review):
    with open_review_server(results_directory) as earlier_server:
        earlier_token = urlsplit(earlier_server.url).path.strip("/")

    with serve_review(results_directory) as url:
        origin, token = url.rsplit("/", 1)
        image_path = get_image_url(url).removeprefix(url)
        valid_edit = {"version": get_version(url), "edit": {"kind": "remove", "ids": [0]}}
        get_paths = ["/", "/api/status", "/files/objects.csv", "/files/overlays/a.png.jpg", "/files/report.html"]
        get_paths += [image_path, f"{image_path}/pixels", f"{image_path}/rows"]
        post_paths = [f"{image_path}/edits", f"{image_path}/prepare", "/api/training"]

        for path in get_paths:
            response = send_request(url + path)
            assert response.status == 200, path
            assert response.headers["Referrer-Policy"] == "same-origin"
            assert "Set-Cookie" not in response.headers
        for prefix in ("", f"/{earlier_token}", f"/{token[:-1]}", f"/{token}0", "/%C3%A9", "/docs"):
            responses = [send_request(origin + prefix + path) for path in get_paths]
            responses += [send_request(origin + prefix + path, valid_edit) for path in post_paths]
            assert {response.status for response in responses} == {403}, prefix
            assert all(token.encode() not in response.body for response in responses)
    assert not CorrectionStore.read(results_directory).by_name


def test_open_in_browser_passes_private_file_instead_of_token(monkeypatch):
    opened_urls = queue.Queue()
    monkeypatch.setattr(webbrowser, "open", opened_urls.put)
    with open_in_browser("http://127.0.0.1:1/secret-token/"):
        file_url = opened_urls.get(timeout=WORKER_TIMEOUT_SECONDS)
        redirect_path = Path.from_uri(file_url)
        assert "secret-token" not in file_url
        assert "secret-token" in redirect_path.read_text()
        assert redirect_path.parent.stat().st_mode & 0o077 == 0
    assert not redirect_path.exists()


def test_image_id_denotes_one_name_and_content_across_runs(
    results_directory, image_directory, serve_review, save_nut_image
):
    with serve_review(results_directory) as url:
        old_summaries = get_summaries(url)
        save_nut_image(image_directory / "0.png", 1)
        save_nut_image(image_directory / "a.png", 2)
        measure(image_directory, results_directory)

        # The server has not been polled since the run.
        for name, expected_status in [("a.png", 404), ("b.png", 409)]:
            body = {"version": old_summaries[name]["version"], "edit": {"kind": "remove", "ids": [0]}}
            assert send_request(f"{url}/api/photos/{old_summaries[name]['id']}/edits", body).status == expected_status
        assert get_summaries(url)["b.png"]["id"] == old_summaries["b.png"]["id"]
        assert len(send_request(get_image_url(url)).body["added_objects"]) == 2
    assert not CorrectionStore.read(results_directory).by_name


def test_server_refuses_image_that_is_replaced_with_equal_size_and_time(tmp_path, serve_review, save_nut_image):
    image_path = tmp_path / "images/a.bmp"
    save_nut_image(image_path, 5)
    measure(image_path.parent, tmp_path / "out")
    original_content = image_path.read_bytes()
    original_time_ns = image_path.stat().st_mtime_ns

    with serve_review(tmp_path / "out") as url:
        image_url = get_image_url(url, "a.bmp")
        assert send_request(f"{image_url}/pixels").status == 200
        save_nut_image(image_path, 2)
        os.utime(image_path, ns=(original_time_ns, original_time_ns))

        assert [send_request(image_url + path).status for path in ("", "/pixels", "/rows")] == [410] * 3
        assert send_edit(url, "a.bmp", kind="remove", ids=[0]).status == 410
        summary = get_summaries(url)["a.bmp"]
        assert summary["object_count"] is None
        assert "replaced" in summary["unavailable_reason"]

        image_path.write_bytes(original_content)
        assert len(send_request(image_url).body["added_objects"]) == 5
    assert not CorrectionStore.read(tmp_path / "out").by_name


def test_review_of_image_directory_predicts_only_if_content_is_new(tmp_path, serve_review, save_nut_image):
    def get_object_count(directory):
        with serve_review(directory) as url:
            return get_summaries(url)["a.png"]["object_count"]

    save_nut_image(tmp_path / "day/a.png", 6)
    assert get_object_count(tmp_path / "day") == 6

    copy_directory = shutil.copytree(tmp_path / "day", tmp_path / "copy", copy_function=shutil.copy)
    expected_states = read_file_states(tmp_path)
    assert get_object_count(copy_directory) == 6
    assert read_file_states(tmp_path) == expected_states

    save_nut_image(copy_directory / "a.png", 4)
    assert get_object_count(copy_directory) == 4


def test_moved_directory_opens_unchanged_and_keeps_rows_of_missing_image(
    tmp_path, serve_review, save_nut_image, read_output
):
    save_nut_image(tmp_path / "day/images/a.png", 4)
    save_nut_image(tmp_path / "day/images/b.png", 6)
    measure(tmp_path / "day/images", tmp_path / "day/out")
    with serve_review(tmp_path / "day/out") as url:
        send_edit(url, kind="remove", ids=[0])
        send_edit(url, kind="set_checked", is_checked=True)
        edits_url = f"{get_image_url(url)}/edits"
        body = {"version": get_version(url), "edit": {"kind": "remove", "ids": [1]}}
        wait_for_outputs_state(url, lambda outputs: outputs["is_current"])
        directory = (tmp_path / "day").rename(tmp_path / "day2")
        assert "has been moved" in send_request(edits_url, body).body["detail"]
    assert not (tmp_path / "day").exists()

    (directory / "images/a.png").unlink()
    expected_states = read_file_states(directory)
    with serve_review(directory / "out") as url:
        wait_for_outputs_state(url, lambda outputs: outputs["revision"] > 0)
        assert read_file_states(directory) == expected_states
        assert "moved or deleted" in get_summaries(url)["a.png"]["unavailable_reason"]

        response = send_edit(url, "b.png", kind="set_scale", points=[[0, 0], [99, 0]], distance_mm=9, for_all=True)
        assert "requires measuring a.png again" in response.body["detail"]
        assert "a.png is not used for training" in send_request(f"{url}/api/training", {"minutes": 1}).body["detail"]
        assert send_edit(url, "b.png", kind="reclassify", ids=[0], class_name="shell").status == 200

    actual_rows = [(row["photo"], row["class"]) for row in read_output(directory / "out/objects.csv")]
    assert actual_rows == [*[("a.png", "nut")] * 3, *[("b.png", "nut")] * 5, ("b.png", "shell")]


def test_outputs_keep_rows_until_image_of_pending_edit_is_restored(
    results_directory, image_directory, serve_review, read_output
):
    image_path = image_directory / "a.png"
    with serve_review(results_directory) as url, lock_directory(results_directory):
        # The lock delays the outputs until the image is gone.
        send_edit(url, kind="remove", ids=[0])
        moved_path = image_path.rename(image_directory / "a.moved")
    assert len(read_output(results_directory / "objects.csv")) == 8

    moved_path.rename(image_path)
    with serve_review(results_directory):
        pass
    assert len(read_output(results_directory / "objects.csv")) == 7


def test_server_rejects_cross_origin_requests_and_other_content_types(results_directory, serve_review):
    with serve_review(results_directory) as url:
        edits_url = f"{get_image_url(url)}/edits"
        valid_body = {"version": get_version(url), "edit": {"kind": "remove", "ids": [0]}}
        for headers in [{"Origin": "null"}, {"Host": "other.invalid"}, {"Sec-Fetch-Site": "same-site"}]:
            assert send_request(f"{get_image_url(url)}/pixels", headers=headers).status == 403
            assert send_request(edits_url, valid_body, headers).status == 403
        assert send_request(edits_url, valid_body, {"Content-Type": "text/plain"}).status == 415
    assert not CorrectionStore.read(results_directory).by_name


def test_server_rejects_invalid_edits_without_saving(results_directory, serve_review):
    scale_edit = {"kind": "set_scale", "for_all": False}
    cases = [
        (400, "no longer there", {"kind": "remove", "ids": [99]}),
        (400, "nothing to undo", {"kind": "undo"}),
        (400, "encloses nothing", {"kind": "draw", "class_name": "x", "points": [[-9, -9], [-5, -9], [-5, -5]]}),
        (400, "right across", {"kind": "split", "ids": [0], "points": [[70, 20], [70, 60]]}),
        (400, "pixels apart", {**scale_edit, "points": [[1, 1], [1, 1]], "distance_mm": 5}),
        (422, "finite", {**scale_edit, "points": [[1, 1], [90, 1]], "distance_mm": float("inf")}),
        (422, "at least 1", {"kind": "reclassify", "ids": [0], "class_name": " "}),
    ]

    with serve_review(results_directory) as url:
        assert send_edit(url, version="outdated", kind="remove", ids=[0]).status == 409
        for expected_status, expected_text, edit in cases:
            response = send_edit(url, **edit)
            assert response.status == expected_status, edit
            assert expected_text in response.body["detail"]
        assert "as checked" in send_request(f"{url}/api/training", {"minutes": 1}).body["detail"]
    assert not CorrectionStore.read(results_directory).by_name


def test_set_scale_applies_to_one_image_and_edits_can_be_reverted(results_directory, serve_review, read_output):
    with serve_review(results_directory) as url:
        send_edit(url, kind="set_scale", points=[[0, 0], [300, 400]], distance_mm=50, for_all=False)
    scaled_row, unscaled_row = read_output(results_directory / "photos.csv")
    assert float(scaled_row["length_mm_mean"]) == pytest.approx(8, rel=1e-3)
    assert "not been set" in unscaled_row["problem"]

    with serve_review(results_directory) as url:
        send_edit(url, kind="clear_scale")
        send_edit(url, kind="remove", ids=[0, 1])
        send_edit(url, kind="discard")
        assert len(send_edit(url, kind="undo").body["added_objects"]) == 0
        assert len(send_edit(url, kind="redo").body["added_objects"]) == 2
    object_rows = read_output(results_directory / "objects.csv")
    assert len(object_rows) == 8
    assert "length_mm" not in object_rows[0]


def test_new_edit_after_undo_clears_redo_stack(results_directory, serve_review):
    with serve_review(results_directory) as url:
        send_edit(url, kind="remove", ids=[0])
        after_undo = send_edit(url, kind="undo").body
        assert (after_undo["can_undo"], after_undo["can_redo"]) == (False, True)

        after_edit = send_edit(url, kind="remove", ids=[1]).body
        assert after_edit["removed_ids"] == [1]
        assert (after_edit["can_undo"], after_edit["can_redo"]) == (True, False)
        assert "nothing to redo" in send_edit(url, kind="redo").body["detail"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('{"format": 2}', "Upgrade"),
        ('{"format": 1, "sha256": "", "si', "truncated"),
        ('{"sha256": "", "size": [300, 400], "left_out": [[1, 2, 3]]}', "three points"),
        ("[]", "not a valid corrections file"),
    ],
)
def test_measure_rejects_invalid_corrections_before_writing_outputs(
    results_directory, image_directory, content, expected_message
):
    (results_directory / "corrections").mkdir()
    (results_directory / "corrections/a.png.json").write_text(content)
    objects_path = results_directory / "objects.csv"
    expected_mtime_ns = objects_path.stat().st_mtime_ns

    with pytest.raises(InputError, match=expected_message):
        measure(image_directory, results_directory)
    assert objects_path.stat().st_mtime_ns == expected_mtime_ns
