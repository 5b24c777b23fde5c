"""/v1/health, and the service's behavior when its camera, disk or output fails."""

import errno
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import cv2
import httpx
import pytest

import d2agri
from d2agri.io import camera
from d2agri.service import background_task, directory_watcher, result_log
from d2agri.workflows import serving
from tests.service.helpers import IMAGE, NUT_COUNT, PNG_BYTES, TIMEOUT_SECONDS, post_image, read_log, wait_until


def wait_for_health(client, expected_status):
    wait_until(lambda: client.get("/v1/health").status_code == expected_status)
    return client.get("/v1/health").json()


@pytest.fixture
def running_event():
    """A mock blocks while this event is clear. It is set when the test ends."""
    event = threading.Event()
    event.set()
    yield event
    event.set()


def test_health_route_reports_stalled_camera_and_serve_still_stops(
    run_server, output_directory, running_event, monkeypatch
):
    def read_frame():
        running_event.wait()
        time.sleep(0.03)
        return True, IMAGE

    capture = SimpleNamespace(isOpened=lambda: True, get=lambda key: 30, read=read_frame, release=lambda: None)
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: capture)
    monkeypatch.setattr(camera, "STALL_SECONDS", 0.2)

    with run_server(watch="camera:0") as client:
        wait_for_health(client, 200)
        running_event.clear()
        wait_until(lambda: (client.get("/v1/health").json()["camera"]["frame_age_seconds"] or 0) > 0.5)
        health = wait_for_health(client, 503)

    assert health["status"] == "unavailable"
    assert "camera:0 delivers no frames" in health["detail"]
    assert "camera_stalled" in read_log(output_directory)[-1]["issue_codes"]


def test_health_route_reports_blocked_watcher_and_serve_still_stops(
    run_server, input_directory, running_event, monkeypatch
):
    def list_files_when_running(directory):
        running_event.wait()
        return []

    monkeypatch.setattr(directory_watcher, "list_files", list_files_when_running)
    monkeypatch.setattr(background_task, "STALL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(serving, "TASK_STOP_TIMEOUT_SECONDS", 0.1)
    running_event.clear()
    with run_server(watch=str(input_directory)) as client:
        assert "The directory watcher has been stalled" in wait_for_health(client, 503)["detail"]


def test_serve_raises_error_of_failed_watcher(inspector, input_directory, output_directory):
    with pytest.raises(d2agri.InputError, match="does not exist"):
        serving.serve(
            inspector, output_directory, port=0, watch=str(input_directory), on_start=lambda _: input_directory.rmdir()
        )


def test_health_route_reports_full_disk_before_any_write(run_server, monkeypatch):
    with run_server() as client:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        assert "is full" in wait_for_health(client, 503)["detail"]


def test_serve_reports_write_error_and_recovers_without_losing_watched_file(
    run_server, input_directory, output_directory, monkeypatch
):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(directory_watcher, "SCAN_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(background_task, "STORAGE_RETRY_INTERVAL_SECONDS", 0.05)
    with run_server(watch=str(input_directory)) as client:
        with monkeypatch.context() as patch:
            patch.setattr(result_log, "append_bytes", raise_disk_full)
            assert post_image(client).status_code == 507
            assert "No space left" in wait_for_health(client, 503)["detail"]
        assert client.get("/v1/health").status_code == 200

        with monkeypatch.context() as patch:
            patch.setattr(result_log, "append_bytes", raise_disk_full)
            (input_directory / "a.png").write_bytes(PNG_BYTES)
            wait_for_health(client, 503)
        wait_until(lambda: client.get("/v1/health").json()["frame"] == 1)
        wait_for_health(client, 200)

    (entry,) = read_log(output_directory)
    assert [row["nut"] for row in entry["objects"]] == list(range(1, NUT_COUNT + 1))


def test_blocked_on_line_delays_no_request_and_loses_no_line(run_server, output_directory, running_event, monkeypatch):
    monkeypatch.setattr(result_log, "BUFFERED_LINE_COUNT", 2)
    monkeypatch.setattr(result_log, "ROTATION_THRESHOLD_BYTES", 5000)
    entries = []

    def append_when_running(line):
        running_event.wait()
        entries.append(json.loads(line))

    running_event.clear()
    with run_server(on_line=append_when_running) as client:
        replies = [post_image(client).json() for _ in range(12)]
        assert client.get("/v1/health").json()["streamed_frame"] == 0
        running_event.set()
        wait_until(lambda: len(entries) >= len(replies))

    assert entries == replies


def test_health_route_reports_failed_on_line(run_server):
    def raise_broken_pipe(line):
        raise BrokenPipeError

    with run_server(on_line=raise_broken_pipe) as client:
        assert post_image(client).status_code == 200
        assert "--stream has failed" in wait_for_health(client, 503)["detail"]
        assert post_image(client).status_code == 200


def test_serve_command_exits_on_sigterm_with_unread_stream(output_directory):
    command = [sys.executable, "-m", "d2agri", "serve", "grains", "--out", output_directory, "--port", "0", "--stream"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
            base_url = re.search(r"http://[\d.:]+", process.stderr.readline())[0]
            with httpx.Client(base_url=base_url, trust_env=False, timeout=TIMEOUT_SECONDS) as client:
                assert [post_image(client).status_code for _ in range(5)] == [200] * 5
            process.terminate()
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            process.kill()
        printed_count = process.stdout.read().count("\n")
        assert f"The lines after frame {printed_count} are only in the log." in process.stderr.read()
