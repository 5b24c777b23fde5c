"""`d2agri serve`. Each test starts its own server on a free loopback port."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

import d2agri
from d2agri.io.camera_source import CameraFrame, parse_camera_source
from d2agri.reporting.tables import round_values
from d2agri.service import api, directory_watcher, result_log
from d2agri.service.camera_watcher import CameraWatcher
from d2agri.service.inspection_service import InspectionService
from d2agri.service.result_log import ResultLog
from d2agri.utils.progress import Progress
from d2agri.workflows.serving import serve
from tests.service.helpers import (
    IMAGE,
    NUT_COUNT,
    PNG_BYTES,
    TIMEOUT_SECONDS,
    collect_object_rows,
    create_nut,
    draw_image,
    encode_nuts,
    post_image,
    read_log,
)

EXAMPLE_CLIENT_PATH = Path(__file__).parents[2] / "examples/ask_the_service.py"
TOKEN = "a secret of some length"


def test_inspect_route_returns_and_logs_inspector_rows(run_server, inspector, output_directory):
    with run_server() as client:
        reply = post_image(client).json()
        health = client.get("/v1/health").json()

    assert health["status"] == "ok"
    assert health["frame"] == 1
    assert reply["objects"] == round_values(inspector(IMAGE).rows)
    assert len(reply["objects"]) == NUT_COUNT
    assert reply["frame"] == 1
    assert reply["problem"] is None
    assert reply["issue_codes"] is None
    assert read_log(output_directory) == [reply]


def test_serve_continues_numbering_after_partial_line_rotation_and_log_deletion(
    run_server, output_directory, monkeypatch
):
    monkeypatch.setattr(result_log, "ROTATION_THRESHOLD_BYTES", 3000)
    replies = []
    for _ in range(2):
        with run_server() as client:
            replies += [post_image(client).json() for _ in range(3)]
        assert read_log(output_directory) == replies
        with (output_directory / "log.jsonl").open("a") as file:
            file.write('{"frame":99,"ti')
    assert len(list(output_directory.glob("log-*.jsonl"))) == 2

    for path in output_directory.glob("log*"):
        path.unlink()
    with run_server() as client:
        replies.append(post_image(client).json())

    assert [reply["frame"] for reply in replies] == list(range(1, 8))
    assert [row["nut"] for row in collect_object_rows(replies)] == list(range(1, 22))


def test_inspect_route_logs_each_concurrent_request_once(run_server, output_directory):
    request_count = 80
    with run_server() as client, ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(post_image, client) for _ in range(request_count)]
        replies = [future.result().json() for future in futures]

    assert sorted(replies, key=lambda reply: reply["frame"]) == read_log(output_directory)
    nut_numbers = {row["nut"] for row in collect_object_rows(replies)}
    assert len(nut_numbers) == request_count * NUT_COUNT


def test_inspect_route_rejects_invalid_body_without_logging(run_server, monkeypatch):
    monkeypatch.setattr(api, "MAX_BODY_BYTES", 10**6)
    cases = [
        ({"content": b""}, 400, "not an image"),
        ({"content": PNG_BYTES[:5000]}, 400, "cannot be read"),
        ({"content": bytes(10**6 + 1)}, 413, "limit of 1 MB"),
        ({"content": iter([bytes(10**6), b"1"])}, 413, "limit of 1 MB"),  # chunked, without Content-Length
        ({"files": {"image": PNG_BYTES}}, 415, "--data-binary"),
    ]
    with run_server() as client:
        for request_options, expected_status, expected_message in cases:
            response = client.post("/v1/inspect", **request_options)
            assert response.status_code == expected_status
            assert expected_message in response.json()["detail"]
        assert client.get("/v1/health").json()["frame"] == 0


def test_inspect_route_rejects_excess_request_and_completes_pending_one(run_server, inspector, monkeypatch):
    monkeypatch.setattr(api, "MAX_PENDING_REQUESTS", 1)
    started_event = threading.Event()
    resume_event = threading.Event()
    original_detect_candidates = inspector.detect_candidates

    def detect_after_resume(*args):
        started_event.set()
        resume_event.wait(TIMEOUT_SECONDS)
        return original_detect_candidates(*args)

    monkeypatch.setattr(inspector, "detect_candidates", detect_after_resume)
    with run_server() as client, ThreadPoolExecutor(1) as executor:
        pending_future = executor.submit(post_image, client)
        started_event.wait(TIMEOUT_SECONDS)
        excess_response = post_image(client)
        resume_event.set()
        pending_response = pending_future.result()

    assert pending_response.status_code == 200
    assert excess_response.status_code == 503
    assert excess_response.headers["retry-after"] == "1"


@pytest.mark.parametrize(
    ("limit_name", "token", "expected_status"),
    [("MAX_BODY_BYTES", None, 413), ("MAX_PENDING_REQUESTS", None, 503), ("MAX_BODY_BYTES", TOKEN, 401)],
)
def test_error_status_reaches_client_that_sends_large_body_first(
    run_server, monkeypatch, limit_name, token, expected_status
):
    monkeypatch.setattr(api, limit_name, 0)
    body = bytes(20 * 10**6)  # more than the sockets buffer
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with run_server(token=token) as client:
        with pytest.raises(urllib.error.HTTPError) as error_info:
            opener.open(str(client.base_url.join("/v1/inspect")), body, TIMEOUT_SECONDS)
        with error_info.value as response:
            assert response.status == expected_status
            assert json.load(response)["detail"]
        for content in (body, iter([body])):
            assert client.post("/v1/inspect", content=content).status_code == expected_status


def test_serve_records_setup_in_each_line_and_reports_change(run_server, output_directory):
    messages = []
    progress = Progress()
    progress.log_message = messages.append
    for mm_per_px in (None, 0.5, 0.5):
        with run_server(d2agri.Inspector("grains", mm_per_px=mm_per_px, device="cpu"), progress=progress) as client:
            post_image(client)

    setups = [entry["setup"] for entry in read_log(output_directory)]
    assert [(setup["job"], setup["unit"]) for setup in setups] == [("count", "px"), ("count", "mm"), ("count", "mm")]
    assert setups[1]["scale"]["mm_per_px"] == 0.5
    assert len(setups[0]["model"]["sha256"]) == 64
    assert setups[0]["id"] != setups[1]["id"] == setups[2]["id"]
    assert json.loads((output_directory / f"setup-{setups[0]['id']}.json").read_text())["settings"]["job"] == "count"
    assert sum("Changed: unit, scale." in message for message in messages) == 1


def test_create_app_disables_telemetry(inspector, output_directory, monkeypatch):
    monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
    app = api.create_app(InspectionService(inspector, ResultLog(output_directory)), [], lambda: False)
    assert not any(app._telemetry.values())


def test_auth_middleware_rejects_foreign_host_and_origin(run_server):
    rejected_headers = [
        {"Host": "shop.example"},
        {"Host": "127.0.0.1.shop.example"},
        {"Host": "x@localhost"},
        {"Origin": "https://shop.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ]
    with run_server() as client:
        for headers in rejected_headers:
            assert post_image(client, headers=headers).status_code == 403
        server_origin = str(client.base_url).rstrip("/")
        assert client.get("/v1/health", headers={"Origin": server_origin}).json()["frame"] == 0


@pytest.mark.parametrize(("token", "expected_message"), [(None, "requires a token"), ("short", "at least 16")])
def test_serve_rejects_non_loopback_host_without_strong_token(inspector, output_directory, token, expected_message):
    with pytest.raises(d2agri.InputError, match=expected_message):
        serve(inspector, output_directory, port=0, host="0.0.0.0", token=token)


def test_auth_middleware_accepts_only_exact_token(run_server):
    expected_status_by_authorization = {"": 401, f"Bearer {TOKEN}x": 401, f"Bearer {TOKEN}": 200}
    with run_server(token=TOKEN) as client:
        for authorization, expected_status in expected_status_by_authorization.items():
            response = client.get("/v1/health", headers={"Authorization": authorization})
            assert response.status_code == expected_status


def test_docs_route_serves_its_assets_locally(run_server):
    with run_server() as client:
        page = client.get("/docs").text
        assert '"validatorUrl": null' in page
        asset_urls = re.findall(r'(?:src|href)="([^"]+)"', page)
        assert len(asset_urls) >= 2
        for url in asset_urls:
            assert url.startswith("/")
            assert client.get(url).status_code == 200
        schema = client.get("/openapi.json").json()

    assert "image/*" in schema["paths"]["/v1/inspect"]["post"]["requestBody"]["content"]


def test_serve_logs_each_watched_file_once_across_restarts(run_server, output_directory, input_directory, monkeypatch):
    monkeypatch.setattr(directory_watcher, "SCAN_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(directory_watcher, "PARTIAL_FILE_TIMEOUT_SECONDS", 0.3)
    cases = [("a.png", PNG_BYTES, None), ("b.png", b"broken", "unreadable"), ("c.png", encode_nuts(40, 41, 42), None)]

    for last_frame_number, (name, content, expected_issue_codes) in enumerate(cases):
        with (
            run_server(watch=str(input_directory)) as client,
            client.stream("GET", f"/v1/stream?after={last_frame_number}") as stream,
        ):
            (input_directory / name).write_bytes(content)
            entry = json.loads(next(stream.iter_lines()))
        assert entry["photo"] == name
        assert entry["issue_codes"] == expected_issue_codes
        assert bool(entry["problem"]) == bool(expected_issue_codes)

    assert [len(entry["objects"]) for entry in read_log(output_directory)] == [NUT_COUNT, 0, NUT_COUNT]


def generate_belt_frames(frame_count):
    """Yield frames in which the nuts move down by 20 pixels per frame."""
    for frame_index in range(frame_count):
        nuts = [create_nut(60, 20 * frame_index - 120 * nut_index, 36, 20, 0) for nut_index in range(NUT_COUNT)]
        yield CameraFrame(draw_image(nuts), frame_index, frame_index, 0)


def test_process_frames_continues_frame_and_object_numbers_after_restart(inspector, tmp_path):
    frame_count = 20
    for _ in range(2):
        service = InspectionService(inspector, ResultLog(tmp_path))
        CameraWatcher(service, parse_camera_source("camera:0")).process_frames(generate_belt_frames(frame_count))

    entries = read_log(tmp_path)
    rows = collect_object_rows(entries)
    expected_numbers = list(range(1, 2 * NUT_COUNT + 1))
    assert [row["nut"] for row in rows] == expected_numbers
    assert [row["object"] for row in rows] == expected_numbers
    assert entries[-1]["frame"] == 2 * frame_count

    expected_decision_frames = [row["decided_frame"] + frame_count for row in rows[:NUT_COUNT]]
    assert [row["decided_frame"] for row in rows[NUT_COUNT:]] == expected_decision_frames


@pytest.mark.parametrize(("stop_signal", "expected_return_code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 0)])
def test_serve_logs_every_reply_before_stop_signal(output_directory, tmp_path, stop_signal, expected_return_code):
    image_path = tmp_path / "nuts.png"
    image_path.write_bytes(PNG_BYTES)
    server_command = [sys.executable, "-m", "d2agri", "serve", "grains", "--out", output_directory, "--port", "0"]
    replies = []

    with subprocess.Popen(server_command, stderr=subprocess.PIPE, text=True) as server_process:
        base_url = re.search(r"http://[\d.:]+", server_process.stderr.readline())[0]
        client_command = [sys.executable, EXAMPLE_CLIENT_PATH, image_path, base_url]
        client_output = subprocess.check_output(client_command, text=True, env=os.environ | {"no_proxy": "*"})

        threading.Timer(0.3, server_process.send_signal, [stop_signal]).start()
        with suppress(httpx.TransportError):
            while True:
                response = httpx.post(f"{base_url}/v1/inspect", content=PNG_BYTES, trust_env=False)
                replies.append(response.json())

    assert client_output.count("\n") == 1 + NUT_COUNT
    assert server_process.returncode == expected_return_code
    # The first entry is the example client's.
    assert read_log(output_directory)[1 : len(replies) + 1] == replies
    assert ResultLog(output_directory).last_frame_number > len(replies)
